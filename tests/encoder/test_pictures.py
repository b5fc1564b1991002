"""A file gives what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from ekiden.core.picture_header import PictureError, open_picture, read_header
from ekiden.encoder_service.image_decoding import decode_picture
from tests.vision import file_of, picture, png_that_claims

COLOURS = picture(40, 24, seed=0)
GREYS = COLOURS.convert("L")


def shown(file):
    decoded = decode_picture(open_picture(file))
    assert (decoded.mode, decoded.size) == ("RGB", read_header(file)[:2])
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


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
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
    best = {"quality": 100, "subsampling": "4:4:4"} if format_ == "AVIF" else best
    assert_shows(file_of(COLOURS.transpose(Image.Transpose[stored]), format_, exif=exif, **best), COLOURS, 2)


def test_a_png_is_turned_by_exif_that_follows_its_pixels():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    file = file_of(COLOURS.transpose(Image.Transpose.ROTATE_90), exif=exif)
    start, end = file.index(b"eXIf") - 4, file.index(b"IDAT") - 4
    assert_shows(file[:start] + file[end:-12] + file[start:end] + file[-12:], COLOURS)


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


def png(samples, depth, colour_type, **chunks):
    """One row of samples. Pillow cannot write every depth."""
    bits = "".join(f"{sample:0{depth}b}" for sample in np.ravel(samples))
    row = int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))
    header = struct.pack(">IIBBBBB", len(samples), 1, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    bodies = [name.encode() + data for name, data in chunks.items()]
    framed = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("key", [0, 1])
def test_a_grey_colour_key_is_white_at_every_depth(depth, key):
    greys = range(min(2**depth, 300))
    wanted = [255 if grey == key else round(grey * 255 / (2**depth - 1)) for grey in greys]
    assert shown(png(greys, depth, 0, tRNS=struct.pack(">H", key)))[0, :, 0].tolist() == wanted


@pytest.mark.parametrize(
    ("depth", "key", "others"),
    [(8, (1, 2, 3), [(1, 2, 4)]), (16, (0x102, 0x304, 0x506), [(0x102, 0x304, 0x507), (0x202, 0x404, 0x606)])],
)
def test_a_colour_key_hides_only_that_very_colour(depth, key, others):
    file = png([key, *others], depth, 2, tRNS=struct.pack(">3H", *key))
    assert shown(file)[0].tolist() == [[255] * 3, *(np.array(others) >> (depth - 8)).tolist()]


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
@pytest.mark.parametrize(("alphas", "wanted"), [([0], [255, 0]), ([255, 51], [0, 204])])
def test_a_palettes_transparency_holds_at_every_depth(depth, alphas, wanted):
    assert shown(png([0, 1], depth, 3, PLTE=bytes(6), tRNS=bytes(alphas)))[0, :, 0].tolist() == wanted


@pytest.mark.parametrize(("colour_type", "pixel"), [(4, (0, 0x3333)), (6, (0, 0, 0, 0x3333))])
def test_deep_alpha_lies_over_white(colour_type, pixel):
    assert shown(png([pixel], 16, colour_type)).tolist() == [[[204] * 3]]


def tiff(*pictures):
    """Each comes with its NewSubfileType, which is 1 for a smaller copy and 2 for a page of several."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, kind in pictures:
            image.save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            writer.newFrame()
        return file.getvalue()


THUMBNAIL = GREYS.resize((10, 6)), 1


@pytest.mark.parametrize(
    "pictures",
    [[(COLOURS, 0), (GREYS, 0)], [(COLOURS, 2), THUMBNAIL, (GREYS, 2)], [(COLOURS, 0), *[THUMBNAIL] * 70, (GREYS, 0)]],
)
def test_a_tiff_of_several_pages_is_refused(pictures):
    with pytest.raises(PictureError, match="several pages"):
        open_picture(tiff(*pictures))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_tiff_whose_second_page_is_cut_off_is_refused():
    with pytest.raises(PictureError, match="not a whole file"):
        open_picture(tiff((COLOURS, 0), (GREYS, 0))[: len(tiff((COLOURS, 0)))])


