import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvboost.cache.slots import SlotAllocator


@given(st.lists(st.tuples(st.sampled_from(["take", "share", "release"]), st.integers(0, 9))))
def test_a_slot_is_free_exactly_when_nothing_holds_it(actions):
    slots, held = SlotAllocator(20), []
    for action, number in actions:
        in_use = {slot for each in held for slot in each}
        assert slots.num_free == 20 - len(in_use)
        if action == "take" and number <= slots.num_free:
            held.append(slots.take(number))
            assert len(set(held[-1]) - in_use) == number
        elif action == "share" and held:
            held.append(held[number % len(held)][::2])
            slots.share(held[-1])
        elif action == "release" and held:
            slots.release(held.pop(number % len(held)))


def test_misuse_is_an_error_not_a_wrong_count():
    slots = SlotAllocator(4)
    with pytest.raises(RuntimeError, match="5 slots"):
        slots.take(5)
    taken = slots.take(2)
    slots.release(taken)
    for misuse in (slots.release, slots.share):
        with pytest.raises(RuntimeError, match="after it was freed"):
            misuse(taken)
