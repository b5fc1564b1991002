"""Stand-ins for photographs, of mixed sizes."""

import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

LEAST_SIDE, GREATEST_SIDE = 224, 1344


def photo(width: int, height: int, seed: int = 0) -> bytes:
    """A JPEG of blobs of colour, about as large as a photograph's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 9, width // 9, 3), np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def mixed_photos(count: int, seed: int = 0) -> list[bytes]:
    """Widths and heights are drawn evenly, each on its own."""
    rng = random.Random(seed)
    widths, heights = ([rng.randint(LEAST_SIDE, GREATEST_SIDE) for _ in range(count)] for _ in range(2))
    with ThreadPoolExecutor() as threads:
        return list(threads.map(photo, widths, heights, rng.sample(range(2**32), count)))
