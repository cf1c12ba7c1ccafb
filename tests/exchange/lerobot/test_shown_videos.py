"""A video says how to show it. That holds in place, imported, kept, and exported."""

import struct

import numpy as np
import pytest

import collector
from collector import CollectorError, Dataset, SequenceLoader
from collector.formats.frames.reader import FrameReader
from collector.formats.frames.resize import resize_rows

av = pytest.importorskip("av")

from robot_data import CAMERA, FPS, dataset, decoded, edit_info, videos  # noqa: E402

from collector.formats.frames.scheduling import usual_scheduling  # noqa: E402

X265 = {"x265-params": "lossless=1:bframes=0:log-level=0:pools=none"}


def routes(source):
    """The camera's datasets by every way that leads from a LeRobot dataset."""
    found = {"in place": source}
    for name, start, format, options in [
        ("decoded", "in place", "parquet", {}),
        ("kept", "in place", "parquet", {"codecs": "keep"}),
        ("exported", "in place", "lerobot", {}),
        ("kept and exported", "kept", "lerobot", {}),
    ]:
        found[name] = source.with_name(name)
        collector.convert(found[start], found[name], format, **options)
    return found


def assert_shown(source, expected, atol=0):
    found = routes(source)
    for name, folder in found.items():
        frames = np.concatenate([episode[CAMERA][:-1] for episode in Dataset(folder)])
        assert frames.dtype == expected.dtype, name
        np.testing.assert_allclose(frames.astype(int), expected, 0, atol, err_msg=name)
    return found


def encode(path, frames, codec, pixels, options, muxing=None, **tags):
    with av.open(str(path), "w", options=muxing or {}) as file:
        stream = file.add_stream(codec, rate=FPS, options=options)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pixels
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        with usual_scheduling():
            file.start_encoding()
        for frame in frames:
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def describe(source, **feature):
    edit_info(source, lambda info: info["features"][CAMERA].update(feature))


def set_matrix(path, a, b, c, d, box=b"tkhd"):
    data, matrix = bytearray(path.read_bytes()), [int(n * 2**16) for n in (a, b, 0, c, d, 0, 0, 0)]
    struct.pack_into(">9i", data, data.rindex(box) + (44 if box == b"tkhd" else 40), *matrix, 2**30)
    path.write_bytes(data)


#: As the `ffmpeg` command shows them.
MATRICES = {
    "half a turn": ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
    "clockwise": ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
    "anticlockwise": ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
    "mirrored": ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    "upside down": ((1, 0, 0, -1), lambda frames: frames[:, ::-1]),
    "transposed": ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    "transverse": ((0, -1, -1, 0), lambda frames: np.rot90(frames, 2, (1, 2)).swapaxes(1, 2)),
    "the movie's": ((0, 1, -1, 0, b"mvhd"), lambda frames: np.rot90(frames, -1, (1, 2))),
}


@pytest.mark.parametrize(
    ("case", "encoding"), [*((case, "h264") for case in MATRICES), ("clockwise", "fragments")]
)
def test_frames_are_turned_as_the_matrix_says(tmp_path, monkeypatch, case, encoding):
    source, (matrix, turn) = dataset(tmp_path / "in", 3, [5, 3], encoding), MATRICES[case]
    expected = turn(decoded(videos(source)[0]))
    set_matrix(videos(source)[0], *matrix)
    # LeRobot notes the stored size of a video beside the shape.
    describe(source, shape=expected.shape[1:], info={"video.height": 64, "video.width": 128})
    found = assert_shown(source, expected)
    kept = Dataset(found["kept"])
    assert sum(file.stat().st_size for file in found["kept"].glob("*.parquet")) < 20_000
    assert kept.schema[CAMERA].shape == expected.shape[1:] and collector.verify(found["kept"]).ok

    height, width = size = expected.shape[1] // 8, expected.shape[2] // 8
    means = expected[:5].reshape(5, height, 8, width, 8, 3).mean((2, 4))
    for folder in (source, found["kept"]):
        assert np.abs(Dataset(folder, resize={CAMERA: size})[0][CAMERA][:5] - means).max() < 12
    resized = FrameReader.resized
    monkeypatch.setattr(FrameReader, "resized", lambda *given, **_: resized(*given[:2], True))
    for folder in (source, found["kept"]):
        picked = Dataset(folder, resize={CAMERA: size})[0][CAMERA][:5]
        np.testing.assert_array_equal(picked, resize_rows(size, expected[:5], nearest=True))


