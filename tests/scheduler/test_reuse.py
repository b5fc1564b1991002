"""Prefixes that come from the host cache or from a peer, and scores that come with a block."""

import pytest

from ekiden.core.sampling import Sampling
from ekiden.scheduler.sequence import Sequence, Source, State
from tests.scheduler.device import Device, full, scores_of, state, undisturbed, window

KINDS = {
    "full": [full(16, on_host=100)],
    "window": [window(16, 9, on_host=100)],
    "full-window": [full(16, on_host=100), window(16, 5, on_host=100)],
    "full-state": [full(16, on_host=100), state(4, on_host=40)],
}
every_kind = pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)


def answer(device, prompt, **fields):
    sequence, before = device.add(prompt, 4, **fields), device.computed_tokens
    device.drain()
    assert sequence.tokens == undisturbed(prompt, sequence.sampling)
    return sequence.tokens, device.computed_tokens - before


@every_kind
def test_conversations_that_outgrow_the_device_compute_only_from_their_last_block_border(groups):
    device = Device.of(*groups, requests=2)
    conversations = [answer(device, [token] * 21)[0] for token in range(1, 7)]
    assert [answer(device, [*tokens, 9, 9])[1] for tokens in conversations] == [3 + 3] * 6
    assert min(device.host_copies.counts.values()) > 0


def test_a_restored_prefix_is_not_lost_while_conversations_queue_for_memory():
    device, turns = Device.of(full(160, on_host=1000), requests=16, step_tokens=24), {}
    for token in range(16):
        turns[device.add([token] * 61, 16)] = 1
    while turns:
        device.step()
        while device.copying:
            device.copy()()
        for sequence in [sequence for sequence in turns if sequence.state is State.ENDED]:
            if (turn := turns.pop(sequence)) < 3:
                turns[device.add([*sequence.tokens, *[turn] * 60], 16)] = turn + 1
    assert device.host_copies.counts["blocks_restored"] > 0
    assert device.scheduler.prompt_tokens_computed == 16 * 3 * 61


def test_the_tiers_hold_different_blocks_so_their_sizes_add_up():
    device = Device.of(full(32, on_host=32))
    prompts = [[token] * 17 for token in range(1, 11)]  # With its answer, each has five blocks.
    for prompt in prompts:
        answer(device, prompt)
    assert [answer(device, prompt)[1] for prompt in prompts] == [1 + 3] * 10


def test_steps_go_on_while_a_prompt_waits_for_its_blocks_to_be_offloaded():
    device = Device.of(full(16, on_host=100))
    answer(device, [1] * 41)
    stream, prompt = device.add(1, 3), device.add([2] * 40, 1)
    assert [device.step().sequences for _ in range(3)] == [[stream]] * 3
    assert prompt.state is State.WAITING
    device.drain()
    assert answer(device, [1] * 41)[1] == 1 + 3


def test_making_room_for_a_prefix_does_not_evict_it_from_a_full_host_cache():
    device = Device.of(full(100, on_host=140))
    for token in 1, 2, 3:
        answer(device, [token] * 297)
    assert answer(device, [1] * 297)[1] == 1 + 3


def test_choices_are_forked_without_waiting_for_an_offload():
    device = Device.of(full(16, on_host=100))
    for token in range(1, 8):
        first, before = device.add([token] * 19, 2), device.computed_tokens
        for _ in range(3):
            device.add([token] * 19, 2, sibling=first)
        device.drain()
        assert device.computed_tokens - before == 18 + 4 * 2


def test_another_salt_finds_nothing_in_the_host_cache():
    device = Device.of(full(8, on_host=100))
    for token in 1, 2, 3:
        answer(device, [token] * 21)
    assert [answer(device, [1] * 21, cache_salt=salt)[1] for salt in ("another", "")] == [21 + 3, 1 + 3]


@every_kind
@pytest.mark.parametrize(("succeeds", "computed"), [(True, 5), (False, 21)])
def test_a_pull_from_a_peer_saves_its_prefix_and_a_failed_one_costs_a_recompute(groups, succeeds, computed):
    device = Device.of(*groups, requests=2)
    sequence = device.add(21, 1, peer_tokens=16)
    device.drain()
    pull = sequence.pulls[Source.PEER]
    device.deliver(pull) if succeeds else device.scheduler.abandon(pull)
    device.drain()
    assert (sequence.tokens, device.computed_tokens) == (undisturbed([1] * 21, sequence.sampling), computed)


def test_requests_with_one_prefix_pull_it_once():
    device = Device.of(full(100))
    requests = [device.add([1] * 16 + [token], 1, peer_tokens=16) for token in range(5)]
    device.drain()
    (pull,) = device.scheduler.receiving
    device.deliver(pull)
    device.drain()
    assert [sequence.cached for sequence in requests] == [16] * 5


def test_a_snapshot_is_lent_only_once_its_step_has_committed():
    device = Device.of(full(20), state(16))
    keys, kv_cache = device.add(9, 5).keys(2, 4), device.scheduler.kv_cache
    device.schedule()
    assert keys[-1] in kv_cache.groups[1].pool, "a later step here could copy it"
    with pytest.raises(KeyError):
        kv_cache.lend([[], keys[-1:]])
    device.run()
    assert kv_cache.lend([keys, keys[-1:]]).is_intact


def test_a_loan_holds_up_nothing_and_knows_when_a_block_was_evicted():
    device = Device.of(full(8))
    keys = Sequence(answer(device, [1] * 13)[0], 0).keys(4, 4)
    loan = device.scheduler.kv_cache.lend([keys])
    answer(device, [2] * 13)
    assert loan.is_intact
    answer(device, [3] * 25)
    assert not loan.is_intact


def test_prompts_with_shared_examples_are_scored_from_their_last_shared_block():
    device, prompts = Device.of(full(100)), [[1] * 41 + [token] * 2 for token in range(2, 6)]
    choices = [Sequence(list(prompt), 43, Sampling(1, prompt_logprobs=0)) for prompt in prompts]
    for sequence in choices:
        device.scheduler.add(sequence)
    device.drain()
    assert [one.prompt_logprobs for one in choices] == [scores_of(one) for one in prompts]
    assert device.computed_tokens == 43 + 3 * 7


@every_kind
def test_a_scored_prompt_is_restored_from_the_host_cache_as_far_as_it_has_scores(groups):
    def score(token, top=0):
        sequence, before = Sequence([token] * 21, 21, Sampling(1, prompt_logprobs=top)), device.computed_tokens
        device.scheduler.add(sequence)
        device.drain()
        assert sequence.prompt_logprobs == scores_of([token] * 21)
        return device.computed_tokens - before

    device = Device.of(*groups, requests=2)
    for token in range(1, 7):
        score(token)
        score(token)  # Only now is a window or a state kept before the last block.
    assert [score(token) for token in range(1, 7)] == [21 - 16] * 6
    restored = device.host_copies.counts["blocks_restored"]
    assert score(1, top=1) == 21
    assert device.host_copies.counts["blocks_restored"] == restored > 0


def test_streams_with_one_long_prefix_spread_over_the_shards_and_still_share_it():
    device, streams = Device.of(full(200)._replace(shards=4), requests=24, step_tokens=200), []
    for index in range(24):
        streams.append(stream := device.add([1] * 80 + [index], max_tokens=100))
        while len(stream.tokens) == stream.prompt_length:
            device.step()
    assert all(4 <= [stream.shard for stream in streams].count(shard) <= 8 for shard in range(4))
    assert device.scheduler.prompt_tokens_computed == 4 * 80 + 24
