"""Reads a video's size and length from its packets and its first frame. That is enough to count its tokens."""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import dropwhile, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

from ekiden.core.picture_header import PictureError

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

MAX_SECONDS, MAX_FRAMES, MAX_FRAME_PIXELS, MAX_PIXELS = 3600, 2**17, 4096 * 2304, 2**36
# For a decoder's 16 reference frames and the one in hand, at 4 bytes a pixel, and for that one's copies in RGB.
BYTES_PER_PIXEL = 84
_MAX_BITS_PER_PIXEL = 32
# A recorded call changes its size on the way, so every video has room to grow to this. Codecs pad a frame's sides.
_MIN_ROOM, _PADDED = 1920 * 1080, 1.15
_CODECS = "h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg", "prores"
_COLOUR_MATRICES = *range(8), 9  # By their numbers in H.273: those that FFmpeg can convert to RGB.
_OPTIONS = {
    # FFmpeg knows many more formats, and some name other files or URLs.
    "format_whitelist": "mov,matroska,avi",
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # Or opening a file would decode some of each track, whatever its codec and size.
}
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MP4_BOXES = b"ftyp", b"moov", b"mdat", b"moof", b"mfra", b"sidx", b"styp", b"free", b"skip", b"wide", b"uuid", b"meta"
_MAX_MP4_BOXES = 2 * MAX_FRAMES
_MAX_PACKETS, _END_SLACK_SECONDS = 2**21, 1
_NOT_WHOLE = "is a video that is damaged or has been cut off"
_DEFAULT_FPS = 24
_readers = threading.Semaphore(4)  # Each holds a frame.


class VideoHeader(NamedTuple):
    width: int  # Upright.
    height: int
    decoding_bytes: int
    frames: int
    fps: float  # The average.


class Orientation(NamedTuple):
    turns: int  # Quarters, counterclockwise.
    is_mirrored: bool  # Whether top and bottom change places before those.


AS_STORED = Orientation(0, False)


def read_video_header(file: bytes) -> tuple[VideoHeader, list[int]]:
    """Return the header, and the frames' timestamps in order if the container has them.

    Frames are counted, as many headers have no count or a wrong one. PyAV tells a rotation only with a decoded frame.
    """
    with _readers, open_video(file, int(MAX_FRAME_PIXELS * _PADDED)) as stream:
        first, times, end, count = b"", [], 0, 0
        for packet in islice(read_packets(stream), MAX_FRAMES + 1):
            first, count = first or bytes(packet), count + 1
            if not packet.is_discard:  # A trimmed MP4 keeps the frames that its first ones refer to.
                times.append(time := (packet.dts if packet.pts is None else packet.pts) or 0)
                end = max(end, time + (packet.duration or 0))
        if count <= MAX_FRAMES and not _is_whole(file, stream, count, end):
            raise PictureError(_NOT_WHOLE)
        if not times:
            raise PictureError("is a video without frames")
        fps = _average_fps(stream, times, end)
        if count > MAX_FRAMES or len(times) / fps > MAX_SECONDS:
            raise PictureError(f"must be at most {MAX_SECONDS} s and {MAX_FRAMES} frames long")
        frame = _decode_alone(stream, first)
        if len(times) * frame.width * frame.height > MAX_PIXELS:
            raise PictureError(f"must have at most {MAX_PIXELS} pixels in all its frames: shorten it or scale it down")
        size = (frame.height, frame.width) if orient(frame).turns % 2 else (frame.width, frame.height)
        room = int(max(frame.width * frame.height, _MIN_ROOM) * _PADDED)
        header = VideoHeader(*size, room * BYTES_PER_PIXEL, len(times), fps)
        return header, [] if stream.container.format.name == "avi" else sorted(times)


