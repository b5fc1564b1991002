"""Random traffic over each kind of cache, and over their mixes."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.cache.budget import slots_per_request
from ekiden.cache.layout import window_span
from ekiden.core.images import PromptImage
from ekiden.core.sampling import Sampling
from ekiden.scheduler import waiting_queue
from ekiden.scheduler.limits import DraftLimits
from ekiden.scheduler.sequence import Sequence, Source
from tests.scheduler.device import Device, full, scores_of, state, undisturbed, window

PAGE, STOP, LONGEST = 4, 0, 40
HOST = Source.HOST


def random_device(rng, kinds, image_tokens):
    """Returns the device, and the longest sequence that it holds."""
    requests, prefix_cache, groups, longest = rng.randint(1, 6), rng.random() < 0.7, [], LONGEST
    has_host_cache = prefix_cache and rng.random() < 0.5
    for kind in kinds:
        blocks, tokens, on_host = (
            rng.randint(1, 18),
            rng.choice([1, 2, 4, 5, 9, 14]),
            has_host_cache * rng.randint(1, 30),
        )
        if kind == "state":
            enough = requests * slots_per_request(prefix_cache)
            groups.append(state(rng.choice([requests + 1, requests + 2, enough, enough + 1, enough + 8]), on_host))
        else:
            groups.append(full(blocks, on_host) if kind == "full" else window(blocks, tokens, on_host))
            if kind == "shards":
                groups[-1] = full(blocks, on_host)._replace(shards=rng.randint(2, 3))
            if kind != "window" or blocks < window_span(tokens, PAGE) + -(-(image_tokens or 1) // PAGE):
                longest = min(longest, blocks * PAGE)
    limits = {"prefix_cache": prefix_cache, "max_receiving": rng.randint(1, 3), "whole_tokens": image_tokens}
    if rng.random() < 0.6:
        counts, overlap = (rng.randint(1, 7), rng.randint(1, 24)), kinds == ["full"]
        limits["drafts"] = DraftLimits(*counts, rng.random() < 0.7, rng.random() < 0.5, overlap)
    device = Device.of(*groups, page=PAGE, requests=requests, step_tokens=rng.randint(image_tokens or 1, 20), **limits)
    device.guesses_right = lambda *_: rng.random() < 0.7
    return device, longest


def images_in(prompt, tokens):
    """Images of this many tokens, at places that follow from the tokens before them, so that prefixes are shared."""
    starts = [1]
    while tokens and starts[-1] + tokens < len(prompt):
        starts.append(starts[-1] + tokens + prompt[starts[-1] - 1] ** 3)
    return tuple(PromptImage(b"", (start,), 1, tokens) for start in starts[:-1])


def random_request(rng, longest, arrival, image_tokens):
    length, others = rng.randint(1, longest - 1), rng.choice([0.02, 0.25])
    prompt, place = [1 + (rng.random() < others) for _ in range(length)], {"arrival": arrival}
    place["images"], place["embedded"] = images_in(prompt, image_tokens), length
    place["priority"] = rng.choice([0, 0, 0, -1])
    top_scores, at_peer = rng.choice([None, None, None, 0]), rng.choice([0, rng.randrange(length) // PAGE])
    place["peer_tokens"] = (at_peer if top_scores is None else max(0, at_peer - 1)) * PAGE
    if rng.random() < 0.2:
        return [Sequence([*prompt, 1], length, cache_tokens=length, top_scores=top_scores, **place)]
    sampling = Sampling(rng.randint(1, longest - length), stop_token_ids=(STOP,), prompt_logprobs=top_scores)
    remote, place["local_tokens"] = rng.random() < 0.5, rng.choice([0, 10])
    choices = []
    for choice in range(rng.choice([1, 1, 3])):
        choice_sampling, first = sampling._replace(choice=choice), choices[0] if choices else None
        choices.append(Sequence(list(prompt), length, choice_sampling, may_receive=remote, sibling=first, **place))
    return choices


@pytest.mark.parametrize(
    "kinds",
    [
        "full",
        "window",
        "full window",
        "window window",
        "full state",
        "window state",
        "full window state",
        "images",
        "shards",
        "shards state",
    ],
)
@settings(max_examples=250)
@given(st.integers())
def test_whatever_happens_every_sequence_ends_with_the_right_tokens_and_no_block_stays_held(kinds, seed):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(waiting_queue, "WORK_TOKENS", rng.choice([1, 30, 2**17]))
        groups, image_tokens = ("full window", rng.randint(2, 13)) if kinds == "images" else (kinds, 0)
        run_traffic(rng, *random_device(rng, groups.split(), image_tokens))


def run_traffic(rng, device, longest):
    scheduler, active, copied = device.scheduler, [], []
    arriving = [random_request(rng, longest, arrival, scheduler.limits.whole_tokens) for arrival in range(12)]
    prompts = [list(first.tokens) for first, *_ in arriving]
    for _ in range(30_000):
        match rng.choice(["arrive", "cancel", "deliver", "copy", "finish copy", "lend", *["schedule", "run"] * 3]):
            case "arrive" if arriving:
                for sequence in arriving.pop(0):
                    scheduler.add(sequence)
                    active.append(sequence)
            case "cancel" if active and rng.random() < 0.02:
                scheduler.remove(sequence := active.pop(rng.randrange(len(active))))
                scheduler.remove(sequence)
            case "deliver" if zeroed := [one for one in scheduler.receiving if one.zeroed and one.source is not HOST]:
                sequence = rng.choice(zeroed)
                (scheduler.remove if sequence.source and rng.random() < 0.3 else device.deliver)(sequence)
            case "copy" if device.copying:
                copied.append(device.copy(rng.randrange(len(device.copying))))
            case "finish copy" if copied:
                copied.pop(0)()
            case "lend" if rng.random() < 0.1:
                device.check_cached(rng.choice(prompts))
            case "schedule" if len(device.queued) < 2:
                first = next((sequence for sequence in scheduler.running if sequence.sampling), None)
                could_go_on = active and not (device.queued or scheduler.receiving)
                preemptions = scheduler.preemptions
                is_busy = device.schedule() or device.copying or copied
                assert is_busy or not could_go_on or scheduler.preemptions > preemptions, "the device idles"
                assert not first or first.end_reason != "preempted"
            case "run" if device.queued:
                device.run()
        assert len(scheduler.receiving) <= scheduler.limits.max_receiving
        for sequence in (sequence for sequence in scheduler.take_changed() if sequence in active):
            if sequence.end_reason == "preempted":
                assert sequence.sampling
                active[active.index(sequence)] = again = sequence.resubmitted()
                scheduler.set_embeddings(again, {}, again.images_end)
                scheduler.add(again)
            elif sequence.end_reason:
                assert sequence.tokens == undisturbed(sequence.tokens[: sequence.prompt_length], sequence.sampling)
                assert has_its_scores(sequence)
                active.remove(sequence)
            elif not sequence.sampling and device.has_lent(sequence) and sequence.computed == sequence.reusable:
                assert has_its_scores(sequence)
                scheduler.remove(sequence)
                active.remove(sequence)
        if not (arriving or active or device.queued or scheduler.receiving or device.copying or copied):
            break
    assert arriving == active == [], "no progress"
    assert not scheduler.schedule()  # A worker asks after every change.
    assert not any(device.held)
    assert not any(group.tiers.host.counts().held or group.pool.unwritten for group in scheduler.kv_cache.groups)


def has_its_scores(sequence):
    prompt = sequence.tokens[: sequence.prompt_length + (not sequence.sampling)]
    return sequence.prompt_logprobs == ([] if sequence.top_scores is None else scores_of(prompt))
