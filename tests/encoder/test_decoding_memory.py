"""Decoding takes no more memory than a picture's header foretells, and gives it back."""

import struct
import subprocess
import sys
import tracemalloc
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from ekiden.core.images import MODELS_DETAIL
from ekiden.core.picture_header import DECODING_BYTES, PictureError, open_picture, read_header
from ekiden.encoder_service import image_decoding
from ekiden.models.vision.idefics3 import TileResizer
from tests.vision import file_of, picture, png_that_claims

(SIDEWAYS := Image.Exif())[ExifTags.Base.Orientation] = 6
TURNED = {"exif": SIDEWAYS, "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
ONE_STRIP = {"compression": "tiff_adobe_deflate", "strip_size": 2**31 - 1}


@contextmanager
def traced():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def flat(mode, format_, **options):
    colour = (90,) * Image.getmodebands(mode)
    return lambda *size: file_of(Image.new(mode, size, colour if colour[1:] else 90), format_, **options)


def deep_png_with_a_key(width, height):
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"tRNS" + struct.pack(">3H", 1, 2, 3),
        b"IDAT" + zlib.compress(bytes((1 + 6 * width) * height), 1),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(tags, data):
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items())]
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)
    )


def deep_tiff(width, height):
    """Four samples of 16 bits, in one tile."""
    data = zlib.compress(bytes(8 * width * height), 1)
    tags = {256: width, 257: height, 258: 16, 259: 8, 262: 2, 277: 4, 322: width, 323: height, 324: 8, 325: len(data)}
    return tiff(tags | {274: 6, 338: 2}, data)


def animated_png(**options):
    def make(*size):
        first, *rest = (Image.new("RGBA", size, (value,) * 4) for value in (10, 90, 200))
        return file_of(first, save_all=True, append_images=rest, blend=1, compress_level=1, **options)

    return make


QUICK = {
    "png with alpha": flat("RGBA", "PNG", compress_level=1, **TURNED),
    "webp with alpha": flat("RGBA", "WEBP", lossless=True, method=0, quality=0, **TURNED),
    "progressive cmyk": flat("CMYK", "JPEG", progressive=True, **TURNED),
    "deep tiff": deep_tiff,
}
KINDS = QUICK | {
    "grey png": flat("L", "PNG", transparency=90, **TURNED),
    "deep grey png": flat("I;16", "PNG", transparency=90, **TURNED),
    "deep png with a key": deep_png_with_a_key,
    "animated png": animated_png(disposal=1),
    "animated png with a stand-in": animated_png(disposal=2, default_image=True),
    "gif": flat("P", "GIF", transparency=0, disposal=2),
    "bmp": flat("1", "BMP"),
    "jpeg": flat("RGB", "JPEG", **TURNED),
    "progressive jpeg": flat("RGB", "JPEG", progressive=True, subsampling=0, **TURNED),
    "lossy webp": flat("RGBA", "WEBP", method=0, **TURNED),
    "avif": flat("RGB", "AVIF", speed=10, **TURNED),
    "avif with alpha": flat("RGBA", "AVIF", speed=10, subsampling="4:4:4", **TURNED),
    "float tiff": flat("F", "TIFF", exif=SIDEWAYS, **ONE_STRIP),
    "cmyk tiff": flat("CMYK", "TIFF", compression="tiff_lzw", **TURNED),
    "lab tiff": flat("LAB", "TIFF", **ONE_STRIP),
    "ycbcr tiff": flat("YCbCr", "TIFF", **ONE_STRIP),
    "jpeg in a tiff": flat("RGB", "TIFF", **ONE_STRIP | {"compression": "jpeg"}),
    "lzma tiff": flat("RGBA", "TIFF", **ONE_STRIP | {"compression": "lzma"}),
}
# At 8192² these are refused.
SMALLER = "deep tiff", "animated png", "animated png with a stand-in", "avif with alpha", "jpeg in a tiff", "lzma tiff"
CASES = [
    *((kind, 3072, 3072) for kind in QUICK),
    *(("png with alpha", *size) for size in [(65535, 1), (1, 65535)]),
    *(pytest.param(kind, *[5120 if kind in SMALLER else 8192] * 2, marks=pytest.mark.large) for kind in KINDS),
    *(pytest.param("png with alpha", *size, marks=pytest.mark.large) for size in [(65535, 1024), (1024, 65535)]),
]


