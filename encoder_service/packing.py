"""Which images are encoded together, and under which budget of tokens."""

from collections.abc import Sequence


def default_budgets(least: int, greatest: int) -> tuple[int, ...]:
    """They double from the least, and the greatest is always there."""
    return (*(least << step for step in range(greatest.bit_length()) if least << step < greatest), greatest)


def find_budget(budgets: Sequence[int], tokens: int) -> int | None:
    """The smallest that holds them."""
    return min((budget for budget in budgets if budget >= tokens), default=None)


def pack(sizes: Sequence[int], budget: int, max_images: int) -> list[list[int]]:
    """Batches of indexes. Each starts with the oldest image left, and takes every later one that still fits.

    An image that is larger than the budget goes alone.
    """
    batches: list[list[int]] = []
    rooms: list[int] = []
    for index, size in enumerate(sizes):
        fitting = (at for at, room in enumerate(rooms) if size <= room and len(batches[at]) < max_images)
        if (at := next(fitting, len(batches))) == len(batches):
            batches.append([])
            rooms.append(budget)
        batches[at].append(index)
        rooms[at] -= size
    return batches
