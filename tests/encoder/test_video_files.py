"""Videos as people have them give the frames that a player shows, and others a refusal."""

import io
from fractions import Fraction

import numpy as np
import pytest

from ekiden.core import video_header
from ekiden.core.picture_header import PictureError
from ekiden.core.video_header import read_video_header
from ekiden.encoder_service import plan, video_decoding
from ekiden.encoder_service.video_decoding import UnwantedError, decode_frames
from tests.vision import file_of, picture

av = pytest.importorskip("av")
from tests.videos import damaged, video_file  # noqa: E402

WEBM = {"format_": "webm", "codec": "libvpx"}


def shown(file, indexes, size=(96, 64), turn=0):
    """Which of the original pictures each decoded frame is nearest to."""
    originals = np.stack([np.rot90(picture(*size, seed), turn // 90) for seed in range(12)]).astype(int)
    frames = decode_frames(file, indexes, lambda: True)
    return [np.abs(originals - np.asarray(frame)).mean(axis=(1, 2, 3)).argmin() for frame in frames]


def remuxed(files, format_, shift=0, skip=0):
    """The files' packets end to end, without the first `skip`, and `shift` seconds later."""
    with av.open(joined := io.BytesIO(), "w", format_) as output:
        for index, file in enumerate(files):
            with av.open(io.BytesIO(file)) as source:
                track = output.streams[0] if index else output.add_stream_from_template(source.streams[0])
                for packet in [packet for packet in source.demux() if packet.size][skip:]:
                    ticks = int((shift + 3 * index) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, track
                    output.mux(packet)
    return joined.getvalue()


def with_metadata(file, options):
    """With what these options of FFmpeg's h264_metadata write into the stream."""
    with av.open(io.BytesIO(file)) as source, av.open(edited := io.BytesIO(), "w", "mp4") as output:
        track = output.add_stream_from_template(source.streams[0])
        editor = av.BitStreamFilterContext(f"h264_metadata={options}", source.streams[0], track)
        for packet in (packet for original in source.demux() if original.size for packet in editor.filter(original)):
            packet.stream = track
            output.mux(packet)
    return edited.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"audio": True},
        {"fps": Fraction(30000, 1001)},
        {"movflags": "frag_keyframe+empty_moov"},
        {"format_": "mov", "codec": "libx265", "pixels": "yuv420p10le", "turn": -90},
        {"format_": "mov", "codec": "prores", "pixels": "yuv422p10le"},
        {"turn": 180},
        {"format_": "matroska", "audio": True, "turn": 90},
        {"codec": "libsvtav1"},
        WEBM | {"live": "1"},
        WEBM | {"audio": True},
        WEBM | {"codec": "libvpx-vp9", "size": (97, 33)},
        {"format_": "avi"},
        {"format_": "avi", "codec": "mpeg4"},
        {"format_": "avi", "codec": "mjpeg", "pixels": "yuvj420p"},
    ],
    ids=str,
)
def test_formats_codecs_and_rotations(options):
    file, size, turn = video_file(**options), options.get("size", (96, 64)), options.get("turn", 0)
    header, _ = read_video_header(file)
    assert (header.width, header.height) == (size[::-1] if turn % 180 else size)
    assert (header.frames, header.fps) == (12, float(options.get("fps", 4)))
    assert shown(file, [0, 5, 6, 11, 11], size, turn) == [0, 5, 6, 11, 11]


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_a_mirrored_video_is_shown_as_a_player_shows_it(turn):
    (stored,) = decode_frames(video_file(1), [0], lambda: True)
    (frame,) = decode_frames(video_file(1, turn=turn, mirror=True), [0], lambda: True)
    assert np.array_equal(frame, np.fliplr(np.rot90(stored, turn // 90)))


def test_a_zeroed_display_matrix_turns_nothing():
    file = video_file()
    at = file.index(b"tkhd") + 44
    assert shown(file[:at] + bytes(36) + file[at + 36 :], [5]) == [5]


def test_a_rotation_in_the_stream_holds_for_the_frames_after_it():
    file = with_metadata(video_file(), "display_orientation=insert:rotate=90")
    assert shown(file, [0, 5, 11], turn=90) == [0, 5, 11]


def test_colours_that_cannot_be_converted_are_refused_with_the_header():
    assert shown(with_metadata(video_file(), "matrix_coefficients=9"), [3]) == [3]
    with pytest.raises(PictureError, match="colour matrix 10"):
        read_video_header(with_metadata(video_file(), "matrix_coefficients=10"))


@pytest.mark.parametrize("options", [{}, WEBM], ids=str)
def test_a_variable_rate_counts_as_its_average(options):
    file = video_file(fps=30, milliseconds=[0, 33, 66, 100, 900, 1000, 2000, 2033, 2066, 2100, 2933, 2966], **options)
    assert read_video_header(file)[0].fps == pytest.approx(4, rel=0.15)
    assert shown(file, [1, 4, 11]) == [1, 4, 11]


@pytest.mark.parametrize("pause_before", range(6, 12))
def test_a_pause_counts_once_where_frames_are_reordered(pause_before):
    """As in a screen recording. The header's length may be wrong too, but then transformers goes by it."""
    times = [33 * index + 3000 * (index >= pause_before) for index in range(12)]
    header, _ = read_video_header(file := video_file(fps=30, milliseconds=times, still=True))
    with av.open(io.BytesIO(file)) as container:
        assert header.fps in (pytest.approx(12 / 3.4, rel=0.01), float(container.streams.video[0].average_rate))
    assert header.fps < 4


def test_a_trimmed_video_starts_where_a_player_starts_it():
    file = remuxed([video_file()], "mp4", shift=-1)
    assert read_video_header(file)[0].frames == 8
    assert shown(file, [0, 7]) == [4, 11]


def test_a_recording_may_start_between_keyframes_and_change_its_size():
    file = remuxed([video_file(**WEBM), video_file(size=(160, 120), **WEBM)], "webm")
    assert [frame.size for frame in decode_frames(file, [11, 12], lambda: True)] == [(96, 64), (160, 120)]
    assert read_video_header(remuxed([file], "webm", skip=3))[0][:2] == (160, 120)


def test_frames_may_not_outgrow_the_memory_that_the_header_gave(monkeypatch):
    monkeypatch.setattr(video_header, "_MIN_ROOM", 128 * 128)
    file = remuxed([video_file(**WEBM), video_file(1, (320, 240), **WEBM)], "webm")
    with pytest.raises(PictureError, match="grow too large"):
        shown(file, [12])


@pytest.mark.parametrize(
    "options",
    [{"movflags": "frag_keyframe+empty_moov"}, {}, WEBM, {"format_": "matroska"}, {"format_": "avi"}],
    ids=str,
)
def test_a_file_that_is_cut_off_anywhere_is_refused(options):
    file = video_file(**options)
    for tenths in range(1, 10):
        with pytest.raises(PictureError):
            read_video_header(file[: len(file) * tenths // 10])


@pytest.mark.parametrize("options", [{}, WEBM, {"format_": "avi", "codec": "mpeg4"}], ids=str)
def test_a_hole_is_refused(options):
    with pytest.raises(PictureError, match="damaged"):
        shown(damaged(video_file(**options)), [11])


def test_only_listed_formats_and_codecs_are_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video_file())
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.mp4\n#EXT-X-ENDLIST\n"
    for file in b"ffconcat version 1.0\nfile other.mp4\n", playlist, file_of(picture(9, 9)), video_file(format_="flv"):
        with pytest.raises(PictureError, match="one of the formats"):
            read_video_header(file)
    with pytest.raises(PictureError, match="has the codec ffv1"):
        read_video_header(video_file(format_="matroska", codec="ffv1"))
    with pytest.raises(PictureError, match="has pixels in yuv444p10le"):
        read_video_header(video_file(pixels="yuv444p10le"))


@pytest.mark.parametrize(
    ("limit", "size"),
    [("MAX_SECONDS", 3), ("MAX_FRAMES", 12), ("MAX_PIXELS", 12 * 256 * 64), ("MAX_FRAME_PIXELS", 256 * 64)],
)
def test_limits(monkeypatch, limit, size):
    file = video_file(size=(256, 64))
    monkeypatch.setattr(video_header, limit, size)
    read_video_header(file)
    monkeypatch.setattr(video_header, limit, size - 1)
    with pytest.raises(PictureError, match=f" {size - 1} "):
        read_video_header(file)


def test_the_largest_video_fits_an_encoders_memory_for_decoding():
    room = video_header.MAX_FRAME_PIXELS * video_header._PADDED
    assert room * video_header.BYTES_PER_PIXEL <= min(plan._DECODING_BYTES.values())


def test_decoding_stops_when_nobody_waits_or_it_takes_too_long(monkeypatch):
    with pytest.raises(UnwantedError):
        list(decode_frames(video_file(), [11], lambda: False))
    monkeypatch.setattr(video_decoding, "DECODING_SECONDS", 0)
    with pytest.raises(PictureError, match="within 0 s"):
        shown(video_file(), [11])
