import asyncio

from hypothesis import given
from hypothesis import strategies as st

from ekiden.encoder_service.cache import EmbeddingCache
from ekiden.worker.embedding_pages import EmbeddingPages


def test_the_least_recently_used_goes_first_and_none_goes_in_vain():
    cache = EmbeddingCache(4)
    for name in b"a", b"b":
        cache.publish(name, cache.allocate(2))
    cache.use(b"a")
    assert cache.make_room(3, [b"a"]) is None
    assert (cache.make_room(1, list(cache)), list(cache)) == ([b"b"], [b"a"])


@given(st.lists(st.tuples(st.sampled_from(["write", "publish", "drop", "pin"]), st.integers(1, 6)), max_size=60))
def test_every_block_has_one_owner(actions):
    cache, writing, pinned = EmbeddingCache(10), [], set()
    for name, (action, number) in enumerate(actions):
        if action == "write" and cache.make_room(number, [one for one in cache if one not in pinned]) is not None:
            writing.append(cache.allocate(number))
        elif action == "publish" and writing:
            cache.publish(name, writing.pop(0))
        elif action == "drop" and writing:
            cache.free(writing.pop())
        elif action == "pin":
            pinned = set(list(cache)[::number])
        owned = [block for blocks in (*writing, *map(cache.use, list(cache))) for block in blocks]
        assert len(set(owned)) == len(owned) and set(owned) <= set(range(1, 11))  # noqa: PT018
        counts, held = cache.counts(set(cache) - pinned), [*writing, *map(cache.use, pinned)]
        assert (counts.free, counts.held) == (10 - len(owned), sum(map(len, held)))


async def test_a_workers_pages_go_to_the_oldest_and_survive_a_cancel():
    pages, served = EmbeddingPages(3), []

    async def take(arrival):
        async with pages.take(5, arrival) as own:
            served.append((arrival, len(own)))
            await asyncio.sleep(0)

    async with pages.take(3, 0):
        waiting = {arrival: asyncio.create_task(take(arrival)) for arrival in (3, 1, 2)}
        await asyncio.sleep(0)
    waiting[1].cancel()  # It has been woken, and has not run yet.
    await asyncio.wait(waiting.values(), timeout=5)
    assert (served, sorted(pages.free)) == ([(2, 3), (3, 3)], [0, 1, 2])
