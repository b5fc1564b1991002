"""From an image file to what a viewer would show. This is the only place that reads one."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from ekiden.core.images import MAX_IMAGE_PIXELS

# Pillow knows many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Editors write metadata far beyond Pillow's default. Its limit on all of a file's text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)


class PictureError(Exception):
    """The file is at fault."""


def open_picture(file: bytes) -> Image.Image:
    """Reads only the header, and goes by that and not by any MIME type."""
    too_large = PictureError(f"must have at most {MAX_IMAGE_PIXELS} pixels")
    try:
        picture = Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's readers raise errors of many kinds.
        raise PictureError(f"is not a whole file in one of the formats {', '.join(_FORMATS)}") from None
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise too_large
    return picture


def decode_picture(picture: Image.Image) -> Image.Image:
    """The first frame, upright and over white, in 8-bit sRGB."""
    try:
        picture.load()
        picture = _upright(picture)
        profile = picture.info.get("icc_profile")
        if picture.mode.startswith(("I", "F")):
            picture = _narrow(picture)
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        colours = _to_srgb(picture, profile)
    except Exception as error:
        raise PictureError(f"is damaged or cut off: {error}") from None
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha) if alpha else colours


def _upright(picture: Image.Image) -> Image.Image:
    """Pillow's own function also writes the EXIF back, which fails on the untidy tags that cameras leave."""
    turn = None
    with suppress(Exception):  # Viewers too show a picture whose EXIF is damaged.
        turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture.transpose(Image.Transpose[turn]) if turn else picture


def _narrow(picture: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to white instead of scaling them."""
    values = np.asarray(picture)
    scaled = np.nan_to_num(values * np.float32(255 if picture.mode == "F" else 1 / 257), copy=False)
    grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if (clear := picture.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    colours = picture if picture.mode in ("RGB", "CMYK") else picture.convert("RGB")
    if profile:
        # Viewers too ignore a profile that is damaged, or is for other channels.
        with suppress(ImageCms.PyCMSError):
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, source, target, outputMode="RGB") or colours
    return colours if colours.mode == "RGB" else colours.convert("RGB")
