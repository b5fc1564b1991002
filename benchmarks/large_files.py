"""The largest legal requests with images and videos, and those just over each limit, over HTTP and gRPC."""

import io
import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial

import av
import pybase64
from large_requests import Case
from PIL import Image

from ekiden.core.images import MAX_BYTES_OF_ALL_IMAGES, MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, MAX_VIDEOS, Kind
from ekiden.core.video_header import MAX_FRAMES
from ekiden.protos import inference_pb2 as api
from ekiden.router.chat.conversation import MAX_PARTS
from ekiden.router.inputs.body_limits import MAX_BODY_BYTES_WITH_FILES

_FPS = 60
Files = Callable[[], list[bytes]]


def file_cases(context: int) -> Iterator[Case]:
    yield from _pictures(min(MAX_PARTS, context // 8))
    yield from _videos()


def _pictures(most: int) -> Iterator[Case]:
    def padded(size: int, total: int) -> Files:
        return lambda: _padded(_picture(64, 64), size, total)

    def large(width: int, height: int, format_: str = "PNG") -> Files:
        return lambda: [_picture(width, height, format_)]

    both, total = partial(_both, "image"), MAX_BYTES_OF_ALL_IMAGES
    yield from both("an image of 20 MiB", 200, padded(MAX_IMAGE_BYTES, MAX_IMAGE_BYTES))
    yield from both("an image a byte larger", 400, padded(MAX_IMAGE_BYTES + 1, MAX_IMAGE_BYTES + 1))
    yield from both("256 MiB in 13 images", 200, padded(MAX_IMAGE_BYTES, total))
    yield from both("13 images and a byte", 400, padded(MAX_IMAGE_BYTES, total + 1))
    yield from both(f"256 MiB in {most:,} images", 200, padded(total // most, total))
    yield from both(f"{most:,} images, n=128", 200, padded(256, 256 * most), n=128)
    yield from both("16,385 images", 400, padded(256, 256 * (MAX_PARTS + 1)))
    yield from both("images in a body of 384 MiB", 200, padded(MAX_IMAGE_BYTES, total), size=MAX_BODY_BYTES_WITH_FILES)
    yield from both("images in a larger body", 413, padded(MAX_IMAGE_BYTES, total), size=MAX_BODY_BYTES_WITH_FILES + 1)
    for format_ in "PNG", "JPEG", "WEBP", "TIFF":
        yield from both(f"an 8192 x 8192 {format_} image", 200, large(8192, 8192, format_))
    yield from both("an 8193 x 8192 image", 400, large(8193, 8192))
    yield from both("a 65,535 x 1024 image", 200, large(65_535, 1024))
    yield from both("a 65,536 x 1 image", 400, large(65_536, 1))


def _videos() -> Iterator[Case]:
    def padded(size: int, total: int) -> Files:
        return lambda: _padded(_video(64, 64, 600), size, total)

    both, total = partial(_both, "video"), MAX_BYTES_OF_ALL_IMAGES
    yield from both("a video of 128 MiB", 200, padded(MAX_VIDEO_BYTES, MAX_VIDEO_BYTES))
    yield from both("a video a byte larger", 400, padded(MAX_VIDEO_BYTES + 1, MAX_VIDEO_BYTES + 1))
    yield from both("256 MiB in 2 videos", 200, padded(MAX_VIDEO_BYTES, total))
    yield from both("256 MiB in 64 videos", 200, padded(total // MAX_VIDEOS, total))
    yield from both("65 videos", 400, padded(2**16, 2**16 * (MAX_VIDEOS + 1)))
    yield from both("a video of 131,072 frames", 200, lambda: [_video(64, 64, MAX_FRAMES)])
    yield from both("a video a frame longer", 400, lambda: [_video(64, 64, MAX_FRAMES + 1)])
    yield from both("a 4096 x 2304 video", 200, lambda: [_video(4096, 2304, 600)])
    yield from both("a 4098 x 2304 video", 400, lambda: [_video(4098, 2304, 600)])


def _both(kind: Kind, name: str, status: int, files: Files, n: int = 1, size: int = 0) -> Iterator[Case]:
    """With a `size`, spaces in the first file's URL bring the body to that."""

    def urls(spaces: int) -> list[str]:
        first, *others = (f"data:{kind}/any;base64,{pybase64.b64encode_as_string(file)}" for file in files())
        return [first + " " * spaces, *others]

    def over_http(spaces: int) -> bytes:
        parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}} for url in urls(spaces)]
        return json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "n": n}).encode()

    def over_grpc(spaces: int) -> bytes:
        parts = [{f"{kind}_url": url} for url in urls(spaces)] if size else [{kind: file} for file in files()]
        messages, sampling = [{"role": "user", "parts": parts}], {"max_tokens": 1, "n": n}
        return api.GenerateRequest(messages=messages, sampling=sampling).SerializeToString()

    def sized(make: Callable[[int], bytes]) -> bytes:
        return make(size and size - len(make(0)))

    yield Case(name, "/v1/chat/completions", status, partial(sized, over_http))
    yield Case(f"gRPC: {name}", "Generate", status, partial(sized, over_grpc))


def _padded(file: bytes, size: int, total: int) -> list[bytes]:
    """Return different files of this size, or less for the last. Readers ignore what follows a file's end."""
    return [(file + b"%9d" % start).ljust(min(size, total - start), b"\0") for start in range(0, total, size)]


def _picture(width: int, height: int, format_: str = "PNG") -> bytes:
    Image.new("L", (width, height)).save(file := io.BytesIO(), format_, compression="packbits", method=0)
    return file.getvalue()


def _video(width: int, height: int, frames: int) -> bytes:
    """Return an MP4 that repeats one keyframe."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", _FPS, {"preset": "ultrafast"}, width=width, height=height)
        (keyframe,) = map(
            bytes, [*stream.encode(av.VideoFrame.from_image(Image.new("RGB", (width, height)))), *stream.encode()]
        )
        for index in range(frames):
            packet = av.Packet(keyframe)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, _FPS), True
            packet.pts, packet.dts, packet.duration = index, index, 1
            container.mux(packet)
    return file.getvalue()
