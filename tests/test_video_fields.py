import io
from collections import Counter

import av
import cv2
import numpy as np
import pytest
from helpers import file_bytes, photo, video_bytes, video_frames
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.image_files import decode_values
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.errors import BadSample
from ocl_ops.fields.arrow import Rows, to_table
from ocl_ops.fields.validation import validate_and_encode

FILES = {
    "closed groups": video_bytes(40),
    "open groups": video_bytes(40, options={"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    "gradual refresh": video_bytes(40, options={"x264-params": "intra-refresh=1"}),
    "mpeg4 in avi": video_bytes(40, "avi", "mpeg4"),
    "h264 in avi": video_bytes(40, "avi"),
    "vp9": video_bytes(40, "webm", "libvpx-vp9"),
}


def stored(clip):
    return Rows(to_table([validate_and_encode({"__key__": "a", "image": clip}, {})]))[0]["image"]


@settings(max_examples=15)
@pytest.mark.parametrize("name", FILES)
@given(st.lists(st.integers(0, 39), max_size=8), st.booleans())
def test_any_frames_equal_those_of_plain_decoding(name, chosen, check):
    clip = EncodedVideo.from_file(FILES[name], check=check or name == "gradual refresh")
    expected = video_frames(FILES[name])
    assert clip.shape == expected.shape
    np.testing.assert_array_equal(clip[chosen], expected[chosen])
    np.testing.assert_array_equal(stored(clip[chosen])[::-2], expected[chosen][::-2])


def test_a_stored_window_holds_only_the_packets_that_it_needs():
    clip = EncodedVideo.from_file(FILES["closed groups"])
    assert len(stored(clip[32:35]).packets) <= 8
    stills = [EncodedImage.from_file(file_bytes(photo(20, 30, n), "JPEG")) for n in range(5)]
    window = stored(EncodedVideo.from_frames(stills)[[3, 1]])
    assert bytes(window.data) == stills[1].data + stills[3].data
    np.testing.assert_array_equal(window, [stills[3], stills[1]])


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_video_is_turned_upright(degrees, tmp_path):
    (tmp_path / "a.mp4").write_bytes(data := video_bytes(3, rotation=degrees))
    _, expected = cv2.VideoCapture(str(tmp_path / "a.mp4")).read()
    frame = np.asarray(EncodedVideo.from_file(data))[0]
    assert np.abs(frame.astype(int) - expected[..., ::-1]).mean() < 2


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda frame: frame.swapaxes(0, 1)[::-1, ::-1]),
    ],
)
def test_a_display_matrix_that_mirrors_is_obeyed(matrix, shown):
    def in_track_header(a, b, c, d):
        return np.array([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()

    plain = FILES["closed groups"]
    before, _, after = plain.rpartition(in_track_header(1, 0, 0, 1))
    clip = EncodedVideo.from_file(before + in_track_header(*matrix) + after)
    np.testing.assert_array_equal(clip[0], shown(video_frames(plain)[0]))


def test_a_video_that_has_no_rgb_is_refused_when_it_is_read():
    with pytest.raises(BadSample, match="YCgCo"):
        EncodedVideo.from_file(video_bytes(3, options={"x264-params": "colormatrix=YCgCo"}))


def test_a_deep_video_is_counted_and_one_that_would_turn_black_is_refused():
    def deep(top):
        values, buffer = np.random.default_rng(0).integers(0, top, (32, 48), "u2"), io.BytesIO()
        with av.open(buffer, "w", "matroska") as file:
            stream = file.add_stream("ffv1", 10, width=48, height=32, pix_fmt="gray16le")
            file.mux(stream.encode(av.VideoFrame.from_ndarray(values, "gray16le")))
            file.mux(stream.encode())
        return buffer.getvalue()

    EncodedVideo.from_file(deep(2**16), repairs := Counter())
    assert repairs == {"video of more than 8 bits, reduced to 8": 1}
    with pytest.raises(BadSample, match="uses few of its bits"):
        EncodedVideo.from_file(deep(2**12))


def test_real_videos_equal_plain_decoding(shared):
    for path in shared.glob("video_flow/*.mp4"):
        clip, expected = EncodedVideo.from_file(path.read_bytes()), video_frames(path.read_bytes())
        assert len(clip) == len(expected)
        np.testing.assert_array_equal(clip[3::17], expected[3::17])


def streamable(tmp_path):
    with (
        av.open(io.BytesIO(FILES["closed groups"])) as source,
        av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    return (tmp_path / "a.mp4").read_bytes()


def test_damaged_videos_and_playlists_are_refused(tmp_path):
    whole = streamable(tmp_path)
    last = len(EncodedVideo.from_file(whole)._packet(-1))
    playlist = f"ffconcat version 1.0\nfile {tmp_path / 'a.mp4'}\n".encode()
    for data in (
        b"",
        b"text",
        FILES["closed groups"][:900],
        whole[:-99],
        whole[:-last],
        playlist,
        FILES["vp9"][: len(FILES["vp9"]) * 3 // 4],
    ):
        with pytest.raises(BadSample, match="corrupt video"):
            EncodedVideo.from_file(data)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [[0], [2, 1, 0], [2, 1, 0, 3]])
def test_measurements_in_a_png_are_exact(dtype, channels):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (7, 9, len(channels)), dtype)
    data = cv2.imencode(".png", values[..., channels])[1].tobytes()
    np.testing.assert_array_equal(decode_values(data), values, strict=True)
    with pytest.raises(BadSample):
        EncodedImage.from_file(data[:-40], pixels="native")
