"""Foresees, from a picture's header, the memory that decoding and resizing it take."""

import re
import sys

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

_TAG = ExifTags.Base
_PIXEL_BYTES = 4  # Of Pillow's RGB, and of any mode at most.
_BLOCK_PIXELS = 128  # No codec pads a side to more.
_SCRATCH_BYTES = 2**24  # Strips, rows, filters and colour tables.
_FILE_COPIES = 2  # Beside the file itself, and likewise of its metadata.
_MOST_RESIZED_PIXELS = 2**24  # That any supported model's processor asks for.
_MAX_ASPECT = 200  # A thinner picture may be stretched to this.
_STREAMING_TIFF_CODECS = "raw", "packbits", "tiff_lzw", "tiff_adobe_deflate", "tiff_deflate", "group3", "group4"
_AV1_CONFIG = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_AV1_HIGH_DEPTH, _AV1_SUBSAMPLED = 0x40, 0x04


def decoding_bytes(picture: Image.Image, file: bytes) -> int:
    """Return an upper bound for an opened picture. It holds for a resized one of up to its own size."""
    metadata = sum(map(sys.getsizeof, picture.info.values()))
    steps = _loading_bytes(picture, file), _resizing_bytes(*sorted(picture.size))
    return max(steps) + _FILE_COPIES * (len(file) + metadata) + _SCRATCH_BYTES


def _loading_bytes(picture: Image.Image, file: bytes) -> int:
    """Return the peak until the picture is upright and in sRGB. That takes two copies and a mask, or more to decode."""
    pixels, usual = _padded(*picture.size), 2 * _PIXEL_BYTES + 1
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        # Pillow turns it while it still has libtiff's buffer.
        copies = 1 if Image.Image.getexif(picture).get(_TAG.Orientation, 1) == 1 else 2
        return max(usual * pixels, copies * _PIXEL_BYTES * pixels + _tiff_buffer_bytes(picture))
    if isinstance(picture, PngImagePlugin.PngImageFile) and picture.custom_mimetype == "image/apng":
        # Pillow keeps what a frame is disposed to. After a stand-in, it also keeps that, and blends the two.
        return pixels * (usual + _PIXEL_BYTES * (4 if picture.info.get("default_image") else 1))
    match picture.format:
        case "JPEG" | "MPO":  # A file of several scans keeps every coefficient, and need not say so in its header.
            return pixels * max(usual, _PIXEL_BYTES + 2 * len(picture.getbands()))
        case "WEBP":  # Two canvases, and the frame's bytes.
            return pixels * 3 * _PIXEL_BYTES
        case "AVIF":
            return pixels * max(usual, _avif_pixel_bytes(picture, file))
    return pixels * usual


def _tiff_buffer_bytes(tiff: TiffImagePlugin.TiffImageFile) -> int:
    """Return what libtiff holds of one strip or tile. A strip may be the whole picture, and a tile even more."""
    tags = tiff.tag_v2
    width, height = tags[_TAG.ImageWidth], tags[_TAG.ImageLength]
    rows = tags.get(_TAG.TileLength) or min(height, tags.get(_TAG.RowsPerStrip) or height)
    size = -(-max(tags.get(_TAG.BitsPerSample, (1,))) * tags.get(_TAG.SamplesPerPixel, 1) // 8)
    if tiff.info["compression"] not in _STREAMING_TIFF_CODECS:
        size *= 3  # The codec's window, or its coefficients.
    size += _PIXEL_BYTES * (tags.get(_TAG.PhotometricInterpretation) == 6)  # YCbCr comes by way of RGBA.
    return size * _padded(max(width, tags.get(_TAG.TileWidth, 0)), rows)


def _avif_pixel_bytes(picture: Image.Image, file: bytes) -> int:
    """Return the bytes of a pixel in the codec's planes, in a copy with film grain or of a grid, and twice in RGB."""
    has_alpha = picture.has_transparency_data
    plane_bytes = max(
        (
            ((1.5 if flags[0] & _AV1_SUBSAMPLED else 3) + has_alpha) * (2 if flags[0] & _AV1_HIGH_DEPTH else 1)
            for flags in {match[1] for match in _AV1_CONFIG.finditer(file)}
        ),
        default=8,
    )
    return round(2 * plane_bytes) + 2 * (3 + has_alpha)


def _resizing_bytes(short: int, long: int) -> int:
    """Return the picture, and beside it the result of each of two passes, or the last one and its bytes twice."""
    pixels = max(short, long // _MAX_ASPECT) * long
    resized = min(pixels, _MOST_RESIZED_PIXELS)
    return _PIXEL_BYTES * short * long + max(_PIXEL_BYTES * (pixels + resized), (_PIXEL_BYTES + 2 * 3) * resized)


def _padded(width: int, height: int) -> int:
    return (width + -width % _BLOCK_PIXELS) * (height + -height % _BLOCK_PIXELS)
