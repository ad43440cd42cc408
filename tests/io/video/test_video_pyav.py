"""Where PyAV's versions differ, or FFmpeg's defaults would give other frames."""

import io
import re

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from processes import run_python
from videos import frame_of, read_all, scenes, write

import torchframes
from torchframes.io.video import orientation as video_orientation


def test_tags_that_are_not_utf8(tmp_path):
    path = write(
        tmp_path / "a.mp4", scenes(2), prepare=lambda s: s.container.metadata.update(title="cafe")
    )
    assert path.read_bytes().count(b"cafe") == 1
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(read_all(path)) == 2


def test_a_crop_on_every_side(tmp_path):
    luma, options = scenes(2), {"qp": "0", "x264-params": "crop-rect=6,2,4,8"}
    path = write(tmp_path / "a.mp4", luma, options=options)
    np.testing.assert_array_equal(read_all(path), luma[:, 2:-8, 6:-4])
    plain = write(tmp_path / "b.mp4", luma[:, 2:-8, 6:-4], options={"qp": "0"})
    np.testing.assert_array_equal(read_all(path, color="rgb"), read_all(plain, color="rgb"))


def test_a_seek_keeps_the_encoders_version_from_the_first_packet(tmp_path):
    # FFmpeg decodes 4:4:4 from an old x264 in another way, so a false version ruins the detail.
    luma = np.stack([cv2.GaussianBlur(frame, (0, 0), 1.5) for frame in scenes(60, 96, 128)])
    luma[:48] = 128
    frames = [frame_of("yuv444p", 96, 128, plane, plane, plane) for plane in luma]
    path = write(tmp_path / "a.mp4", frames, options={"crf": "30", "x264-params": "scenecut=0"})
    data = path.read_bytes()
    assert len(read_all(data, start=50)) == 10
    with pytest.raises(torchframes.io.FileError, match="damaged near frame"):
        read_all(re.sub(rb"core 1\d\d", b"core 148", data), start=50)


def test_a_stream_that_appears_after_the_probe(tmp_path):
    path = write(tmp_path / "a.ts", scenes(400, 16, 16), "mpeg2video")
    padding = b"\x47\x1f\xff\x10".ljust(188, b"\xff") * 30_000
    sound = b"\0\0\1\xc0\0\xb2\x80\0\0".ljust(184, b"\0")
    late = b"".join(bytes([0x47, 0x42, stream, 0x10]) + sound for stream in range(60))
    path.write_bytes(path.read_bytes() + padding + late + padding)
    assert len(torchframes.open_frames(path)) == len(read_all(path)) == 400


def with_exif(path, orientation):
    exif, data = Image.Exif(), io.BytesIO()
    exif.update({271: "maker", 274: orientation})
    Image.fromarray(scenes(1)[0]).save(data, "JPEG", exif=exif)
    path.write_bytes(data.getvalue() * 3)
    return np.asarray(ImageOps.exif_transpose(Image.open(data)))


@pytest.mark.parametrize("orientation", [1, 2, 5, 6])
def test_frames_with_exif(tmp_path, orientation):
    shown = with_exif(tmp_path / "a.mjpeg", orientation)
    np.testing.assert_allclose(read_all(tmp_path / "a.mjpeg"), np.stack([shown] * 3), atol=2)


def test_the_matrix_outlasts_the_removal_of_unnamed_side_data(tmp_path):
    with_exif(tmp_path / "a.mjpeg", 2)
    with av.open(str(tmp_path / "a.mjpeg")) as container:
        frame = video_orientation._with_named_side_data(av, next(container.decode()))
    assert video_orientation.Orientation.of(av, frame) == (False, 1, -1)


@pytest.mark.parametrize("tags", [{"color_trc": "log100"}, {"colorspace": "bt2020c"}])
def test_rgb_despite_tags_that_swscale_refuses(tmp_path, tags):
    tagged = write(tmp_path / "a.mkv", scenes(2), options=tags)
    plain = write(tmp_path / "b.mkv", scenes(2))
    np.testing.assert_array_equal(read_all(tagged, color="rgb"), read_all(plain, color="rgb"))


@pytest.mark.parametrize("width", [200, 1080])
def test_rgb_rows_that_end_inside_a_vector(tmp_path, width):
    path = write(tmp_path / "a.mkv", scenes(8, 240, width), "ffv1")
    with av.open(str(path)) as container:
        rgb = [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode()]
    np.testing.assert_array_equal(read_all(path, color="rgb"), np.moveaxis(rgb, 3, 1))


@pytest.mark.slow
def test_a_pass_that_ends_early_while_ffmpeg_logs(tmp_path):
    code = """
import faulthandler, sys, av, torchframes
faulthandler.dump_traceback_later(60, exit=True)
av.logging.set_level(av.logging.DEBUG)
frames = torchframes.open_frames(sys.argv[1])
for _ in range(20):
    next(reading := iter(frames))
    reading.close()
print("ended")
"""
    path = write(tmp_path / "a.mp4", scenes(60, 720, 1280), options={"preset": "ultrafast"})
    assert run_python(code, path).endswith("ended\n")
