"""Decodes the sampled frames of a video, one at a time."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from PIL import Image

from ekiden.core.picture_header import PictureError
from ekiden.core.video_header import (
    AS_STORED,
    BYTES_PER_PIXEL,
    Orientation,
    check_frame,
    open_video,
    orient,
    read_packets,
    read_video_header,
)

if TYPE_CHECKING:
    from av import VideoFrame

DECODING_SECONDS = 300
_MAX_MISSING_FRAMES = 16  # A video that was trimmed without encoding it again may end in some that cannot be shown.


class UnwantedError(Exception):
    """Nobody waits for the video any more."""


def decode_frames(file: bytes, indexes: Sequence[int], is_wanted: Callable[[], bool]) -> Iterator[Image.Image]:
    """Yield the frames with these indexes, which are in order and may repeat, upright and in RGB."""
    header, times = read_video_header(file)
    deadline, left, position, frame = time.monotonic() + DECODING_SECONDS, deque(indexes), -1, None
    orientation = AS_STORED
    with open_video(file, header.decoding_bytes // BYTES_PER_PIXEL) as stream:
        for packet in chain(read_packets(stream), [None]):
            if not is_wanted():
                raise UnwantedError
            if time.monotonic() > deadline:
                raise PictureError(f"was not decoded within {DECODING_SECONDS} s: shorten it or scale it down")
            for frame in stream.codec_context.decode(packet):
                check_frame(frame)
                orientation = orient(frame, orientation)
                # Not every packet is a frame that is shown, so a timestamp says more than a count.
                position = max(position + 1, bisect_left(times, frame.pts or 0))
                while left[0] <= position:
                    yield _upright(frame, orientation)
                    left.popleft()
                    if not left:
                        return
        if frame is None or left[-1] - position > _MAX_MISSING_FRAMES:
            raise PictureError("is a damaged video")
        yield from [_upright(frame, orientation)] * len(left)


def _upright(frame: "VideoFrame", orientation: Orientation) -> Image.Image:
    pixels = frame.reformat(format="rgb24", threads=1).to_ndarray()
    pixels = pixels[::-1] if orientation.is_mirrored else pixels
    return Image.fromarray(pixels).rotate(90 * orientation.turns, expand=True)
