"""Time quantised GEMMs, the MoE's grouped GEMM and the latent MoE's tail on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from kernel_limits import HIDDEN, INNER, KV_HEADS, WIDTH, memset_rate, noise, seconds

from ekiden.kernels.fp8 import FP8, FP8_BLOCK, Scaling, quantize
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.matmul import matmul
from ekiden.kernels.gemm.quantized import Encoding, Matrix, Quantized, activations_of, swizzle, with_zero_points
from ekiden.kernels.moe.latent_tail import add_projection
from ekiden.kernels.moe.routing import choose_experts, combine, dispatch_tokens
from ekiden.kernels.norm import add_norm
from ekiden.models.linear import Linear, choose_forms

# Each measurement goes through this many layers' weights, so that the L2 cache does not hold them.
LAYERS = 8
DENSE_SHAPES = (HIDDEN + 2 * KV_HEADS * WIDTH, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
EXPERTS, TOP_K, EXPERT_WIDTH, EXPERT_INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B's.
FORMS = "bf16", "fp8 weights", "fp8", "block fp8", "nvfp4", "int4"
TAIL_HIDDEN, TAIL_LATENT = 7168, 3584


def matrix(form: str, rows: int, depth: int) -> Matrix:
    def scales(group: int) -> torch.Tensor:
        return torch.full((rows, depth // group), depth**-0.5, device="cuda")

    if form in ("nvfp4", "int4"):
        codes = swizzle(torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device="cuda"), form)
        if form == "int4":
            return Quantized(Encoding("int4", 128), codes, with_zero_points(scales(128), 8))
        return Quantized(Encoding("nvfp4", 16), codes, noise(rows, depth // 16).abs().to(FP8), scales(depth))
    values = noise(rows, depth)
    if form == "bf16":
        return values * depth**-0.5
    if form == "block fp8":
        groups, scaling = scales(FP8_BLOCK), Scaling(by_group=True)
        blocks = groups[::FP8_BLOCK].contiguous()
        return Quantized(Encoding("fp8", FP8_BLOCK), values.to(FP8), groups, None, scaling, blocks)
    return Quantized(Encoding("fp8"), values.to(FP8), None, scales(depth), Scaling() if form == "fp8" else None)


def dense_layers() -> None:
    """Time the GEMMs of a Qwen3-8B layer as the engine runs them, with the quantisation that no norm does for them."""

    def run(layers: list[list[Linear]], x: torch.Tensor) -> None:
        normed = quantize(x, layers[0][0].scaling)
        for qkv, out, up, down in layers:
            qkv(normed), out(x), down(up.feed(normed, down.scaling))

    for form in FORMS:
        layers = [
            [Linear(matrix(form, *shape), gating=shape[0] == 2 * INNER) for shape in DENSE_SHAPES]
            for _ in range(LAYERS)
        ]
        fallbacks = choose_forms(
            [linear for layer in layers for linear in layer], torch.bfloat16, range(256, 1025, 768)
        )
        taken = {rows: seconds(partial(run, layers, noise(rows, HIDDEN))) / LAYERS for rows in (1, 64, 256, 1024)}
        cells = (f"{rows} rows {duration * 1e6:.0f} µs" for rows, duration in taken.items())
        print(f"a layer's GEMMs in {form}:", ", ".join(cells), *fallbacks)


def expert_layers(form: str, byte_rate: float) -> None:
    """Time an MoE layer, with its router, top-k and combine."""
    shapes = (EXPERTS, EXPERT_WIDTH), (EXPERTS * 2 * EXPERT_INNER, EXPERT_WIDTH), (EXPERTS * EXPERT_WIDTH, EXPERT_INNER)
    layers = [[matrix("bf16", *shapes[0]), *(matrix(form, *shape) for shape in shapes[1:])] for _ in range(LAYERS)]

    def run(x: torch.Tensor) -> list[torch.Tensor]:
        chosen = []
        for router, up, down in layers:
            ids, routing_weights = choose_experts(matmul(x, router), TOP_K, normalize=True)
            routes = dispatch_tokens(ids, EXPERTS)
            scaling = activations_of(up)
            inner = quantize(gemm(quantize(x, scaling), up, not scaling, routes), scaling, gating=bool(scaling))
            combine(gemm(inner, down, False, routes)[None], routing_weights)
            chosen.append(ids)
        return chosen

    for tokens in 1, 2, 4, 16, 64, 1024:
        work = partial(run, noise(tokens, EXPERT_WIDTH))
        active = (
            sum(len(ids.unique()) for ids in work()) * 3 * EXPERT_INNER * EXPERT_WIDTH * (2 if form == "bf16" else 1)
        )
        share = active / (taken := seconds(work)) / byte_rate
        print(f"{form} experts, {tokens} tokens: {taken / LAYERS * 1e6:.0f} µs, {share:.0%} of memset")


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
    for form in "bf16", "block fp8":
        expert_layers(form, byte_rate)
    dense_layers()


if __name__ == "__main__":
    main()
