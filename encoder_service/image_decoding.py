"""Decodes an image file into what a viewer would show."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin

from ekiden.core.picture_header import PictureError, exif_transpose

_TAG = ExifTags.Base
# What stands for white in files that do not say. One is taken if the brightest value is over a sixteenth of it.
_USUAL_WHITES = 1, 255, 65535
_NO_DATA = 1e38  # Maps mark missing data with the greatest floats.


def decode_picture(picture: Image.Image) -> Image.Image:
    """Decode the image, or an animation's first frame, upright and over white, in 8-bit sRGB."""
    try:
        if picture.info.get("default_image"):  # It stands in for an animated PNG in programs that cannot play one.
            picture.seek(1)
        opaque = _colour_key_mask(picture)
        _fix_byte_order(picture)
        picture.load()
        transposition, profile = exif_transpose(picture), picture.info.get("icc_profile")
        picture = _to_8_bits(picture)
        if opaque:
            picture.putalpha(opaque)
        picture = picture if transposition is None else picture.transpose(transposition)
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture.info.pop("transparency", None)  # Or Pillow warns that the colours go without it.
        colours = _to_srgb(picture, profile)
    except Exception as error:
        raise PictureError(f"is damaged or cut off: {error}") from None
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha) if alpha else colours


def _fix_byte_order(picture: Image.Image) -> None:
    """Keep Pillow from swapping a TIFF's bytes twice.

    libtiff unpacks a compressed file in the machine's byte order, and Pillow would swap some kinds again.
    """
    if isinstance(picture, TiffImagePlugin.TiffImageFile) and picture.use_load_libtiff:
        (tile,) = picture.tile
        assert isinstance(tile.args, tuple)
        if tile.args[0] in ("I;16BS", "I;32BS", "F;32BF"):
            picture.tile = [tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))]


def _colour_key_mask(picture: Image.Image) -> Image.Image | None:
    """Return where a PNG differs from its transparent colour.

    Pillow would compare that with samples of another depth.
    """
    if not isinstance(picture, PngImagePlugin.PngImageFile) or picture.mode not in ("L", "I;16", "RGB"):
        return None
    if (key := picture.info.pop("transparency", None)) is None:
        return None
    depth = {"L;2": 2, "L;4": 4, "I;16B": 16, "RGB;16B": 16}.get(str(picture.tile[0].args), 8)
    key = np.atleast_1d(key) & (2**depth - 1)
    if depth == 16 and picture.mode == "RGB":
        differs = _differs(_low_bytes(picture), key & 255) | _differs(picture, key >> 8)
    else:
        differs = _differs(picture, key if depth == 16 else key * (255 // (2**depth - 1)))
    return Image.fromarray(differs).convert("L")


def _low_bytes(png: PngImagePlugin.PngImageFile) -> Image.Image:
    """Read the low bytes of a 16-bit PNG.

    Of 16-bit colours Pillow keeps the high bytes. Read in the other byte order, the file gives the low ones.
    """
    assert png.fp
    low = Image.open(png.fp, formats=["PNG"])
    low.seek(png.tell())
    low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
    return low


def _differs(picture: Image.Image, colour: np.ndarray) -> np.ndarray:
    samples = np.atleast_3d(np.asarray(picture))
    return (samples != colour.astype(samples.dtype)).any(axis=2)


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Scales deep or signed greys to 8 bits. Pillow would clip them."""
    tags: Mapping[int, Any] = picture.tag_v2 if isinstance(picture, TiffImagePlugin.TiffImageFile) else {}
    is_signed = tags.get(_TAG.SampleFormat, (1,))[0] == 2
    if not picture.mode.startswith(("I", "F")) and not (picture.mode == "L" and is_signed):
        return picture
    samples = np.asarray(picture)
    if picture.mode in ("L", "I"):  # Pillow holds these with a sign of its own choice.
        samples = samples.view(f"{'i' if is_signed else 'u'}{samples.itemsize}")
    values = samples.astype(np.float32)
    is_full_range = picture.mode.startswith("I;16")
    black, white = (0, 2 ** tags.get(_TAG.BitsPerSample, (16,))[0] - 1) if is_full_range else _guess_range(values)
    values.clip(black, white, out=values)
    values -= black
    values /= white - black
    values *= 255
    grey = np.nan_to_num(values, copy=False).round(out=values).astype(np.uint8)
    return Image.fromarray(255 - grey if tags.get(_TAG.PhotometricInterpretation) == 0 else grey)


def _guess_range(values: np.ndarray) -> tuple[float, float]:
    """Guess black and white for floats and signed or 32-bit integers: a usual range, or else that of the values."""
    known = (values > -_NO_DATA) & (values < _NO_DATA)
    lowest, highest = float(values.min(where=known, initial=np.inf)), float(values.max(where=known, initial=-np.inf))
    for white in _USUAL_WHITES:
        if lowest >= 0 and white / 16 < highest <= white:
            return 0, white
    return (lowest, highest) if lowest < highest else (0, 255)


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    colours = picture if picture.mode in ("RGB", "CMYK") else picture.convert("RGB")
    if profile:
        # Viewers too ignore a profile that is damaged, or is for other channels.
        with suppress(ImageCms.PyCMSError):
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, source, target, outputMode="RGB") or colours
    return colours if colours.mode == "RGB" else colours.convert("RGB")
