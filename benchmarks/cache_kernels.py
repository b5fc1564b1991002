"""Time MLA, DSA and the Mamba-2 scan on a GPU, for streams and for a prompt."""

from functools import partial

import numpy as np
import torch
from kernel_limits import memset_rate, noise, seconds

from ekiden.kernels.attention.dsa_indexer import select
from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import Chunks, GpuAttentionMetadata, list_parts, list_tiles, tile_tokens
from ekiden.kernels.attention.mla import LatentQueries, mla_attention
from ekiden.kernels.fp8 import FP8
from ekiden.kernels.ssm.mamba2 import SsmParams, scan

BATCH = 64
# Each measurement goes through this many layers' cache, so that the L2 cache does not hold it.
LAYERS = 4
HEADS, LATENT, ROTARY = 16, 512, 64  # A rank's of DeepSeek-V3 at TP 8.
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 2048
MAMBA_HEADS, MAMBA_WIDTH, MAMBA_DEPTH, GROUPS = 128, 64, 128, 8  # Nemotron-H-8B's.
on_gpu = partial(torch.as_tensor, dtype=torch.int32, device="cuda")


def time_mla(
    length: int, sparse: bool, streams: int = BATCH, prompt: int = 0, dtype: torch.dtype = torch.bfloat16
) -> float:
    """Return one layer's seconds, for streams or for a prompt's last tokens. `sparse` is DSA, with its indexer."""
    sequences, tokens = (1, prompt) if prompt else (streams, streams)
    blocks, widths = sequences * length // 64, (LATENT, ROTARY)
    pools = (
        noise(blocks, 64 * sum(widths)).to(dtype).split([64 * width for width in widths], dim=1) for _ in range(LAYERS)
    )
    layers = [
        LatentPages(*(part.unflatten(1, (64, -1)) for part in pool), noise(blocks, 64, INDEX_WIDTH)) for pool in pools
    ]
    rows, positions = (
        np.arange(tokens) % sequences,
        np.arange(length - prompt, length) if prompt else np.full(tokens, length - 1),
    )
    places = TokenPlaces(on_gpu(torch.randperm(blocks).view(sequences, -1)), on_gpu(rows), on_gpu(positions), 64)
    split = tokens - prompt
    parts, first_parts = map(
        on_gpu, list_parts(rows[:split], positions[:split].clip(max=TOP_K - 1 if sparse else None))
    )
    tiles = on_gpu(list_tiles(Chunks(*np.array([[0], [length - prompt], [prompt]])), 0, tile_tokens(HEADS)))
    metadata = GpuAttentionMetadata(
        parts, first_parts, tiles, torch.empty(len(parts), HEADS, LATENT + 4, device="cuda")
    )
    queries = LatentQueries(noise(tokens, HEADS, LATENT), noise(tokens, HEADS, ROTARY), 0.05)
    indexing = noise(tokens, INDEX_HEADS, INDEX_WIDTH), noise(tokens, INDEX_HEADS)

    def run() -> None:
        for pages in layers:
            selection = select(*indexing, pages.index_keys, places, TOP_K) if sparse else None
            mla_attention(queries, pages, places, metadata, selection)

    return seconds(run) / LAYERS


def time_ssm_scan(sequences: int, tokens: int) -> float:
    layers = torch.zeros(LAYERS, sequences, 1, MAMBA_HEADS, MAMBA_WIDTH, MAMBA_DEPTH, device="cuda")
    xBC = noise(sequences * tokens, MAMBA_HEADS * MAMBA_WIDTH + 2 * GROUPS * MAMBA_DEPTH)
    dt, ssm = noise(len(xBC), MAMBA_HEADS), SsmParams(*noise(3, MAMBA_HEADS).float(), 0.0, 100.0)
    runs = on_gpu([(index * tokens, tokens, index, 0, 0, tokens) for index in range(sequences)])
    return seconds(lambda: [scan(xBC, dt, ssm, states, runs) for states in layers]) / LAYERS


def main() -> None:
    byte_rate = memset_rate()
    for length in 4096, 65536:
        dense, sparse = (time_mla(length, is_sparse) for is_sparse in (False, True))
        share = BATCH * length * (LATENT + ROTARY) * 2 / dense / byte_rate
        print(f"MLA, {length} tokens: {dense * 1e6:.0f} µs, {share:.0%} of memset")
        print(f"DSA, {length} tokens: {sparse * 1e6:.0f} µs ({dense / sparse:.1f}x)")
    print(f"MLA on an FP8 cache, 4096 tokens: {time_mla(4096, False, dtype=FP8) * 1e6:.0f} µs")
    print(f"MLA, one stream of 1152 tokens: {time_mla(1152, False, streams=1) * 1e6:.1f} µs")
    dense, sparse = (time_mla(8192, is_sparse, prompt=2048) for is_sparse in (False, True))
    rate = 2048 * (8192 - 1024) * HEADS * (2 * LATENT + ROTARY) * 2 / dense / 1e12
    print(f"a prompt's 2048 tokens up to 8192: MLA {dense * 1e6:.0f} µs, {rate:.0f} TFLOP/s; DSA {sparse * 1e6:.0f} µs")
    step = time_ssm_scan(BATCH, 1)
    share = BATCH * MAMBA_HEADS * MAMBA_WIDTH * MAMBA_DEPTH * 4 * 2 / step / byte_rate
    print(f"SSM step: {step * 1e6:.0f} µs, {share:.0%} of memset")
    print(f"SSM scan of 2048 tokens: {time_ssm_scan(1, 2048) * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
