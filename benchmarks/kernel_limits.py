"""Time the main kernels at Qwen3-8B's shapes, as shares of what this GPU can do at best."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import Chunks, GpuAttentionMetadata, list_parts, list_tiles, tile_tokens
from ekiden.kernels.attention.paged import attend
from ekiden.kernels.fp8 import FP8
from ekiden.kernels.gemm.matmul import FEW_ROWS, matmul
from ekiden.kernels.norm import add_norm
from ekiden.kernels.sampling.sample import Draws, sample
from ekiden.kernels.vision.attention import attend_patches, count_query_rows, place_segments
from ekiden.kernels.zero_blocks import BlockZeroer
from ekiden.models.linear import Linear, choose_forms

HIDDEN, INNER, VOCAB, HEADS, KV_HEADS, WIDTH = 4096, 12288, 151_936, 32, 8, 128
TOWER_HEADS, TOWER_WIDTH = 16, 72  # Qwen3-VL-8B's.
# Each measurement goes through this many layers' data, so that the L2 cache does not hold it.
LAYERS = 12
# A name, what to run, the bytes that it must move, and its operations.
Case = tuple[str, Callable[[], object], int, int]
noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def seconds(work: Callable[[], object], graph: bool = True) -> float:
    work()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            work()
        work = captured.replay
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        work()  # Keeps the GPU busy while the timed launch is queued.
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def memset_rate() -> float:
    """Measure memset in bytes a second. It takes the best of several, as the driver may still be clearing memory."""
    pool = torch.empty(2**32, dtype=torch.uint8, device="cuda")
    rate = pool.nbytes / min(seconds(pool.zero_, graph=False) for _ in range(20))
    print(f"{torch.cuda.get_device_name()}: memset {rate / 1e12:.2f} TB/s")
    return rate


def matmul_cases() -> Iterator[Case]:
    shapes = (HIDDEN + 2 * KV_HEADS * WIDTH, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
    weights = [noise(shape) / 64 for shape in shapes * LAYERS]
    choose_forms([Linear(weights[0])], torch.bfloat16, range(0))  # It sets the library up.
    values = sum(weight.numel() for weight in weights)

    def run(inputs: dict[int, torch.Tensor], library: bool) -> None:
        for weight in weights:
            matmul(inputs[weight.shape[1]], weight, gating=len(weight) == 2 * INNER, library=library)

    for rows in 1, 64, 256, 1024:
        inputs = {depth: noise(rows, depth) for depth in (HIDDEN, INNER)}
        yield f"matmuls and gate, {rows} rows", partial(run, inputs, rows > FEW_ROWS), 2 * values, 2 * values * rows


def attention_case(sequences: int, context: int, count: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    blocks = -(-context // 64)
    pool = noise(sequences * blocks, LAYERS, 2, KV_HEADS, 64, WIDTH).to(dtype)
    table = torch.randperm(len(pool), device="cuda").view(sequences, blocks).int()
    rows = np.arange(sequences, dtype=np.int32).repeat(count)
    positions = np.tile(np.arange(context - count, context, dtype=np.int32), sequences)
    split = len(rows) if count == 1 else 0
    tiled = Chunks(*np.array([[0], [context - count], [len(rows) - split]], np.int32))
    lists = *list_parts(rows[:split], positions[:split]), list_tiles(tiled, 0, tile_tokens(HEADS // KV_HEADS))
    parts, first_parts, tiles, *where = (torch.from_numpy(values).cuda() for values in (*lists, rows, positions))
    metadata = GpuAttentionMetadata(parts, first_parts, tiles, torch.empty(len(parts), HEADS, WIDTH + 4, device="cuda"))
    queries, places = noise(len(rows), HEADS, WIDTH), TokenPlaces(table, *where, 64)

    def run() -> None:
        for layer in range(LAYERS):
            attend(queries, KVPages(pool[:, layer, 0], pool[:, layer, 1]), places, metadata)

    name = f"attention, {sequences} x {count} tokens at {context}" + ", FP8 cache" * (dtype is FP8)
    return (
        name,
        run,
        LAYERS * sequences * context * KV_HEADS * WIDTH * 2 * dtype.itemsize,
        LAYERS * int((positions + 1).sum()) * HIDDEN * 4,
    )


def tower_attention_case(segments: int, patches: int, windowed: bool) -> Case:
    """With `windowed`, even long segments get the Triton form."""
    qkv = noise(LAYERS, segments * patches, 3 * TOWER_HEADS * TOWER_WIDTH)
    query_rows = count_query_rows(TOWER_WIDTH, qkv.dtype, qkv.device, windowed)
    tiles = place_segments(np.full(segments, patches), query_rows, qkv.device)
    name = f"tower's attention, {segments} x {patches}" + ", Triton" * windowed
    operations = 4 * qkv.numel() // 3 * patches
    return name, lambda: [attend_patches(one, TOWER_HEADS, tiles) for one in qkv], 4 * qkv.nbytes // 3, operations


def cases() -> Iterator[Case]:
    yield from matmul_cases()
    yield attention_case(16, 8320, 1, FP8)
    yield attention_case(1, 8192, 1024, FP8)
    for shape in (1, 1152, 1), (64, 1152, 1), (256, 1152, 1), (16, 8320, 1), (1, 1024, 1024), (1, 8192, 1024):
        yield attention_case(*shape)
    for sizes, windowed in product([(1, 4096), (1, 12544), (128, 64)], (False, True)):
        yield tower_attention_case(*sizes, windowed)
    rows, gamma = noise(LAYERS, 2, 1024, HIDDEN), noise(HIDDEN)
    yield "add and norm, 1024 rows", lambda: [add_norm(*pair, gamma, 1e-6) for pair in rows], 2 * rows.nbytes, 0
    logits = noise(256, VOCAB)
    sequences = torch.arange(256, dtype=torch.int32).cuda()
    for top_k, top_p in (0, 1.0), (20, 0.9), (0, 0.9):
        draws = Draws(sequences.long(), torch.tensor([[0.7, top_k, top_p, 0]] * 256).cuda(), sequences, sequences)
        yield f"sampling, 256 rows, top-k {top_k}, top-p {top_p}", partial(sample, logits, draws), logits.nbytes, 0


def main() -> None:
    square, pool = noise(8192, 8192), torch.ones(512, 9 * 2**18, dtype=torch.int32, device="cuda")
    operations_rate = 2 * 8192**3 / seconds(lambda: square @ square)
    byte_rate = memset_rate()
    print(f"a large GEMM: {operations_rate / 1e12:.0f} TFLOP/s")
    zeroing = seconds(partial(BlockZeroer([pool]).zero, torch.randperm(512).tolist()), graph=False)
    print(f"{'zeroing 512 blocks':42}{zeroing * 1e3:8.3f} ms {pool.nbytes / byte_rate / zeroing:5.0%} of memset")
    for name, work, moved, operations in cases():
        floor, bound = max((moved / byte_rate, "memory"), (operations / operations_rate, "arithmetic"))
        taken = seconds(work)
        print(f"{name:42}{taken * 1e3:8.3f} ms {floor / taken:5.0%} of the {bound} limit")


if __name__ == "__main__":
    main()
