import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ekiden.cache.blocks import SPARE_BLOCK, BlockPool, block_key, salt_key
from ekiden.cache.tiers import Tiers

TOTAL = 8
keys = st.sampled_from([bytes([index]) for index in range(6)])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.owners, self.content = BlockPool(TOTAL), [], {}

    def held(self):
        return {block for blocks in self.owners for block in blocks}

    @rule(count=st.integers(0, 4))
    def allocate(self, count):
        if count > TOTAL - len(self.held()):
            with pytest.raises(ValueError, match="available"):
                self.pool.allocate(count)
            return
        blocks = self.pool.allocate(count)
        assert len(set(blocks) - self.held() - {SPARE_BLOCK}) == count
        self.content |= dict.fromkeys(blocks)
        self.owners.append(blocks)

    @precondition(lambda self: self.held())
    @rule(key=keys, data=st.data())
    def publish(self, key, data):
        block = data.draw(st.sampled_from(sorted(self.held())))
        self.content[block] = self.content[block] or key
        self.pool.publish(block, self.content[block])
        assert self.pool.match([self.content[block]])

    @rule(wanted=st.lists(keys, unique=True))
    def share(self, wanted):
        blocks = self.pool.match(wanted)
        assert [self.content[block] for block in blocks] == wanted[: len(blocks)]
        predicted = self.pool.available_beside(blocks)
        self.pool.hold(blocks)
        self.owners.append(blocks)
        assert self.pool.available == predicted

    @precondition(lambda self: self.owners)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.owners.pop(data.draw(st.integers(0, len(self.owners) - 1))))

    @invariant()
    def every_block_is_in_one_state(self):
        total, free, cached, held = self.pool.counts()
        assert (free + cached + held, held) == (total, len(self.held()))


TestPool = PoolMachine.TestCase


def test_free_blocks_go_first_and_then_the_tail_of_the_oldest_prefix():
    pool = BlockPool(5)
    for prefix in [b"a", b"b"], [b"c", b"d"]:
        blocks = pool.allocate(2)
        for block, key in zip(blocks, prefix, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.allocate(2)
    assert (len(pool.match([b"a", b"b"])), len(pool.match([b"c", b"d"]))) == (1, 2)


def test_a_key_covers_the_salt_and_every_earlier_block():
    def second_key(salt, first):
        return block_key(block_key(salt_key(salt), first), [3, 4])

    assert len({second_key("", [1, 2]), second_key("x", [1, 2]), second_key("", [2, 1])}) == 3


def test_a_block_that_is_lent_while_it_is_being_offloaded_stays_on_the_device():
    tiers, keys = Tiers(BlockPool(32), host_blocks=8), [bytes([index]) for index in range(32)]
    for key in keys:
        tiers.device.publish(*(blocks := tiers.device.allocate(1)), key)
        tiers.device.release(blocks)
    lent, idle = offloads = tiers.begin_offload()
    place = tiers.find(lent.key)
    tiers.end_offload(offloads)
    assert tiers.is_unchanged(place)
    assert (idle.key in tiers.device, idle.key in tiers.host) == (False, True)