@contextmanager
def open_video(file: bytes, max_pixels: int) -> Iterator["VideoStream"]:
    """Open a file's video track, whose decoder refuses larger frames. FFmpeg's errors become a PictureError."""
    import av  # It takes time and memory, which most servers never need.

    try:
        container = av.open(io.BytesIO(file), "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise PictureError("is not a whole video in one of the formats MP4, MOV, WebM, MKV, AVI") from None
    with container:
        covers = av.stream.Disposition.attached_pic
        if not (stream := next((track for track in container.streams.video if not track.disposition & covers), None)):
            raise PictureError("has no video track")
        decoder = stream.codec_context
        if (codec := decoder.codec.canonical_name if decoder else "unknown") not in _CODECS:
            raise PictureError(f"has the codec {codec}, and must have one of {', '.join(_CODECS)}")
        _check_size(decoder.width, decoder.height)
        # Each further thread would hold frames of its own.
        decoder.thread_count, decoder.options = 1, {"max_pixels": str(max_pixels)}
        try:
            yield stream
        except (av.FFmpegError, OSError, ValueError):
            raise PictureError("is a damaged video, or its frames grow too large") from None


def read_packets(stream: "VideoStream") -> Iterator["Packet[VideoStream]"]:
    """Yield the packets from the first keyframe on, as those before it cannot be decoded."""
    packets = cast("InputContainer", stream.container).demux(stream)
    for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
        if packet.is_corrupt:
            raise PictureError(_NOT_WHOLE)
        if packet.size:
            yield packet


def check_frame(frame: "VideoFrame") -> None:
    if frame.is_corrupt:
        raise PictureError("is a damaged video")
    if frame.format.padded_bits_per_pixel > _MAX_BITS_PER_PIXEL:
        raise PictureError(f"has pixels in {frame.format.name}, and they must take at most {_MAX_BITS_PER_PIXEL} bits")
    if frame.colorspace not in _COLOUR_MATRICES:
        raise PictureError(f"has the colour matrix {frame.colorspace} of H.273: convert it to BT.709")
    _check_size(frame.width, frame.height)


def orient(frame: "VideoFrame", before: Orientation = AS_STORED) -> Orientation:
    """Return how a viewer shows the frame. One that does not say is shown as the one before."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return before
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if a * d == b * c:  # It has no angle, as where a muxer has left it zeroed.
        return before
    return Orientation(round(frame.rotation / 90) % 4, a * d < b * c)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise PictureError(f"must have at most {MAX_FRAME_PIXELS} pixels in a frame")


def _decode_alone(stream: "VideoStream", keyframe: bytes) -> "VideoFrame":
    import av

    packet = av.Packet(len(keyframe))  # Unlike the file's own, it is not marked to be discarded.
    packet.update(keyframe)
    if not (frames := stream.codec_context.decode(packet) or stream.codec_context.decode(None)):
        raise PictureError("is a damaged video")
    check_frame(frames[0])
    return frames[0]


def _average_fps(stream: "VideoStream", times: list[int], end: int) -> float:
    """Return the stated rate, unless the timestamps belie it, as those of a browser's recording do.

    Where an MP4 reorders its frames, a pause counts in the duration of a later one, so `end` is only a bound.
    """
    frames, stated, tick = len(times), stream.average_rate, stream.time_base or Fraction()
    least, most = (max(times) - min(times)) * tick, (end - min(times)) * tick
    if stated and (not most or stated * least - 2 < frames < stated * most + 2):
        return float(stated)
    seconds = most if times == sorted(times) else least + tick * min(b - a for a, b in pairwise(sorted(times)))
    return float(frames / seconds) if seconds else _DEFAULT_FPS


def _is_whole(file: bytes, stream: "VideoStream", packets: int, end: int) -> bool:
    """Whether all that the container promises was read. FFmpeg takes an early end for the real one."""
    container = cast("InputContainer", stream.container)
    if (stated := _stated_bytes(file, stream)) > len(file):
        return False
    if not container.format.name.startswith("matroska"):
        listed = dropwhile(lambda entry: not entry.is_keyframe, islice(stream.index_entries, _MAX_PACKETS))
        return packets >= sum(entry.size > 0 for entry in listed)
    seconds = (container.duration or 0) / 10**6 - _END_SLACK_SECONDS
    if not stated or end * (stream.time_base or 0) >= seconds:
        return True
    container.seek(0)  # Another track may outlast the pictures.
    others = (packet for packet in islice(container.demux(), _MAX_PACKETS) if packet.pts)
    return any(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base >= seconds for packet in others)


def _stated_bytes(file: bytes, stream: "VideoStream") -> int:
    """Return how long the container says that the file is, at least."""
    if file.startswith(b"RIFF"):
        return 0 if file[4:8] == b"\xff" * 4 else 8 + int.from_bytes(file[4:8], "little")
    if stream.container.format.name.startswith("matroska") and (at := file.find(_MATROSKA_SEGMENT, 0, 256)) >= 0:
        length = 9 - file[at + 4].bit_length()
        unknown = 2 ** (7 * length) - 1  # As a live recording has it.
        size = int.from_bytes(file[at + 4 : at + 4 + length]) & unknown
        return 0 if size == unknown else at + 4 + length + size
    end = 0
    for _ in range(_MAX_MP4_BOXES):
        if file[end + 4 : end + 8] not in _MP4_BOXES:  # The end, or what a phone has appended.
            break
        size = int.from_bytes(file[end : end + 4])
        end += (int.from_bytes(file[end + 8 : end + 16]) if size == 1 else size) or len(file) - end
    return end
