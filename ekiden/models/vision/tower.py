"""A vision transformer (ViT), put together from an architecture's layers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from ekiden.core.errors import StartupError
from ekiden.core.images import Detail
from ekiden.core.picture_header import PictureHeader
from ekiden.core.video_header import VideoHeader
from ekiden.kernels.vision.attention import kernel_is_sound
from ekiden.kernels.vision.packed import new_rows
from ekiden.models.vision.layers import Block, Gemm, Merger
from ekiden.models.vision.patches import Fit, PatchBatch, Patches, PatchShape, Resizer, VideoResizer
from ekiden.models.weights import Weights

_MIN_BUDGET = 64


@dataclass(frozen=True)
class Tower:
    weights: Weights
    resizer: Resizer
    shape: PatchShape
    stem: Gemm  # Takes a patch by channel, then frame, then pixel. A picture is its every frame.
    blocks: Sequence[Block]
    mergers: Sequence[tuple[int, Merger]]  # One for each level of the embedding, with the block that it follows.
    positions: torch.Tensor | None = None
    rope_theta: float | None = None
    whole_budget: bool = False  # Whether most pictures come out at the largest size, which a CUDA graph must then hold.
    signed_pixels: bool = False  # Whether the model itself turns the processor's x into 2x - 1.
    video_resizer: VideoResizer | None = None

    def __post_init__(self) -> None:
        heads = self.blocks[0].heads
        if self.hidden_size % (8 * heads) or self.hidden_size < 16 * heads or self.level_size % 8:
            raise StartupError(
                f"a vision tower of width {self.hidden_size} with {heads} heads is not supported: a head's width and "
                "the model's must be multiples of 8, from 16 up"
            )
        if not all(0 <= index < len(self.blocks) for index, _ in self.mergers):
            raise StartupError("deepstack_visual_indexes in config.json names a block that the vision tower lacks")

    @property
    def hidden_size(self) -> int:
        return len(self.stem.weight)

    @property
    def frames(self) -> int:
        """The frames in a tile."""
        return self.stem.weight.shape[1] // (3 * self.shape.size**2)

    @property
    def level_size(self) -> int:
        return len(self.mergers[0][1].layers[-1].weight)

    @property
    def embedding_size(self) -> int:
        return len(self.mergers) * self.level_size

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.blocks[0].heads

    def budget_range(self, patches: int) -> tuple[int, int]:
        """Return the fewest and most tokens that are worth a CUDA graph, for batches of about this many patches."""
        greatest = max(patches // self.shape.per_token, self.whole_budget * self.resizer.max_tokens)
        return min(_MIN_BUDGET, greatest), greatest

    def check(self) -> list[str]:
        """On a GPU, check every kernel. Returns those that need a slower form to be batch-invariant."""
        weight, kinds = self.stem.weight, {(block.heads, block.windowed) for block in self.blocks}
        if not all(kernel_is_sound(heads, self.head_dim, weight.dtype, weight.device, own) for heads, own in kinds):
            raise StartupError("this Triton miscompiles the vision tower's attention for this GPU: install another")
        kernels = self.stem.check("replace" if self.positions is None else "add")
        kernels += [kernel for block in self.blocks for kernel in block.check()]
        kernels += [kernel for _, merger in self.mergers for layer in merger.layers for kernel in layer.check()]
        return list(dict.fromkeys(kernels))

    def fit(self, header: PictureHeader | VideoHeader, detail: Detail) -> Fit:
        if isinstance(header, PictureHeader):
            return self.resizer.fit(header.width, header.height, detail)
        assert self.video_resizer
        return self.video_resizer.fit(header, detail)

    def prepare_video(self, frames: Iterable[Image.Image], fit: Fit) -> list[Patches]:
        """Resize a video's frames as they come, and cut each tile into patches.

        No tile attends to another, so each is packed into batches as a picture is.
        """
        resized = (self.resizer.resize(frame, fit) for frame in frames)
        groups = zip(*[resized] * self.frames, strict=True)
        return [self.shape.cut_frames(group, index) for index, group in enumerate(groups)]

    def prepare(self, picture: Image.Image, fit: Fit) -> Patches:
        """Resize a picture and cut it into patches, on the host. Any thread may call this."""
        patches = self.shape.cut(self.resizer.resize(picture, fit))
        assert patches.grid == (fit.tiles, fit.rows, fit.columns)
        return patches

    def forward(self, batch: PatchBatch, out: torch.Tensor, before_block: Callable[[int], None]) -> None:
        """Fill `out`, [tokens, levels * the model's width], as far as the tokens are real."""
        x, cos_sin = self._embed(batch), None
        if self.rope_theta:
            cos_sin = self._rope_cache[batch.places].transpose(1, 2).flatten(1)
        levels = out.chunk(len(self.mergers), dim=1)
        for index, block in enumerate(self.blocks):
            before_block(index)
            block(x, batch, cos_sin)
            for (follows, merger), level in zip(self.mergers, levels, strict=True):
                if follows == index:
                    merger(x, batch.packed, level)

    def _embed(self, batch: PatchBatch) -> torch.Tensor:
        area, (scale, shift) = self.shape.size**2, self._normalization
        values = new_rows(self.stem.weight, len(batch.places), self.stem.weight.shape[1])
        for target, pixels in zip(values.unflatten(1, (3, -1, area)).unbind(2), batch.pixels, strict=True):
            target.copy_(pixels.view(-1, area, 3).transpose(1, 2) * scale + shift)
        if self.positions is None:
            return self.stem(values, batch.packed)
        learned = torch.nn.functional.embedding_bag(
            batch.taps, self.positions, mode="sum", per_sample_weights=batch.tap_weights
        )
        return self.stem(values, batch.packed, learned, "add")

    @cached_property
    def _normalization(self) -> torch.Tensor:
        processor = self.resizer.processor
        mean, deviation = torch.tensor(
            [processor.image_mean, processor.image_std] if processor.do_normalize else [[0.0] * 3, [1.0] * 3]
        )
        scale = (processor.rescale_factor if processor.do_rescale else 1) / deviation
        shift = -mean / deviation
        return (
            torch.stack([2 * scale, 2 * shift - 1] if self.signed_pixels else [scale, shift])
            .view(2, 3, 1)
            .to(self.stem.weight.device)
        )

    @cached_property
    def _rope_cache(self) -> torch.Tensor:
        """The 2D RoPE table, [row or column, cosines or sines, frequency].

        Half of a head rotates with the row, and half with the column.
        """
        pairs = self.head_dim // 4
        inv_freq = 1.0 / self.rope_theta ** (torch.arange(pairs, dtype=torch.float32) / pairs)  # type: ignore[operator]
        longest = max(self.resizer.max_tokens, _MIN_BUDGET)
        angles = torch.arange(longest * self.shape.merge, dtype=torch.float32)[:, None] * inv_freq
        return torch.stack([angles.cos(), angles.sin()], dim=1).to(self.stem.weight.device)
