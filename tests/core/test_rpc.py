from ekiden.core.rpc import differences


def test_the_numerics_are_named_only_where_nothing_else_differs():
    ours = {"weights": "a", "numerics": "1"}
    assert differences(ours, ours) == ""
    assert differences(ours, {"weights": "a", "numerics": "2"}) == "numerics is 2 there and 1 here"
    assert differences(ours, {"weights": "b", "numerics": "2"}) == "weights is b there and a here"
