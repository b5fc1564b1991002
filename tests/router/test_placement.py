from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulate import Simulation
from ekiden.cache.blocks import BlockPool
from ekiden.router.placement.costs import Pace
from ekiden.router.placement.policy import Demand, Placement
from ekiden.router.placement.prefix_index import PrefixIndex

KEYS = list(range(100, 130))
CONVERSATION = Demand(KEYS, 30 * 64 + 1, 4096)


@dataclass(eq=False)
class Worker:
    id: str
    refuses: set = field(default_factory=set)
    longest: int = 4096
    shared_device: str = ""
    link_seconds: float = 0
    pace: Pace = field(default_factory=lambda: Pace(0.006, 20e-6))

    def takes(self, length):
        return length <= self.longest

    def can_borrow_from(self, lender):
        return lender.id not in self.refuses

    def block_seconds(self, lender):
        return self.link_seconds


def fleet(size=4, on_placement=lambda *_: None, seed=0, always_hand_off=True):
    placement = Placement(on_placement, always_hand_off, seed)
    for index in range(size):
        placement.prefills.add(f"p{index}", Worker(f"p{index}"))
        placement.decodes.add(f"d{index}", Worker(f"d{index}"))
    return placement


def ids(route):
    return route and [worker and worker.id for worker in route[:2]]


def test_a_conversation_returns_to_its_workers_until_load_outweighs_that():
    placement = fleet()
    placement.decodes.note_blocks("d2", KEYS, [])
    placement.prefills.note_blocks("p1", KEYS, [])
    placement.decodes.note_load("d2", 230, 0)
    placement.prefills.note_load("p1", 55, 0)
    assert ids(placement.place(CONVERSATION, 0)) == ["d2", "p1"]
    placement.decodes.note_load("d2", 245, 1)
    placement.prefills.note_load("p1", 65, 1)
    assert not {"d2", "p1"} & set(ids(placement.place(CONVERSATION, 1)))


def test_a_burst_through_two_routers_is_spread_without_any_report():
    routers = [fleet(4, lambda *told, own=own: routers[1 - own].note_placement(*told, 0), own) for own in (0, 1)]
    for _ in range(5):
        chosen = Counter(id_ for index in range(4) for id_ in ids(routers[index % 2].place(CONVERSATION, 0)))
        assert list(chosen.values()) == [1] * 8


def test_a_report_replaces_only_the_placements_that_it_can_cover():
    roster = PrefixIndex()
    for id_ in "ab":
        roster.add(id_, id_)
    roster.note_load("b", 5, 0)
    roster.note_placement("a", 10, now=1)
    firsts = [roster.note_load("a", 0, now) or next(roster.rank([], 1))[0] for now in (1.01, 1.1)]
    assert firsts == ["b", "a"]


def test_only_workers_that_fit_and_can_pair_are_chosen():
    placement = fleet(2)
    placement.decodes.members["d0"].longest = 100
    placement.decodes.members["d1"].refuses = {"p1"}
    (only := placement.prefills.members["p0"]).refuses = {"e"}
    assert ids(placement.place(CONVERSATION._replace(avoid=only), 0)) == ["d1", "p0"]
    with_image = CONVERSATION._replace(encoders=[Worker("e")])
    assert ids(placement.place(with_image, 0)) == ["d1", None]
    placement.decodes.members["d1"].refuses = {"e"}
    assert placement.place(with_image, 0) is None


def test_the_holder_has_the_longest_prefix_of_those_that_can_pair_even_if_it_takes_no_work():
    placement = fleet(3)
    for id_, blocks in ("d1", 20), ("d2", 25):
        placement.decodes.note_blocks(id_, KEYS[:blocks], [])
        placement.decodes.members[id_].longest = 0
    placement.prefills.note_blocks("p0", KEYS[:10], [])
    placement.decodes.members["d0"].refuses = {"d2"}
    route = placement.place(CONVERSATION, 0)
    assert (route.decode.id, route.holder.id, route.held_tokens) == ("d0", "d1", 20 * 64)


@pytest.mark.parametrize(
    ("new_blocks", "changes", "is_local"),
    [
        (3, {}, True),
        (30, {}, False),
        (3, {"streams": 64}, False),
        (3, {"streams": 64, "prefill_queue": 500}, True),
        (30, {"link_seconds": 0.1}, True),
        (30, {"streams": 64, "shared_device": "one GPU"}, True),
        (3, {"shared_device": "one GPU", "always": True}, False),
    ],
    ids=str,
)
def test_decode_computes_a_prompt_if_that_delays_it_and_the_other_streams_less(new_blocks, changes, is_local):
    placement = fleet(1, always_hand_off=changes.get("always", False))
    decode, prefill = placement.decodes.members["d0"], placement.prefills.members["p0"]
    decode.pace.sequences, decode.link_seconds = changes.get("streams", 0), changes.get("link_seconds", 0)
    decode.shared_device = prefill.shared_device = changes.get("shared_device", "")
    placement.prefills.note_load("p0", changes.get("prefill_queue", 0), 0)
    placement.decodes.note_blocks("d0", KEYS[: 30 - new_blocks], [])
    assert (placement.place(CONVERSATION, 0).local_tokens >= new_blocks * 64) is is_local


@given(st.lists(st.tuples(st.integers(0, 11), st.sampled_from("ssssl"), st.lists(st.integers(0, 1), max_size=4))))
def test_the_roster_follows_each_pool_through_evictions_and_departures(events):
    roster, pools = PrefixIndex(), {}
    for number, kind, path in events:
        keys, id_ = [bytes([1, *path[: depth + 1]]) for depth in range(len(path))], str(number)
        if kind == "l":
            if pools.pop(id_, None):
                roster.remove(id_)
            continue
        if id_ not in pools:
            roster.add(id_, None)
        pool = pools.setdefault(id_, BlockPool(5))
        with pool.journal() as journal:
            journal.clear()
            for block, key in zip(blocks := pool.allocate(len(keys)), keys, strict=True):
                pool.publish(block, key)
            pool.release(blocks)
            roster.note_blocks(id_, *([key for key in journal if journal[key] is state] for state in (True, False)))
        known = {worker: cached for worker, _, cached in roster.rank(keys, 1)}
        assert known == {worker: len(pool.match(keys)) for worker, pool in pools.items()}


@pytest.mark.parametrize("users", [8, 128])
def test_chat_on_four_workers_a_role_hits_nearly_all_of_a_shared_cache_and_stays_balanced(users):
    by_cost, in_turn = (Simulation(4, 2, policy).run(4 * users, 90) for policy in ("auto", "round robin"))
    assert by_cost["hits"] >= 0.98 > 0.9 > in_turn["hits"]
    assert max(by_cost["most prefill load"], by_cost["most decode load"]) <= 1.3


def test_on_500_decode_workers_with_too_few_prefill_workers_decode_takes_over_prompts():
    auto, always = (Simulation(500, 2, policy, prefills=8).run(500 * 16, 4) for policy in ("auto", "always"))
    assert auto["mean TTFT"] < always["mean TTFT"] / 4
    assert 0 < auto["handed off"] < always["handed off"] == 1
    assert min(auto["pulled"], always["pulled"]) > 0
