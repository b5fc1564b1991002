"""Encodes images between the engine's steps, a step's worth at a time, as a server's encoder does beside them."""

from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import PromptImage, expand_images
from ekiden.core.picture_header import PictureError
from ekiden.core.tokenizer import Tokenizer
from ekiden.encoder_service.plan import EncoderPlan
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.engine.engine import Engine
from ekiden.models.vision.patches import Fit, Patches
from ekiden.router.inputs.supply import ImageFile
from ekiden.scheduler.sequence import Sequence

Files = dict[bytes, tuple[ImageFile, Fit]]  # By digest.


class LocalEncoder:
    """The vision tower, which is loaded for the first image."""

    def __init__(self, checkpoint: Checkpoint, plan: EncoderPlan, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._plan, self._tokenizer = checkpoint, plan, tokenizer

    @cached_property
    def runner(self) -> EncoderRunner:
        return EncoderRunner(self._checkpoint, self._plan)

    def place(self, ids: list[int], files: list[ImageFile], known: Files) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Return the prompt with its images' tokens, and those images, whose files are added to `known`."""
        files = self._in_order(ids, files)
        fits = [self.runner.tower.fit(file.header, file.detail) for file in files]
        expanded, images = expand_images(array("I", ids), (fit.layout for fit in fits), self._tokenizer)
        if images[-1].end == len(expanded):
            raise InvalidRequestError("prompt", "must not end with an image")
        digests = [fit.digest(file.key) for file, fit in zip(files, fits, strict=True)]
        known.update(zip(digests, zip(files, fits, strict=True), strict=True))
        placed = (image._replace(digest=digest) for image, digest in zip(images, digests, strict=True))
        return expanded.tolist(), tuple(placed)

    def _in_order(self, ids: list[int], files: list[ImageFile]) -> list[ImageFile]:
        """Give each of the prompt's placeholders the next file of its kind."""
        left = {}
        for kind, marker in self._tokenizer.placeholders.items():
            of_kind = [file for file in files if file.kind == kind]
            if (marks := ids.count(marker)) != len(of_kind):
                problem = f"has {self._tokenizer.spell(marker)} {marks} times, and {len(of_kind)} {kind}s"
                raise InvalidRequestError("prompt", problem)
            left[marker] = iter(of_kind)
        return [next(left[token]) for token in ids if token in left]


class ImageFeed:
    """Keeps the engine's embedding pool filled during one call."""

    def __init__(self, engine: Engine, runner: EncoderRunner, files: Files) -> None:
        assert engine.runner.embeddings
        self._engine, self._runner, self._files = engine, runner, files
        self._pool_rows = len(engine.runner.embeddings.rows)
        self._decoders = ThreadPoolExecutor(runner.plan.decoding_threads, "ekiden-decode")
        self._decoding: dict[bytes, Future[list[Patches]]] = {}
        self._encoded: dict[bytes, torch.Tensor] = {}  # Those of the last chunk, whose last may go on in the next.
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        self._decoders.shutdown(cancel_futures=True)

    def refill(self) -> None:
        """Write the next chunk, once all of the last is scheduled."""
        scheduler = self._engine.scheduler
        if any(sequence.scheduled < sequence.embedded for sequence in scheduler.running):
            return
        needed = [(one, image) for one in scheduler.running for image in one.images if image.end > one.scheduled]
        chunk: list[tuple[bytes, slice]] = []
        rows: dict[Sequence, dict[int, int]] = {}
        ends: dict[Sequence, int] = {}
        used = 0
        for sequence, image in needed:
            positions = image.positions()
            first = sum(position < sequence.scheduled for position in positions)
            taken = positions[first : first + self._pool_rows - used]
            if sequence.whole_images and first + len(taken) < len(positions):
                taken = []
            ends[sequence] = (
                positions[first + len(taken)] if first + len(taken) < len(positions) else sequence.images_end
            )
            if not taken:
                break
            rows.setdefault(sequence, {}).update(zip(taken, range(used, used + len(taken)), strict=True))
            chunk.append((image.digest, slice(first, first + len(taken))))
            if (used := used + len(taken)) == self._pool_rows and ends[sequence] < sequence.images_end:
                break
        if chunk:
            self._encode([digest for digest, _ in chunk], [image.digest for _, image in needed])
            self._engine.write_embeddings([self._encoded[digest][part] for digest, part in chunk])
        for sequence, own in rows.items():
            scheduler.set_embeddings(sequence, own, ends[sequence])

    def _encode(self, digests: list[bytes], upcoming: list[bytes]) -> None:
        """Encode these images, and have the upcoming ones decoded meanwhile."""
        new = [digest for digest in dict.fromkeys(digests) if digest not in self._encoded]
        later = (digest for digest in upcoming if digest not in self._encoded)
        for digest in islice(dict.fromkeys(later), len(new) + self._runner.plan.decoding_threads):
            if digest not in self._decoding:
                self._decoding[digest] = self._decoders.submit(self._decode, *self._files[digest])
        embeddings = self._runner.encode([self._decoding.pop(digest).result() for digest in new])
        known = self._encoded | dict(zip(new, embeddings, strict=True))
        self._encoded = {digest: known[digest] for digest in digests}

    def _decode(self, file: ImageFile, fit: Fit) -> list[Patches]:
        try:
            return self._runner.prepare(file.content, fit, lambda: self._is_open)
        except PictureError as error:
            raise InvalidRequestError(file.field, str(error)) from None
