"""The encoder on a GPU: its graphs against its eager path, and its rate against the tower of transformers."""

import argparse
import asyncio
import io
import random
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import uvloop
from PIL import Image
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from ekiden.bench.photos import photo, photos
from ekiden.bench.workloads import WORKLOADS
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.images import MODELS_DETAIL
from ekiden.core.rpc import open_channel
from ekiden.core.settings import EngineSettings
from ekiden.encoder_service.graphs import EncoderGraphs
from ekiden.encoder_service.plan import plan_encoder
from ekiden.encoder_service.service import EncoderService
from ekiden.models.vision.patches import Patches
from ekiden.protos.internal_pb2 import SupplyMessage
from ekiden.protos.internal_pb2_grpc import EncoderStub
from ekiden.router.inputs.supply import ImageFile
from ekiden.worker.options import WorkerOptions
from ekiden.worker.process import serving

SIDES = WORKLOADS["photos"].image_sides

BATCH_SIZES = 1, 2, 4, 8, 16, 32, 64
CLIENTS = 64
# The service starts with an empty pipeline, which a longer run makes up for.
PASSES = 5


def seconds_of(run: Callable[[], object], repeats: int) -> float:
    """The median, after one run that warms up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def prepare(service: EncoderService, file: bytes) -> Patches:
    tower, picture = service.runner.tower, Image.open(io.BytesIO(file))
    return tower.prepare(picture, tower.resizer.fit(*picture.size, MODELS_DETAIL))


def by_size(service: EncoderService) -> Table:
    runner = service.runner
    eager = EncoderGraphs(runner.tower, runner.plan.graph_budgets, 1, eager=True)
    table = Table("one image", "tokens", "graph, ms", "eager, ms", "ratio")
    for side in range(SIDES[0], SIDES[1] + 1, 32):
        image = prepare(service, photo(side, side))
        replayed, launched = (seconds_of(partial(one.encode, [image]), 5) * 1e3 for one in (runner.graphs, eager))
        table.add_row(str(side), str(image.tokens), f"{replayed:.2f}", f"{launched:.2f}", f"{replayed / launched:.2f}")
    return table


async def through_the_service(service: EncoderService, options: WorkerOptions, files: list[bytes]) -> float:
    """Seconds from JPEG files over gRPC to embeddings in the pool, after one run that warms up."""
    async with serving(service, options), open_channel(options.socket_address) as channel:

        async def client(left: Iterator[bytes]) -> None:
            for file in left:  # A new key each time, so that nothing comes from the cache.
                call, image = EncoderStub(channel).Supply(), ImageFile.of("", file, MODELS_DETAIL, secrets.token_hex())
                await call.write(SupplyMessage(images=[image.to_proto()]))
                await call.write(SupplyMessage(want=True))
                while not (event := await call.read()).ready:
                    if event.send:
                        await call.write(SupplyMessage(file=file))
                call.cancel()

        for left in iter(files), iter(files * PASSES):
            start = time.perf_counter()
            await asyncio.gather(*(client(left) for _ in range(CLIENTS)))
        return (time.perf_counter() - start) / PASSES


def by_transformers(model: str, files: list[bytes]) -> dict[int, float]:
    """Seconds for each batch size. Its pixels are already resized, normalised and on the GPU."""
    tower = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).model.visual.cuda()
    processor = Qwen2VLImageProcessorPil.from_pretrained(model)
    inputs = [processor(Image.open(io.BytesIO(file)), return_tensors="pt") for file in files]
    pixels = [one["pixel_values"].to("cuda", torch.bfloat16) for one in inputs]
    grids = [one["image_grid_thw"].cuda() for one in inputs]

    def run(batches: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for batch in batches:
            tower(*batch)

    seconds = {}
    with torch.inference_mode():
        for size in BATCH_SIZES:
            parts = [slice(start, start + size) for start in range(0, len(files), size)]
            seconds[size] = seconds_of(partial(run, [(torch.cat(pixels[at]), torch.cat(grids[at])) for at in parts]), 1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one of the Qwen families")
    parser.add_argument("--images", type=int, default=256)
    arguments = parser.parse_args()
    checkpoint, files = Checkpoint(arguments.model), photos(arguments.images, SIDES, random.Random(0))
    plan = plan_encoder(checkpoint, EngineSettings("cuda", memory=0.4))
    options = WorkerOptions(checkpoint, plan, {}, socket_address=f"unix-abstract:ekiden-{secrets.token_hex(8)}")
    service, console = EncoderService.load(options), Console(width=120)

    served = uvloop.run(through_the_service(service, options, files))
    console.print(f"{service.runner.graphs.statistics.hit_rate:.1%} of the mixed images hit a graph")
    console.print(by_size(service))
    alone = seconds_of(partial(service.runner.graphs.encode, [prepare(service, file) for file in files]), 1)
    peer = by_transformers(arguments.model, files)
    rows = {f"transformers' tower, batches of {size}": seconds for size, seconds in peer.items()}
    rows |= {"Ekiden's tower, from resized pixels on the host": alone, "Ekiden's service, from JPEG over gRPC": served}
    table = Table("mixed sizes", "images/s", "ratio to the best of transformers")
    for name, seconds in rows.items():
        table.add_row(name, f"{len(files) / seconds:.1f}", f"{min(peer.values()) / seconds:.2f}")
    console.print(table)


if __name__ == "__main__":
    main()
