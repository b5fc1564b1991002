"""Generates JPEGs that stand in for photographs."""

import io
import random
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

_BLOB_PIXELS = 9


def photo(width: int, height: int, seed: int = 0) -> bytes:
    """Return a JPEG of blobs of colour, whose file is about as large as a photograph's."""
    columns, rows = max(1, width // _BLOB_PIXELS), max(1, height // _BLOB_PIXELS)
    blobs = Image.frombytes("RGB", (columns, rows), random.Random(seed).randbytes(columns * rows * 3))
    blobs.resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def photos(count: int, sides: tuple[int, int], rng: random.Random) -> list[bytes]:
    """Return JPEGs whose width and height each lie within `sides`.

    Every run has the same sizes, so that runs compare. `rng` draws the content, so that no cache has seen it.
    """
    size_rng = random.Random(0)
    widths, heights = ([size_rng.randint(*sides) for _ in range(count)] for _ in range(2))
    with ThreadPoolExecutor() as threads:
        return list(threads.map(photo, widths, heights, rng.sample(range(2**32), count)))
