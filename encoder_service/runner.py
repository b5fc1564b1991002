"""Encodes batches of images into the pool. On a GPU, the next batch is prepared while the last one runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.storage import EmbeddingStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.picture_header import open_picture
from ekiden.encoder_service.graphs import EncoderGraphs
from ekiden.encoder_service.image_decoding import decode_picture
from ekiden.encoder_service.plan import EncoderPlan
from ekiden.encoder_service.video_decoding import decode_frames
from ekiden.engine.devices import use_device, watch_peak
from ekiden.engine.kernel_checks import log_fallbacks
from ekiden.engine.memory import check_free, check_reserve, explain_out_of_memory
from ekiden.engine.numerics import identify_numerics
from ekiden.engine.runner import Launched
from ekiden.engine.time_slicer import SlicerRow, TimeSlicer
from ekiden.kernels.launch import stage
from ekiden.models.registry import build_tower
from ekiden.models.vision.patches import Fit, Patches
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights, open_weights

_PROBE_SIDE_TOKENS = 5  # So that attention has more than one tile of keys.


class EncoderRunner:
    tower: Tower
    graphs: EncoderGraphs
    storage: EmbeddingStorage
    numerics: str
    fallbacks: list[str]  # The kernels that use a slower fallback to be batch-invariant.

    def __init__(self, checkpoint: Checkpoint, plan: EncoderPlan, slicer_row: SlicerRow | None = None) -> None:
        self.plan = plan
        self._time_slicer: TimeSlicer | None = None
        self._launcher = ThreadPoolExecutor(1, "ekiden-launch")
        self._waiter = ThreadPoolExecutor(1, "ekiden-wait")
        check_free([plan], runtime_held=True)
        with explain_out_of_memory(plan):
            self._launcher.submit(self._start, checkpoint).result()
        self._time_slicer = TimeSlicer(slicer_row, plan.device) if slicer_row else None

    def prepare(self, file: bytes, fit: Fit, is_wanted: Callable[[], bool]) -> list[Patches]:
        """Decode a file, resize it and cut it into patches, or raise a PictureError. Any thread may call this.

        A picture is one part, and a video has one for each tile. A video stops once it is no longer wanted.
        """
        if fit.frames:
            return self.tower.prepare_video(decode_frames(file, fit.frames, is_wanted), fit)
        with open_picture(file) as picture:
            return [self.tower.prepare(decode_picture(picture), fit)]

    def encode(self, images: Sequence[Sequence[Patches]]) -> list[torch.Tensor]:
        """Return the embedding of each image's parts, outside the pool, once any stream may read it."""

        def run() -> list[torch.Tensor]:
            encoded = iter(self.graphs.encode([patches for parts in images for patches in parts]))
            embeddings = [torch.cat([next(encoded) for _ in parts]) for parts in images]
            if self.plan.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            return embeddings

        return self._launcher.submit(run).result()

    def submit(self, images: Sequence[Patches], blocks: Sequence[list[int]]) -> Future[object]:
        """Encode one of `graphs.pack`'s batches into each image's blocks. They are final once the future is done."""
        launched = self._launcher.submit(self._launch, images, blocks)
        return self._waiter.submit(lambda: launched.result().wait())

    def _launch(self, images: Sequence[Patches], blocks: Sequence[list[int]]) -> Launched:
        loaded, page_tokens = self.graphs.load(images), self.storage.layout.page_tokens
        time_slice = self._time_slicer.take() if self._time_slicer else None

        def let_others_run() -> None:
            nonlocal time_slice
            if time_slice:
                time_slice.mark_near_end()
                time_slice.end()
                time_slice = time_slice.time_slicer.take()

        embeddings = self.graphs.run(loaded, let_others_run)
        if time_slice:
            time_slice.mark_near_end()
        pairs = list(zip(images, blocks, strict=True))
        # A video's first tile runs first, and zeroes the blocks for all.
        if fresh := [block for image, image_blocks in pairs if not image.first_token for block in image_blocks]:
            self.storage.zero(fresh)
        rows = []
        for image, image_blocks in pairs:
            pages, offsets = np.divmod(image.first_token + np.arange(image.tokens), page_tokens)
            rows.append(np.array(image_blocks)[pages] * page_tokens + offsets)
        # As wide words, since PyTorch copies a value at a time.
        pool, values = self.storage.rows.view(torch.int64), torch.cat(list(embeddings)).view(torch.int64)
        pool.index_copy_(0, stage(np.concatenate(rows), self.plan.device), values)
        finished = torch.cuda.current_stream().record_event() if self.plan.device.type == "cuda" else None
        return Launched(finished, time_slice=time_slice)

    def _start(self, checkpoint: Checkpoint) -> None:
        plan = self.plan
        use_device(plan.device)
        declared = build_tower(checkpoint, Weights(plan.dtype), plan.max_image_tokens).weights
        weights = open_weights(declared, checkpoint, plan.device)
        self.tower = build_tower(checkpoint, weights, plan.max_image_tokens, plan.max_video_tokens)
        with watch_peak(plan.device) as peak:
            self.fallbacks = self.tower.check() if plan.device.type == "cuda" else []
            self.storage = EmbeddingStorage(plan.budget.layout, plan.budget.blocks + 1, plan.dtype, plan.device)
            self.graphs = EncoderGraphs(
                self.tower, plan.graph_budgets, plan.max_batch_images, plan.eager, plan.batch_tokens
            )
            # These compile every kernel. On a CPU there is none, and the largest image would take minutes.
            for tokens in (plan.max_image_tokens, *plan.graph_budgets, 1) if plan.device.type == "cuda" else (1,):
                self._warm_up(tokens)
            self.numerics = self._probe_numerics()
        log_fallbacks(self.fallbacks)
        self.graphs.reset_statistics()
        check_reserve(plan, peak.growth - plan.budget.pool_bytes, "--max-image-tokens or --image-budgets")

    def _probe_numerics(self) -> str:
        """Encode a fixed picture of a few tokens, whatever the limits on real ones."""
        side = _PROBE_SIDE_TOKENS * self.tower.shape.size * self.tower.shape.merge
        pixels = (np.arange(side * side * 3) * 7919 % 251).astype(np.uint8).reshape(1, side, side, 3)
        (embedding,) = self.graphs.encode([self.tower.shape.cut(pixels)])
        return identify_numerics(embedding.view(torch.uint8).cpu().numpy().tobytes())

    def _warm_up(self, tokens: int) -> None:
        side = self.tower.shape.size * self.tower.shape.merge
        blank = self.tower.shape.cut(np.zeros((tokens, side, side, 3), np.uint8))
        self._launch([blank], [[SPARE_BLOCK] * self.storage.layout.blocks_for(tokens)]).wait()