def test_a_quarter_turn_that_the_metadata_lacks_is_named_and_the_advice_works(tmp_path):
    source = dataset(tmp_path / "in", 2, [3])
    expected = np.rot90(decoded(videos(source)[0]), -1, (1, 2))
    set_matrix(videos(source)[0], 0, 1, -1, 0)
    with pytest.raises(CollectorError, match=r"\(128, 64\), once they are rotated.*shape.*convert"):
        Dataset(source)[0]
    collector.convert(source, tmp_path / "out")
    describe(source, shape=[128, 64, 3])
    for folder in (source, tmp_path / "out"):
        np.testing.assert_array_equal(Dataset(folder)[0][CAMERA][:3], expected)


@pytest.mark.parametrize("by", ["stream", "table"])
def test_frames_are_cropped_as_the_stream_or_the_table_says(tmp_path, by):
    source = dataset(tmp_path / "in", 2, [2])
    (path,), ramp = videos(source), np.add.outer(np.arange(96), np.arange(128)).astype(np.uint8)
    frames = [av.VideoFrame.from_ndarray(ramp + 16, "yuv420p") for _ in range(2)]
    encode(path, frames, "libx264", "yuv420p", {"qp": "0", "bf": "0"})
    whole = decoded(path)
    if by == "stream":
        options = {"qp": "0", "bf": "0", "x264-params": "crop-rect=8,4,16,2"}
        encode(path, frames, "libx264", "yuv420p", options)
        expected = whole[:, 4:-2, 8:-16]
    else:
        data, expected = bytearray(path.read_bytes()), whole[:, :56, :120]
        struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 120, 56)
        path.write_bytes(data)
    describe(source, shape=expected.shape[1:])
    assert_shown(source, expected)


def tags(path):
    """The matrix and the range that a player finds."""
    with av.open(str(path)) as file:
        frame = next(file.decode(video=0))
    return frame.colorspace, frame.color_range


def add_colour_box(path, matrix, is_full):
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s4s3HB", 19, b"colr", b"nclx", 2, 2, matrix, 128 * is_full)
    end = data.rindex(b"avcC") - 4
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.rindex(kind, 0, end) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(box))
    path.write_bytes(data[:end] + box + data[end:])


#: By FFmpeg's number for a matrix, the shares of red and of blue in luma.
WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 9: (0.2627, 0.0593)}


@pytest.mark.parametrize(
    ("codec", "matrix", "is_full"),
    [
        ("libx264", 1, False),
        ("libx264", 1, True),
        ("libx264", 2, False),
        ("libx264", 5, False),
        ("libx264", 9, False),
        ("libsvtav1", 1, False),
        ("libsvtav1", 5, True),
        ("libx265", 1, False),
        ("box", 1, False),
        ("box", 5, True),
    ],
)
def test_colours_follow_the_matrix_and_the_range(tmp_path, monkeypatch, codec, matrix, is_full):
    monkeypatch.setenv("SVT_LOG", "1")
    source, colour = dataset(tmp_path / "in", 2, [2]), np.array([30, 220, 60])
    red, blue = WEIGHTS[matrix]
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / (2 - 2 * np.array([blue, red]))
    codes = [luma, *chroma + 128] if is_full else [16 + luma * 219 / 255, *128 + chroma * 224 / 255]
    planes = np.repeat(np.rint(codes).astype(np.uint8), [64, 16, 16])[:, None].repeat(128, 1)
    frames = [av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(2)]
    if codec == "box":
        encode(videos(source)[0], frames, "libx264", "yuv420p", {"bf": "0", "crf": "1"})
        add_colour_box(videos(source)[0], matrix, is_full)
    else:
        for frame in frames:
            frame.colorspace, frame.color_range = matrix, 1 + is_full
        options = X265 if codec == "libx265" else {"bf": "0", "crf": "1", "g": "1"}
        colours = {"colorspace": matrix, "color_range": 1 + is_full}
        encode(videos(source)[0], frames, codec, "yuv420p", options, **colours)
    found = assert_shown(source, np.tile(colour.astype(np.uint8), (2, 64, 128, 1)), atol=4)
    assert np.abs(Dataset(source, resize={CAMERA: (8, 8)})[0][CAMERA] - colour).max() <= 4
    for name in ("exported", "kept and exported"):
        assert tags(videos(found[name])[0]) == (6 if matrix == 2 else matrix, 1 + is_full)


