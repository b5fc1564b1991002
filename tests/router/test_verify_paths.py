"""Which links a run of `ekiden verify` takes."""

from itertools import permutations, product
from types import SimpleNamespace

import pytest

from ekiden.router.verify.paths import Group, choose_links


def group_of(*counts):
    status = SimpleNamespace(prefix_cache=True)
    return Group(
        *(
            [SimpleNamespace(id=f"{role}{n}", status=status) for n in range(count)]
            for role, count in zip("dpe", counts, strict=True)
        )
    )


@pytest.mark.parametrize("counts", [(1, 0, 0), (1, 1, 1), (4, 2, 0), (2, 5, 3), (1, 1, 4)])
def test_every_link_is_taken_once_if_the_limit_allows(counts):
    decodes, prefills, encoders = group = group_of(*counts)
    pairs = {
        "hand-off": product(prefills, decodes),
        "pull": permutations(decodes + prefills, 2),
        "image": product(encoders, decodes + prefills),
    }
    expected = [f"{kind} {source.id} -> {target.id}" for kind in pairs for source, target in pairs[kind]]
    assert sorted(map(str, choose_links(group, 1000))) == sorted(expected)
    assert group.num_links == len(expected)


def test_a_large_fleet_gets_few_links_and_every_worker_is_at_both_ends_of_each_kind():
    decodes, prefills, encoders = group = group_of(600, 400, 10)
    links = choose_links(group, 128)
    assert len(links) == 600 + 1000 + 1000
    assert len(choose_links(group, 3000)) == 3000
    engines = decodes + prefills
    for kind, *ends in ("hand-off", prefills, decodes), ("pull", engines, engines), ("image", encoders, engines):
        for end, workers in zip(("source", "target"), ends, strict=True):
            assert {getattr(link, end).id for link in links if link.kind == kind} == {worker.id for worker in workers}
