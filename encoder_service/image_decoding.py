"""Decodes an image file into what a viewer would show."""

import io
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin

from ekiden.core.picture_header import PictureError, exif_transpose

_TAG = ExifTags.Base
# What stands for white in files that do not say. One is taken if the brightest value is over a sixteenth of it.
_USUAL_WHITES = 1, 255, 65535
_NO_DATA = 1e38  # Maps mark missing data with the greatest floats.
_STRIP_PIXELS = 2**17
# malloc gives a block of over 32 MiB back as it is freed. It would keep Pillow's usual ones, of 16, for each thread.
Image.core.set_block_size(2**28)  # type: ignore[attr-defined]


class _Levels(NamedTuple):
    black: float
    white: float
    is_signed: bool
    is_inverted: bool


def decode_picture(picture: Image.Image) -> Image.Image:
    """Decode the image, or an animation's first frame, upright and over white, in 8-bit sRGB.

    It closes `picture`, unless that is the result. `picture_memory.py` must foresee each copy that is made here.
    """
    try:
        if picture.info.get("default_image"):  # It stands in for an animated PNG in programs that cannot play one.
            picture.seek(1)
        opaque = _colour_key_mask(picture)
        _fix_byte_order(picture)
        _load(picture)
        transposition = exif_transpose(picture)
        colours = _flatten(picture, opaque)
        if transposition is None:
            return colours
        with closing(colours):
            return colours.transpose(transposition)
    except Exception as error:
        raise PictureError(f"is damaged or cut off: {error}") from None


def _load(picture: Image.Image) -> None:
    """Load a picture. Pillow would keep the decoder of a WebP or AVIF, with its canvases, beside two more copies."""

    def load_prepare() -> None:  # Pillow calls it once it has the frame's bytes.
        vars(picture).pop("_decoder", None)
        type(picture).load_prepare(picture)  # type: ignore[attr-defined]

    vars(picture)["load_prepare"] = load_prepare
    try:
        picture.load()
    finally:
        del vars(picture)["load_prepare"]


def _flatten(picture: Image.Image, opaque: Image.Image | None) -> Image.Image:
    """Return a loaded picture over white, in 8-bit sRGB. It goes strip by strip, as each step makes a copy."""
    to_srgb, levels = _srgb_transform(picture), _grey_levels(picture)
    if picture.mode == "RGB" and not (to_srgb or opaque or picture.has_transparency_data):
        return picture
    colours = Image.new("RGB", picture.size, "white")
    with closing(picture):
        for box in _strips(picture):
            strip = _to_8_bits(picture.crop(box), levels) if levels else picture.crop(box)
            if opaque:
                strip.putalpha(opaque.crop(box))
            alpha = strip.convert("RGBA").getchannel("A") if strip.has_transparency_data else None
            strip.info.pop("transparency", None)  # Or Pillow warns that the colours go without it.
            if to_srgb:
                strip = to_srgb.apply(strip if strip.mode == to_srgb.input_mode else strip.convert("RGB"))
            colours.paste(strip if strip.mode == "RGB" else strip.convert("RGB"), box, alpha)
    return colours


def _strips(picture: Image.Image) -> list[tuple[int, int, int, int]]:
    width, height = picture.size
    rows = max(1, _STRIP_PIXELS // width)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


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
    key, mask = np.atleast_1d(key) & (2**depth - 1), Image.new("L", picture.size)
    if depth == 16 and picture.mode == "RGB":
        _mark_differences(_low_bytes(picture), key & 255, mask)
        _mark_differences(picture, key >> 8, mask)
    else:
        _mark_differences(picture, key if depth == 16 else key * (255 // (2**depth - 1)), mask)
    return mask


def _low_bytes(png: PngImagePlugin.PngImageFile) -> Image.Image:
    """Read the low bytes of a 16-bit PNG.

    Of 16-bit colours Pillow keeps the high bytes. Read in the other byte order, the file gives the low ones.
    """
    assert png.fp
    low = Image.open(png.fp, formats=["PNG"])
    low.seek(png.tell())
    low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
    return low


def _mark_differences(picture: Image.Image, colour: np.ndarray, mask: Image.Image) -> None:
    for box in _strips(picture):
        samples = np.atleast_3d(np.asarray(picture.crop(box)))
        mask.paste(255, box, Image.fromarray((samples != colour.astype(samples.dtype)).any(axis=2)))


def _grey_levels(picture: Image.Image) -> _Levels | None:
    """Return how to scale deep or signed greys to 8 bits. Pillow would clip them."""
    tags: Mapping[int, Any] = picture.tag_v2 if isinstance(picture, TiffImagePlugin.TiffImageFile) else {}
    is_signed = tags.get(_TAG.SampleFormat, (1,))[0] == 2
    if not picture.mode.startswith(("I", "F")) and not (picture.mode == "L" and is_signed):
        return None
    if picture.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(_TAG.BitsPerSample, (16,))[0] - 1
    else:
        black, white = _guess_range(_values(picture.crop(box), is_signed) for box in _strips(picture))
    return _Levels(black, white, is_signed, tags.get(_TAG.PhotometricInterpretation) == 0)


def _values(greys: Image.Image, is_signed: bool) -> np.ndarray:
    samples = np.asarray(greys)
    if greys.mode in ("L", "I"):  # Pillow holds these with a sign of its own choice.
        samples = samples.view(f"{'i' if is_signed else 'u'}{samples.itemsize}")
    return samples.astype(np.float32)


def _to_8_bits(greys: Image.Image, levels: _Levels) -> Image.Image:
    values = _values(greys, levels.is_signed).clip(levels.black, levels.white)
    values = (values - levels.black) / (levels.white - levels.black) * 255
    scaled = np.nan_to_num(values, copy=False).round().astype(np.uint8)
    return Image.fromarray(255 - scaled if levels.is_inverted else scaled)


def _guess_range(strips: Iterable[np.ndarray]) -> tuple[float, float]:
    """Guess black and white for floats and signed or 32-bit integers: a usual range, or else that of the values."""
    lowest, highest = np.inf, -np.inf
    for values in strips:
        known = (values > -_NO_DATA) & (values < _NO_DATA)
        lowest = float(values.min(where=known, initial=lowest))
        highest = float(values.max(where=known, initial=highest))
    for white in _USUAL_WHITES:
        if lowest >= 0 and white / 16 < highest <= white:
            return 0, white
    return (lowest, highest) if lowest < highest else (0, 255)


def _srgb_transform(picture: Image.Image) -> ImageCms.ImageCmsTransform | None:
    if profile := picture.info.get("icc_profile"):
        # Viewers too ignore a profile that is damaged, or is for other channels.
        with suppress(ImageCms.PyCMSError):
            mode = "CMYK" if picture.mode == "CMYK" else "RGB"
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