def test_a_matrix_that_cannot_be_converted_is_an_error(tmp_path):
    source = dataset(tmp_path / "in", 2, [2])
    add_colour_box(videos(source)[0], 8, False)  # YCgCo
    with pytest.raises(CollectorError, match=r"episode_000000\.mp4.*colour matrix"):
        Dataset(source)[0]


def depth_video(root, codes, grey, pixels, info):
    source = dataset(root, 2, [len(codes)])
    frames = [av.VideoFrame.from_ndarray(np.full((64, 128), n, np.uint16), grey) for n in codes]
    encode(videos(source)[0], [f.reformat(format=pixels) for f in frames], "libx265", pixels, X265)
    describe(source, shape=[64, 128, 1], info={"video.is_depth_map": True, **info})
    return source


BEHAVIOR = {"video.codec": "libx265", "video.pix_fmt": "yuv420p16le"}
LINEAR = {"video.depth_min": 0, "video.depth_max": 4.095, "video.use_log": False}


@pytest.mark.parametrize(
    ("grey", "pixels", "info", "codes", "expected", "atol"),
    [
        ("gray12le", "yuv420p12le", {}, [1000, 1003, 1009], [1377, 1382, 1392], 2),
        ("gray12le", "yuv420p10le", LINEAR, [500, 2000, 4000], [500, 2000, 4000], 3),
        ("gray16le", "yuv420p10le", BEHAVIOR, [3050, 5486, 14955], [1000, 2000, 8500], 35),
        ("gray16le", "yuv420p10le", {}, [0, 20_000, 60_000], [0, 20_000, 60_000], 100),
        ("gray10le", "gray10le", {}, [0, 1, 1023], [0, 1, 1023], 0),
    ],
    ids=["12 bits", "stated range", "BEHAVIOR-1K", "no stated meaning", "grey codes"],
)
def test_depth_is_never_read_as_colour(tmp_path, grey, pixels, info, codes, expected, atol):
    source = depth_video(tmp_path / "in", codes, grey, pixels, {"video.pix_fmt": pixels} | info)
    assert_shown(source, np.uint16(expected)[:, None, None] * np.ones((64, 128), np.uint16), atol)
    assert Dataset(source).card["lerobot"]["depth"][CAMERA] == ("" if codes[0] == 0 else "mm")


def test_depth_codes_of_another_kind_than_declared_are_an_error(tmp_path):
    source = depth_video(tmp_path / "in", [0, 1, 1023], "gray10le", "gray10le", {})
    for read in (lambda: Dataset(source)[0], lambda: collector.convert(source, tmp_path / "out")):
        with pytest.raises(CollectorError, match=r"Set the video\.pix_fmt .* to gray10le"):
            read()


@pytest.mark.parametrize("more", ["bframes=0", "bframes=2:b-adapt=0"])
def test_intra_refresh_gives_each_frame_from_any_start(tmp_path, more):
    source = dataset(tmp_path / "in", 3, [12, 9, 79], per_file=3)
    noise = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8).repeat(4, 0)
    pictures = [np.roll(noise.repeat(4, 1), number, 1) for number in range(100)]
    frames = [av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in pictures]
    options = {"x264-params": f"keyint=5:intra-refresh=1:scenecut=0:threads=1:{more}"}
    encode(videos(source)[0], frames, "libx264", "yuv420p", options)
    assert_shown(source, expected := decoded(videos(source)[0]))
    data = Dataset(source, cache_bytes=0)
    for row in range(79):  # Decoding from frame 80 alone gives wrong pictures, with no error.
        np.testing.assert_array_equal(data.read(2, row, row + 1)[CAMERA][0], expected[21 + row])
    assert next(SequenceLoader(data, 8, 2, seed=0))[CAMERA].any() and collector.verify(source).ok
    report = collector.convert(source, tmp_path / "again", codecs="keep")
    assert ("(intra refresh)" if more == "bframes=0" else "(B-frames)") in str(report)
