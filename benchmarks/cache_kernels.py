"""Time a decode step's MLA, DSA and Mamba-2 scan on a GPU."""

from functools import partial

import numpy as np
import torch
from kernel_limits import memset_rate, noise, seconds

from ekiden.kernels.attention.dsa_indexer import select
from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import GpuAttentionMetadata, list_parts
from ekiden.kernels.attention.mla import LatentQueries, mla_attention
from ekiden.kernels.ssm.mamba2 import SsmParams, scan

BATCH = 64
# Each measurement goes through this many layers' cache, so that the L2 cache does not hold it.
LAYERS = 4
HEADS, LATENT, ROTARY = 16, 512, 64  # A rank's of DeepSeek-V3 at TP 8.
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 2048
MAMBA_HEADS, MAMBA_WIDTH, MAMBA_DEPTH, GROUPS = 128, 64, 128, 8  # Nemotron-H-8B's.
on_gpu = partial(torch.as_tensor, dtype=torch.int32, device="cuda")


def time_mla(length: int, sparse: bool) -> float:
    """Return the seconds that one layer takes. With `sparse` it is DSA, and includes the indexer."""
    blocks, rows = BATCH * length // 64, np.arange(BATCH)
    widths = [64 * width for width in (LATENT, ROTARY, INDEX_WIDTH)]
    pools = (noise(blocks, sum(widths)).split(widths, dim=1) for _ in range(LAYERS))
    layers = [LatentPages(*(part.unflatten(1, (64, -1)) for part in pool)) for pool in pools]
    places = TokenPlaces(on_gpu(torch.randperm(blocks).view(BATCH, -1)), on_gpu(rows), on_gpu([length - 1] * BATCH), 64)
    parts, first_parts = map(on_gpu, list_parts(rows, np.full(BATCH, (TOP_K if sparse else length) - 1)))
    metadata = GpuAttentionMetadata(
        parts, first_parts, parts[:0], torch.empty(len(parts), HEADS, LATENT + 4, device="cuda")
    )
    queries = LatentQueries(noise(BATCH, HEADS, LATENT), noise(BATCH, HEADS, ROTARY), 0.05)
    indexing = noise(BATCH, INDEX_HEADS, INDEX_WIDTH), noise(BATCH, INDEX_HEADS)

    def run() -> None:
        for pages in layers:
            selection = select(*indexing, pages.index_keys, places, TOP_K) if sparse else None
            mla_attention(queries, pages, places, metadata, selection)

    return seconds(run) / LAYERS


def time_ssm_scan(sequences: int, tokens: int) -> float:
    layers = torch.zeros(LAYERS, sequences, MAMBA_HEADS, MAMBA_WIDTH, MAMBA_DEPTH, device="cuda")
    xBC = noise(sequences * tokens, MAMBA_HEADS * MAMBA_WIDTH + 2 * GROUPS * MAMBA_DEPTH)
    dt, ssm = noise(len(xBC), MAMBA_HEADS), SsmParams(*noise(3, MAMBA_HEADS).float(), 0.0, 100.0)
    runs = on_gpu([(index * tokens, tokens, index, 0, 0) for index in range(sequences)])
    return seconds(lambda: [scan(xBC, dt, ssm, states, runs) for states in layers]) / LAYERS


def main() -> None:
    byte_rate = memset_rate()
    for length in 4096, 65536:
        dense, sparse = (time_mla(length, is_sparse) for is_sparse in (False, True))
        share = BATCH * length * (LATENT + ROTARY) * 2 / dense / byte_rate
        print(f"MLA, {length} tokens: {dense * 1e6:.0f} µs, {share:.0%} of memset")
        print(f"DSA, {length} tokens: {sparse * 1e6:.0f} µs ({dense / sparse:.1f}x)")
    step = time_ssm_scan(BATCH, 1)
    share = BATCH * MAMBA_HEADS * MAMBA_WIDTH * MAMBA_DEPTH * 4 * 2 / step / byte_rate
    print(f"SSM step: {step * 1e6:.0f} µs, {share:.0%} of memset")
    print(f"SSM scan of 2048 tokens: {time_ssm_scan(1, 2048) * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
