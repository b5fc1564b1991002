"""Which images are encoded together, and under which token budget."""

from collections.abc import Sequence


def default_budgets(least: int, greatest: int) -> tuple[int, ...]:
    """Token budgets that double from the least, and always include the greatest."""
    return (*(least << step for step in range(greatest.bit_length()) if least << step < greatest), greatest)


def find_budget(budgets: Sequence[int], tokens: int) -> int | None:
    """The smallest budget that holds this many tokens, if any does."""
    return min((budget for budget in budgets if budget >= tokens), default=None)


def pack(sizes: Sequence[int], budget: int, max_images: int) -> list[list[int]]:
    """Pack images into batches of indexes, first fit.

    Each starts with the oldest image left, and takes every later one that still fits. An image that is larger than the
    budget goes alone.
    """
    batches: list[list[int]] = []
    free_tokens: list[int] = []
    for index, size in enumerate(sizes):
        fitting = (batch for batch, free in enumerate(free_tokens) if size <= free and len(batches[batch]) < max_images)
        if (batch := next(fitting, len(batches))) == len(batches):
            batches.append([])
            free_tokens.append(budget)
        batches[batch].append(index)
        free_tokens[batch] -= size
    return batches
