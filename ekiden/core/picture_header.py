"""Reads what an image file says of itself, without decoding it. That is enough to count its tokens."""

import io
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from ekiden.core.images import MAX_IMAGE_PIXELS
from ekiden.core.picture_memory import decoding_bytes

DECODING_BYTES = 832 * 2**20  # The most that decoding and resizing one picture may take.
MAX_SIDE_PIXELS = 2**16 - 1  # As in JPEG and GIF. Decoders and filters keep much for each row and column.
# Pillow knows many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Editors write metadata far beyond Pillow's default. Its limit on all of a file's text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_EXIF_TRANSPOSES = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_SIDEWAYS = [Image.Transpose[_EXIF_TRANSPOSES[orientation]] for orientation in range(5, 9)]
_TAG = ExifTags.Base
# A TIFF's pages, thumbnails and masks. One with more is refused without reading on.
_MAX_TIFF_DIRECTORIES = 64
_TOO_LARGE = f"must have at most {MAX_IMAGE_PIXELS} pixels, and {MAX_SIDE_PIXELS} on a side"
_PNG_HEADER_BYTES, _PNG_CHUNK_FRAME = 33, 12


class PictureError(Exception):
    """The image file is invalid, or over a limit."""


class PictureHeader(NamedTuple):
    width: int  # Upright.
    height: int
    decoding_bytes: int


def read_header(file: bytes) -> PictureHeader:
    with open_picture(file) as picture:
        width, height = picture.size
        if isinstance(picture, TiffImagePlugin.TiffImageFile):  # Pillow may have turned its size already.
            width, height = picture.tag_v2[_TAG.ImageWidth], picture.tag_v2[_TAG.ImageLength]
        sides = (height, width) if exif_transpose(picture) in _SIDEWAYS else (width, height)
        return PictureHeader(*sides, decoding_bytes(picture, file))


def open_picture(file: bytes) -> Image.Image:
    """Open an image. It reads only the header, and goes by that and not by any MIME type."""
    try:
        if file.startswith(tuple(TiffImagePlugin.PREFIXES)):  # To open one takes memory for each of its rows.
            (tags := Image.Exif()).load_from_fp(io.BytesIO(file))
            _check_size(tags[_TAG.ImageWidth], tags[_TAG.ImageLength])
        picture = Image.open(io.BytesIO(file), formats=_FORMATS)
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            picture.seek(_only_page(picture))
        elif isinstance(picture, PngImagePlugin.PngImageFile):
            picture.info |= _trailing_metadata(file)
        _check_size(*picture.size)
        needed = decoding_bytes(picture, file)
    except PictureError:
        raise
    except Image.DecompressionBombError:
        raise PictureError(_TOO_LARGE) from None
    except Exception:  # Pillow's readers raise errors of many kinds.
        raise PictureError(f"is not a whole file in one of the formats {', '.join(_FORMATS)}") from None
    if needed > DECODING_BYTES:
        problem = f"would take {needed >> 20} MiB to decode, and the limit is {DECODING_BYTES >> 20}"
        raise PictureError(f"{problem}: scale it down, or send it as a JPEG or a still PNG")
    return picture


def exif_transpose(picture: Image.Image) -> Image.Transpose | None:
    """Return the transposition that sets an opened image upright.

    Pillow's `exif_transpose` writes the EXIF back, which fails on cameras' untidy tags. A PNG's `getexif` decodes it.
    """
    with suppress(Exception):  # Viewers too show a picture whose EXIF is damaged.
        return Image.Transpose[_EXIF_TRANSPOSES[Image.Image.getexif(picture)[_TAG.Orientation]]]
    return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
        raise PictureError(_TOO_LARGE)


def _only_page(tiff: TiffImagePlugin.TiffImageFile) -> int:
    """Return the index of the one page that is no thumbnail, smaller copy or mask."""
    pages: list[int] = []
    for index in range(_MAX_TIFF_DIRECTORIES):
        try:
            tiff.seek(index)
        except EOFError:
            return pages[0] if pages else 0
        if not tiff.tag_v2.get(_TAG.NewSubfileType, 0) & 0b101 and tiff.tag_v2.get(_TAG.SubfileType) != 2:
            pages.append(index)
        if len(pages) > 1:
            break
    raise PictureError("is a TIFF of several pages: send each page as an image of its own")


def _trailing_metadata(png: bytes) -> dict[Any, Any]:
    """Read the EXIF and texts that follow a PNG's pixels, by moving them in front of none."""
    chunks, at, has_pixels = [], _PNG_HEADER_BYTES, False
    while (kind := png[at + 4 : at + 8]) not in (b"", b"IEND"):
        end = at + _PNG_CHUNK_FRAME + int.from_bytes(png[at : at + 4])
        if has_pixels and kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            chunks.append(png[at:end])
        at, has_pixels = end, has_pixels or kind == b"IDAT"
    with suppress(Exception):  # Damaged metadata is no reason to refuse the pixels.
        return Image.open(
            io.BytesIO(b"".join([png[:_PNG_HEADER_BYTES], *chunks, bytes(4), b"IDAT"])), formats=["PNG"]
        ).info
    return {}
