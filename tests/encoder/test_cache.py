import asyncio
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from ekiden.encoder_service.cache import GRACE_SECONDS, EmbeddingCache
from ekiden.prefill_service.pages import EmbeddingPages
from ekiden.protos.internal_pb2 import Encoded


def add(cache, name, blocks, now):
    if entry := cache.allocate(Encoded(digest=name), blocks, now):
        cache.publish(entry, now)
    return entry


def test_the_least_recently_used_goes_first_but_not_before_prefill_could_come_for_it():
    cache = EmbeddingCache(4)
    add(cache, b"a", 2, now=0)
    add(cache, b"b", 2, now=0)
    assert not add(cache, b"c", 1, now=GRACE_SECONDS - 1)
    cache.find(b"a")
    assert add(cache, b"c", 1, now=GRACE_SECONDS)
    assert [bool(cache.find(name)) for name in (b"a", b"b", b"c")] == [True, False, True]


def test_an_image_makes_no_room_at_the_cost_of_its_own_prompt():
    cache, late, prompt = EmbeddingCache(4), 2 * GRACE_SECONDS, {b"a", b"c"}
    add(cache, b"a", 2, now=1)
    add(cache, b"b", 2, now=1)
    cache.publish(cache.allocate(Encoded(digest=b"c"), 2, late, prompt), late, prompt)
    assert [bool(cache.find(name)) for name in (b"a", b"b", b"c")] == [True, False, True]
    assert not add(cache, b"d", 1, now=late + 1)


@given(st.lists(st.tuples(st.sampled_from(["write", "publish", "hold", "release"]), st.integers(1, 6)), max_size=60))
def test_every_block_has_one_owner_and_a_held_one_stays(actions):
    cache, names, now = EmbeddingCache(10), count(), 0
    writing, published, held = [], [], []
    for action, number in actions:
        now += 4
        if action == "write" and (entry := cache.allocate(Encoded(digest=b"%d" % next(names)), number, now)):
            assert len(entry.blocks) == number
            writing.append(entry)
        elif action == "publish" and writing:
            published.append(writing.pop(0))
            cache.publish(published[-1], now)
        elif action == "hold" and published:
            held.append(published[number % len(published)])
            held[-1].holders += 1
        elif action == "release" and held:
            held.pop().holders -= 1
        published = [entry for entry in published if cache.find(entry.encoded.digest)]
        assert set(held) <= set(published)
        owned = [block for entry in writing + published for block in entry.blocks]
        assert len(set(owned)) == len(owned)
        assert set(owned) <= set(range(1, 11))
        counts = cache.counts()
        assert (counts.free, counts.held) == (10 - len(owned), sum(len(one.blocks) for one in {*writing, *held}))


async def test_prefills_pages_go_to_the_oldest_and_survive_a_cancel():
    pages, served = EmbeddingPages(3), []

    async def take(arrival):
        async with pages.take(5, arrival) as own:
            served.append((arrival, len(own)))
            await asyncio.sleep(0)

    async with pages.take(3, arrival=0):
        waiting = {arrival: asyncio.create_task(take(arrival)) for arrival in (3, 1, 2)}
        await asyncio.sleep(0)
    waiting[1].cancel()  # It has been woken, and has not run yet.
    await asyncio.wait(waiting.values(), timeout=5)
    assert (served, sorted(pages.free)) == ([(2, 3), (3, 3)], [0, 1, 2])


def test_an_image_is_kept_while_prefill_works_through_its_prompt():
    cache, digests = EmbeddingCache(2), {b"a", b"b"}
    first, second = (cache.allocate(Encoded(digest=digest), 1, 0) for digest in sorted(digests))
    for entry in first, second:
        cache.publish(entry, 0, digests)
    cache.note_progress(first, GRACE_SECONDS - 1)
    assert cache.allocate(Encoded(digest=b"c"), 2, GRACE_SECONDS + 1) is None
    assert cache.allocate(Encoded(digest=b"c"), 2, 2 * GRACE_SECONDS)
