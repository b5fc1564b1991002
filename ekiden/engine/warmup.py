"""Warm-up steps, run before any request. They compile every kernel, and the first is as large as a step can be."""

from collections.abc import Iterator

from ekiden.core.sampling import MAX_LOGPROBS, Sampling
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.gemm.matmul import FEW_ROWS
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

_TIMED_PROMPT_TOKENS = 1024
_EVERY_OPTION = Sampling(
    max_tokens=1, min_tokens=1, temperature=1, top_k=2, top_p=0.5, min_p=0.1, repetition_penalty=2,
    stop_token_ids=(0,), logprobs=MAX_LOGPROBS, logit_bias=((0, 1),),
)  # fmt: skip


def warmup_steps(shapes: StepShapes, images: bool) -> Iterator[Step]:
    """Yield the warm-up steps. No row has blocks yet, so all of them read and write the spare block."""
    max_sequences = min(shapes.max_requests, shapes.max_step_tokens)
    largest = _step(shapes, max_sequences, shapes.max_step_tokens)
    if images:
        largest.embedded = [
            (index, token, 0) for index, chunk in enumerate(largest.chunks) for token in range(chunk[2])
        ]
    yield largest
    if (drafts := min(shapes.max_drafts, shapes.max_samples - 1, shapes.max_length - 3)) > 0:
        yield _drafting_step(min(max_sequences, shapes.max_samples // (1 + drafts)), drafts)
    if shapes.on_gpu:
        for tokens in 1, FEW_ROWS // 4, FEW_ROWS:
            yield _step(shapes, min(max_sequences, tokens), min(tokens, shapes.max_step_tokens))
        yield _step(shapes, 1, shapes.max_step_tokens)
        yield Step(chunks=[(0, 0, 1, 0)])


def timing_step(shapes: StepShapes, tokens: int, vocab_size: int) -> Step:
    """A step of prompts of a usual length, whose tokens differ as they must to reach every expert of an MoE."""
    step, length = Step(), min(_TIMED_PROMPT_TOKENS, shapes.max_length)
    for row, start in zip(range(shapes.max_requests), range(0, tokens, length), strict=False):
        prompt = [index * 7919 % vocab_size for index in range(start, min(start + length, tokens))]
        step.joined.append(Sequence(prompt, len(prompt), row=row))
        step.chunks.append((row, 0, len(prompt), 0))
        step.prompt_tokens += len(prompt) - 1
    return step


def _drafting_step(sequences: int, drafts: int) -> Step:
    joined = [Sequence([0, 0], 1, _EVERY_OPTION, row=row) for row in range(sequences)]
    return Step(joined, chunks=[(row, 1, 1 + drafts, 1 + drafts) for row in range(sequences)], follows_drafts=True)


def _step(shapes: StepShapes, sequences: int, tokens: int) -> Step:
    """A step of this many sequences and tokens. The first sequences take all that they can, and the rest one each."""
    step = Step()
    for row in range(sequences):
        count = min(tokens - (sequences - 1 - row), shapes.max_length - 1)
        tokens -= count
        step.joined.append(Sequence([0] * count, count, _EVERY_OPTION if shapes.samples else None, row=row))
        step.chunks.append((row, 0, count, shapes.samples))
    return step
