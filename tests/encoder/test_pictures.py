"""A file gives what a viewer shows."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from ekiden.encoder_service.pictures import PictureError, decode_picture, open_picture
from tests.vision import file_of, picture, png_that_claims

COLOURS = picture(40, 24, seed=0)
GREYS = COLOURS.convert("L")


def shown(file):
    decoded = decode_picture(open_picture(file))
    assert decoded.mode == "RGB"
    return np.asarray(decoded).astype(int)


def assert_shows(file, expected, tolerance=0):
    assert np.abs(shown(file) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize(
    ("image", "format_", "options", "tolerance"),
    [
        (COLOURS, "PNG", {}, 0),
        (COLOURS, "BMP", {}, 0),
        (COLOURS, "TIFF", {}, 0),
        (COLOURS, "WEBP", {"lossless": True}, 0),
        (COLOURS, "AVIF", {"quality": 100, "subsampling": "4:4:4"}, 2),
        (COLOURS, "JPEG", {"quality": 100, "subsampling": 0, "progressive": True}, 2),
        (COLOURS, "PNG", {"icc_profile": b"damaged"}, 0),
        (COLOURS.convert("CMYK"), "JPEG", {"quality": 100}, 2),
        (COLOURS.quantize(), "PNG", {}, 0),
        (COLOURS.quantize(), "GIF", {"save_all": True, "append_images": [GREYS]}, 0),
        (GREYS, "PNG", {}, 0),
        (GREYS.convert("1"), "PNG", {}, 0),
    ],
)
def test_formats_and_modes(image, format_, options, tolerance):
    assert_shows(file_of(image, format_, **options), image, tolerance)


@pytest.mark.parametrize(
    ("format_", "dtype", "scale"), [("PNG", "<u2", 257), ("TIFF", ">u2", 257), ("TIFF", "f4", 1 / 255)]
)
def test_deep_greys_are_scaled_and_not_clipped(format_, dtype, scale):
    assert_shows(file_of(Image.fromarray((np.asarray(GREYS, float) * scale).astype(dtype)), format_), GREYS)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"],
            2,
        )
    ),
)
def test_a_photo_is_turned_upright(format_, orientation, stored):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    best = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format_, {})
    assert_shows(file_of(COLOURS.transpose(Image.Transpose[stored]), format_, exif=exif, **best), COLOURS, 2)


@pytest.mark.parametrize(
    ("mode", "colour", "format_", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, [255, 255, 255]),
        ("RGBA", (255, 0, 0, 51), "WEBP", {"lossless": True}, [255, 204, 204]),
        ("LA", (0, 51), "PNG", {}, [204, 204, 204]),
        ("P", 0, "GIF", {"transparency": 0}, [255, 255, 255]),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, [255, 255, 255]),
        ("I;16", 300, "PNG", {"transparency": 300}, [255, 255, 255]),
    ],
)
def test_what_is_transparent_lies_over_white(mode, colour, format_, options, expected):
    assert shown(file_of(Image.new(mode, (1, 1), colour), format_, **options)).tolist() == [[expected]]


@pytest.mark.parametrize("format_", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_cut_off_file_is_refused(format_, share):
    file = file_of(picture(200, 200, seed=0), format_)
    with pytest.raises(PictureError, match=r"cut off|not a whole file"):
        shown(file[: int(len(file) * share)])


@pytest.mark.parametrize(
    "file", [b"<svg/>", file_of(COLOURS, "EPS"), file_of(COLOURS, "PDF")], ids=["svg", "eps", "pdf"]
)
def test_another_format_is_refused_with_the_list(file):
    with pytest.raises(PictureError, match="PNG, JPEG"):
        open_picture(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    with pytest.raises(PictureError, match="at most 67108864 pixels"):
        open_picture(png_that_claims(side, side))


def test_untidy_or_large_metadata_harms_no_picture():
    # The orientation is 6, and the resolution is text.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert_shows(file_of(COLOURS.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif), COLOURS)
    assert_shows(file_of(COLOURS, "PNG", exif=b"Exif\0\0damaged"), COLOURS)
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    assert_shows(file_of(COLOURS, "PNG", pnginfo=text), COLOURS)
