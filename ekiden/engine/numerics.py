"""Identifies a worker's numerics by what its kernels compute, so that no version has to be raised by hand."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import torch
import triton

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.grammars import Grammars
from ekiden.core.sampling import MAX_LOGPROBS, Sampling
from ekiden.engine.plan import Plan
from ekiden.engine.runner import Runner
from ekiden.engine.shapes import StepShapes
from ekiden.models.model import Model
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

_CHUNK_TOKENS = 16
# Past several segments of attention, and past the 2,048 positions that DSA selects.
_CONTEXT_BLOCKS = 33
_GREEDY = Sampling(max_tokens=1, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)
_SAMPLINGS = (
    _GREEDY._replace(seed=1, temperature=100),
    _GREEDY._replace(seed=2, choice=1, temperature=10, top_k=50, top_p=0.9, min_p=0.01),
    _GREEDY._replace(repetition_penalty=2, presence_penalty=1, frequency_penalty=1, logit_bias=((0, 1),)),
)


def library_versions() -> str:
    return f"torch {torch.__version__} and Triton {triton.__version__}"


def identify_numerics(outputs: bytes) -> str:
    """Name numerics by a hash of a probe's outputs and, as a probe is only a sample, by the libraries' versions."""
    return f"{hashlib.sha256(outputs).hexdigest()[:16]} on {library_versions()}"


def probe_numerics(plan: Plan, model: Model, grammars: Grammars) -> str:
    """Identify the numerics by scoring and sampling a fixed prompt.

    It uses a separate runner, so neither the role nor any limit matters.
    """
    length = (_CONTEXT_BLOCKS + 1) * PAGE_TOKENS
    shapes = StepShapes(plan.shapes.on_gpu, length, _CHUNK_TOKENS, _CHUNK_TOKENS, samples=True, eager=True)
    budget = replace(
        plan.budget, embedding_pool_bytes=0, side_blocks=[2] * len(plan.budget.side_blocks), host_blocks=()
    )
    budget = replace(budget, memory_bytes=budget.memory_for(2 * PAGE_TOKENS))
    runner = Runner(replace(plan, budget=budget, shapes=shapes), model, grammars)
    runner.inputs.use_split_attention(False)
    runner.inputs.hopper_forms = False
    for table in runner.state.block_tables.values():
        table[0, :-1], table[0, -1] = 1, 2
    return identify_numerics(repr([runner.launch(step).wait() for step in _probe_steps(model.vocab_size)]).encode())


def _probe_steps(vocab_size: int) -> Iterator[Step]:
    """A short chunk, and then single tokens after a long context, which is that chunk's block many times over."""
    context = _CONTEXT_BLOCKS * PAGE_TOKENS
    tokens = [position * 7919 % vocab_size for position in range(context + len(_SAMPLINGS))]
    prompt = Sequence(tokens[:_CHUNK_TOKENS], _CHUNK_TOKENS, _GREEDY, row=0)
    yield Step(joined=[prompt], chunks=[(0, 0, _CHUNK_TOKENS, True)])
    for position, sampling in enumerate(_SAMPLINGS, context):
        yield Step(joined=[Sequence(tokens[: position + 1], context, sampling, row=0)], chunks=[(0, position, 1, True)])