@pytest.mark.parametrize("pictures", [[(COLOURS, 0), THUMBNAIL], [THUMBNAIL, (COLOURS, 0)], [(COLOURS, 1)]])
def test_a_tiffs_thumbnail_is_no_page(pictures):
    assert_shows(tiff(*pictures), COLOURS)


@pytest.mark.parametrize(
    ("format_", "options"),
    [
        ("PNG", {}),
        ("WEBP", {"lossless": True}),
        ("AVIF", {"quality": 100, "subsampling": "4:4:4"}),
        ("MPO", {"quality": 100, "subsampling": 0}),
    ],
)
def test_an_animation_or_a_phones_photo_with_a_depth_map_shows_its_first_frame(format_, options):
    assert_shows(file_of(COLOURS, format_, save_all=True, append_images=[GREYS.convert("RGB")], **options), COLOURS, 2)


def test_an_animated_pngs_stand_in_is_not_shown():
    frames = [COLOURS, picture(40, 24, seed=1)]
    assert_shows(file_of(GREYS.convert("RGB"), "PNG", save_all=True, default_image=True, append_images=frames), COLOURS)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (RAMP.astype("f4"), RAMP),
        ((RAMP // 2).astype("i4"), RAMP // 2),
        ((RAMP / 510).astype("f4"), RAMP / 2),
        ((RAMP * 257).astype("i4"), RAMP),
        ((RAMP * 16).astype("i4"), RAMP),
        ((RAMP * 8_000_000).astype("i4"), RAMP),
        ((RAMP * 8 - 1000).astype("i4"), RAMP),
        ((RAMP / 128 - 1).astype("f4"), RAMP),
        ((RAMP / 250).astype("f4"), RAMP),
        ((RAMP / 1e9).astype("f4"), RAMP),
        (np.array([[np.nan, -3.4e38, 280, 290, np.inf]], "f4"), [[0, 0, 0, 255, 255]]),
        (np.array([[np.nan, 0]], "f4"), [[0, 0]]),
    ],
)
def test_floats_and_wide_integers_show_their_picture_in_any_range(values, wanted, compression):
    assert np.abs(shown(file_of(Image.fromarray(values), "TIFF", compression=compression))[..., 0] - wanted).max() < 1


def grey_tiff(data, bits, sample_format=1, photometric=1, order="<", deflate=False):
    """One row of samples, of a kind that Pillow cannot write."""
    width, data = len(data) * 8 // bits, zlib.compress(data) if deflate else data
    tags = {256: width, 257: 1, 258: bits, 259: 8 if deflate else 1, 262: photometric, 273: 8, 279: len(data)}
    entries = [
        struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in (tags | {339: sample_format}).items()
    ]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("data", "bits", "options"),
    [
        (bytes.fromhex("000333ffffff"), 12, {}),
        (struct.pack("<4I", 0, 0x33333333, 2**32 - 1, 2**32 - 1), 32, {}),
        (struct.pack("<4b", -128, -77, 127, 127), 8, {"sample_format": 2}),
        (struct.pack("<4h", -500, -300, 500, 500), 16, {"sample_format": 2}),
        (struct.pack(">4h", -500, -300, 500, 500), 16, {"sample_format": 2, "order": ">"}),
        (struct.pack(">4i", -500, -300, 500, 500), 32, {"sample_format": 2, "order": ">"}),
        (struct.pack(">4f", 0, 51, 255, 255), 32, {"sample_format": 3, "order": ">"}),
        (struct.pack("<4H", 0xFFFF, 0xCCCC, 0, 0), 16, {"photometric": 0}),
        (struct.pack("<4f", 1, 0.8, 0, 0), 32, {"sample_format": 3, "photometric": 0}),
    ],
    ids=range(9),
)
def test_a_tiffs_depth_sign_byte_order_and_polarity_are_followed(data, bits, options, deflate):
    assert shown(grey_tiff(data, bits, deflate=deflate, **options))[0, :, 0].tolist() == [0, 51, 255, 255]
