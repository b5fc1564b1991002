"""Time quantised GEMMs, the MoE's grouped GEMM and the latent MoE's tail on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from kernel_limits import HIDDEN, INNER, KV_HEADS, WIDTH, memset_rate, noise, seconds

from ekiden.kernels.gemm.grouped import grouped_gemm
from ekiden.kernels.gemm.matmul import FEW_ROWS, library_rows, matmul
from ekiden.kernels.gemm.quantized import Matrix, Quantized, swizzle
from ekiden.kernels.moe.latent_tail import add_projection
from ekiden.kernels.moe.routing import choose_experts, combine, dispatch_tokens
from ekiden.kernels.norm import add_norm

# Each measurement goes through this many layers' weights, so that the L2 cache does not hold them.
LAYERS = 8
DENSE_SHAPES = (HIDDEN + 2 * KV_HEADS * WIDTH, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
EXPERTS, TOP_K, EXPERT_WIDTH, EXPERT_INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B's.
TAIL_HIDDEN, TAIL_LATENT = 7168, 3584


def matrix(form: str, rows: int, depth: int) -> Matrix:
    scales = torch.full((rows, 1), depth**-0.5, device="cuda")
    if form == "nvfp4":
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device="cuda")
        return Quantized(swizzle(codes), noise(rows, depth // 16).abs().to(torch.float8_e4m3fn), scales)
    values = noise(rows, depth)
    return Quantized(values.to(torch.float8_e4m3fn), None, scales) if form == "fp8" else values * depth**-0.5


def dense_layers() -> None:
    """Time the GEMMs of a Qwen3-8B layer, as the engine runs each weight format."""
    forms = {form: [matrix(form, *shape) for shape in DENSE_SHAPES * LAYERS] for form in ("bf16", "fp8", "nvfp4")}
    library_rows(noise(16, 16), [])

    def run(weights: list[Matrix], inputs: dict[int, torch.Tensor]) -> None:
        for weight in weights:
            x, gating = inputs[weight.shape[1]], weight.shape[0] == 2 * INNER
            if isinstance(weight, Quantized):
                grouped_gemm(x, weight, gating)
            else:
                matmul(x, weight, gating=gating, library=len(x) > FEW_ROWS)

    for rows in 1, 64, 256, 1024:
        inputs = {depth: noise(rows, depth) for depth in (HIDDEN, INNER)}
        taken = {form: seconds(partial(run, weights, inputs)) / LAYERS for form, weights in forms.items()}
        cells = (
            f"{form} {duration * 1e6:.0f} µs ({taken['bf16'] / duration:.2f}x)" for form, duration in taken.items()
        )
        print(f"a layer's GEMMs, {rows} rows:", ", ".join(cells))


def expert_layers(byte_rate: float) -> None:
    """Time an MoE layer, with its router, top-k and combine."""
    shapes = (EXPERTS, EXPERT_WIDTH), (EXPERTS * 2 * EXPERT_INNER, EXPERT_WIDTH), (EXPERTS * EXPERT_WIDTH, EXPERT_INNER)
    layers = [[matrix("bf16", *shape) for shape in shapes] for _ in range(LAYERS)]

    def run(x: torch.Tensor) -> list[torch.Tensor]:
        chosen = []
        for router, up, down in layers:
            ids, routing_weights = choose_experts(matmul(x, router), TOP_K, normalize=True)
            routes = dispatch_tokens(ids, EXPERTS)
            combine(grouped_gemm(grouped_gemm(x, up, True, routes), down, False, routes), routing_weights)
            chosen.append(ids)
        return chosen

    for tokens in 1, 2, 4, 16, 64, 1024:
        work = partial(run, noise(tokens, EXPERT_WIDTH))
        active = sum(len(ids.unique()) for ids in work()) * 3 * EXPERT_INNER * EXPERT_WIDTH * 2
        taken = seconds(work)
        print(f"experts, {tokens} tokens: {taken / LAYERS * 1e6:.0f} µs, {active / taken / byte_rate:.0%} of memset")


def latent_tails() -> None:
    """Time one rank's share of the tail, without the all-reduces."""
    weights, gamma = [noise(TAIL_HIDDEN, TAIL_LATENT) / 64 for _ in range(4 * LAYERS)], noise(TAIL_LATENT)

    def plain(latent: torch.Tensor, shared: torch.Tensor, weight: torch.Tensor) -> None:
        shared += torch.mm(add_norm(latent, None, gamma, 1e-5), weight.T)

    def fused(width: int, latent: torch.Tensor, shared: torch.Tensor, weight: torch.Tensor) -> None:
        add_projection(shared[:, :width], latent, weight[:width], gamma, 1e-5)

    def time(form: Callable[..., None], tokens: int) -> float:
        latent, shared = noise(tokens, TAIL_LATENT), noise(tokens, TAIL_HIDDEN)
        return seconds(lambda: [form(latent, shared, weight) for weight in weights]) / len(weights)

    for tokens in 1, 16, 1024:
        whole, shards = time(plain, tokens), {tp: time(partial(fused, TAIL_HIDDEN // tp), tokens) for tp in (8, 16)}
        cells = (f"TP {tp} {duration * 1e6:.1f} µs ({whole / duration:.1f}x)" for tp, duration in shards.items())
        print(f"latent tail, {tokens} tokens: plain {whole * 1e6:.1f} µs,", ", ".join(cells))


def main() -> None:
    byte_rate = memset_rate()
    latent_tails()
    expert_layers(byte_rate)
    dense_layers()


if __name__ == "__main__":
    main()
