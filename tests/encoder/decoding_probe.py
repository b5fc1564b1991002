"""Decodes and resizes a file, as an encoder's thread does. Prints the peak of its memory, and what it has kept."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from ekiden.core.picture_header import open_picture
from ekiden.encoder_service.image_decoding import decode_picture


def resident(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def prepare(file):
    with open_picture(file) as picture:
        colours = decode_picture(picture)
        sides = np.maximum(colours.size, max(colours.size) // 200)
        size = np.maximum(1, sides * min(0.99, 2**12 / np.sqrt(sides.prod()))).astype(int).tolist()
        np.asarray(colours.resize(size, Image.Resampling.BICUBIC))


if __name__ == "__main__":
    Image.init()
    file, thread = Path(sys.argv[1]).read_bytes(), ThreadPoolExecutor(1)
    before = resident("VmRSS")
    thread.submit(prepare, file).result()
    print(resident("VmHWM") - before, resident("VmRSS") - before)