@pytest.mark.parametrize(("kind", "width", "height"), CASES)
def test_decoding_stays_within_its_estimate_and_gives_the_memory_back(kind, width, height, tmp_path):
    (path := tmp_path / "picture").write_bytes(file := KINDS[kind](width, height))
    estimate = read_header(file).decoding_bytes
    probe = [sys.executable, Path(__file__).with_name("decoding_probe.py"), path]
    peak, kept = map(int, subprocess.check_output(probe).split())
    print(f"{kind} {width}x{height}: peak {peak >> 20} of {estimate >> 20} MiB, kept {kept >> 20}")
    assert peak <= estimate <= DECODING_BYTES
    assert kept <= 2**26  # A thread's heap.


@pytest.mark.parametrize("size", [(60_000_000, 1), (2**26, 1), (1, 2**26), (65536, 1)])
def test_too_long_a_side_is_refused_by_the_header(size):
    with pytest.raises(PictureError, match="65535 on a side"):
        read_header(png_that_claims(*size))


def test_a_tiff_of_too_many_rows_is_refused_before_its_strips_are_listed():
    file = file_of(Image.new("L", (1, 70_000)), "TIFF", tiffinfo={ExifTags.Base.RowsPerStrip: 1})
    with traced() as peak:
        with pytest.raises(PictureError, match="65535 on a side"):
            read_header(file)
        assert peak() < 3 * len(file)


def test_a_file_that_would_take_too_much_is_refused_with_its_need():
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 2**15, 323: 2**15, 324: 8, 325: 2}
    with pytest.raises(PictureError, match=r"would take 10\d\d MiB to decode, and the limit is 832"):
        read_header(tiff(tags, b"ab"))


@pytest.mark.parametrize(
    ("mode", "format_", "options"),
    [
        ("RGBA", "PNG", TURNED),
        ("P", "GIF", {"transparency": 3}),
        ("L", "PNG", {"transparency": 128}),
        ("CMYK", "JPEG", TURNED),
        ("F", "TIFF", {}),
    ],
)
def test_the_size_of_a_strip_changes_no_pixel(mode, format_, options, monkeypatch):
    source = picture(40, 24, seed=0).convert(mode)
    if mode == "RGBA":
        source.putalpha(picture(40, 24, seed=1).convert("L"))
    file = file_of(source.point(lambda value: value * 9 - 500) if mode == "F" else source, format_, **options)
    whole = image_decoding.decode_picture(open_picture(file))
    monkeypatch.setattr(image_decoding, "_STRIP_PIXELS", 200)
    assert np.array_equal(image_decoding.decode_picture(open_picture(file)), whole)


def test_tiles_are_the_processors_own_without_a_copy_of_the_whole_picture():
    resizer = TileResizer({"size": {"longest_edge": 256}}, 64, 4, None)
    for size in (1, 1), (700, 3), (3, 700), (333, 517), (517, 333), (256, 256):
        image, steps = picture(*size, seed=0), {"do_rescale": False, "do_normalize": False, "do_pad": False}
        wanted = resizer.processor([[image]], max_image_size={"longest_edge": 64}, **steps)["pixel_values"][0]
        tiles = resizer.resize(image, resizer.fit(*size, MODELS_DETAIL))
        assert np.array_equal(tiles.transpose(0, 3, 1, 2), wanted)
    with traced() as peak:
        resizer.resize(Image.new("RGB", (2000, 2000)), resizer.fit(2000, 2000, MODELS_DETAIL))
        assert peak() < 2000**2
