"""The check at start that kernels are batch-invariant: all forms of one must give the same bits.

A kernel that fails runs in a slower form.
"""

import logging
from collections.abc import Iterable

import numpy as np
import torch

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.engine.runner import Runner
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.metadata import Chunks
from ekiden.models.invariance import no_invariant_form, same_bits
from ekiden.models.layers import AttentionKind
from ekiden.models.linear import choose_forms
from ekiden.models.model import Model

log = logging.getLogger(__name__)

# Within the first segment of attention, across the boundary to the second, and past a round of merging partials.
_CONTEXT_LENGTHS = 64, 540, 2600
_QUERY_TOKENS, _RANDOM_BLOCKS = 64, 7
# Tokens at a time: few and many take different forms of split attention, and an odd count moves them in their tiles.
_SPLIT_CHUNKS, _TILED_CHUNK = (4, 16), 13
_SPLIT, _HOPPER = "split-KV attention", "Hopper's attention"


def check_gemms(model: Model, shapes: StepShapes) -> list[str]:
    """Choose batch-invariant forms for every GEMM and scan. Returns those that need a slower one."""
    dtype = model.weights.dtype
    fallbacks = choose_forms(model.linears, dtype, shapes.library_rows(shapes.max_step_tokens))
    fallbacks += choose_forms([model.vocabulary.head.linear], dtype, shapes.library_rows(shapes.max_samples))
    return fallbacks + (model.check_sublayers() if shapes.on_gpu else [])


def check_attention(runner: Runner, model: Model, shapes: StepShapes) -> list[str]:
    """On a GPU, compare attention's faster forms with its plain tiles, and use only those that give the same bits.

    It runs on the real KV cache and block table, as their strides are compiled into the kernels.
    """
    if not shapes.on_gpu:
        return []
    differing = {form for kind in model.first_attention for form in _differing_forms(runner, model, shapes, kind)}
    runner.inputs.use_split_attention(_SPLIT not in differing)
    runner.inputs.hopper_forms = _HOPPER not in differing
    return sorted(differing)


def _differing_forms(runner: Runner, model: Model, shapes: StepShapes, kind: AttentionKind) -> list[str]:
    """The forms that do not give the bits of the plain tiles, in the layers of one kind."""
    inputs, heads, device = runner.inputs, kind.heads, runner.storage.memory.device
    group_index = list(runner.state.block_tables).index(kind.window)
    group, generator = model.layout.groups[group_index], torch.Generator(device).manual_seed(0)
    blocks = range(SPARE_BLOCK + 1, min(len(runner.storage.pools[group_index]), _RANDOM_BLOCKS + 1))
    for pages in runner.cache[model.first_attention[kind]]:
        if pages is not None:
            noise = torch.randn(len(blocks), *pages.shape[1:], generator=generator, device=device)
            pages[blocks.start : blocks.stop] = noise
    table = runner.state.block_tables[group.window][0]
    table[:] = blocks.start + torch.arange(len(table), device=device) % len(blocks)
    count = min(_QUERY_TOKENS, shapes.max_step_tokens, shapes.max_length)
    queries = torch.randn(count, heads.queries, heads.width, generator=generator, device=device).to(model.weights.dtype)
    # A window's start, too, must cross from one segment to the next.
    lengths = {min(length + shift, shapes.max_length) for length in _CONTEXT_LENGTHS for shift in (0, group.window)}

    def attend(chunk: int, *forms: str) -> torch.Tensor:
        inputs.use_split_attention(_SPLIT in forms)
        inputs.hopper_forms = _HOPPER in forms
        results = []
        for end in sorted(lengths):
            for start in range(end - count, end, chunk):
                tokens = min(chunk, end - start)
                chunks = Chunks(*np.array([[0], [start], [tokens]], np.int32))
                batch = inputs.batch(inputs.load(chunks, samples=np.zeros(1, np.int32)).shape)
                results.append(model.attend(kind, queries[batch.positions % count], batch, runner.cache)[:tokens])
        return torch.cat(results)

    expected = attend(count)
    if not same_bits(attend(_TILED_CHUNK), expected):
        raise no_invariant_form("attention")

    def agrees(chunks: Iterable[int], *forms: str) -> bool:
        return all(same_bits(attend(chunk, *forms), expected) for chunk in chunks)

    differing = [] if agrees(_SPLIT_CHUNKS, _SPLIT) else [_SPLIT]
    if not (agrees((count, _TILED_CHUNK), _HOPPER) and (differing or agrees((*_SPLIT_CHUNKS, count), _SPLIT, _HOPPER))):
        differing.append(_HOPPER)
    table[:] = SPARE_BLOCK
    runner.storage.zero(blocks, group_index)
    return differing


def log_fallbacks(kernels: Iterable[str]) -> None:
    for kernel in kernels:
        log.warning("%s is not batch-invariant on this device; using a slower form", kernel)
