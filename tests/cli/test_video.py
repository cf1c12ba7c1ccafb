import numpy as np
import pytest
from PIL import Image, ImageSequence
from toys import make_episode

import collector
from collector.cli.main import main


def shaded(rows, height=15, width=21):
    """Frame t has the brightness 20 + 2t."""
    image = np.broadcast_to(20 + 2 * np.arange(rows, dtype=np.uint8), (3, width, height, rows)).T
    return {"image": image, "action": np.zeros(rows), "reward": np.zeros(rows)}


@pytest.fixture
def folder(tmp_path):
    with collector.Writer(tmp_path / "data", part_bytes=20_000) as writer:
        writer.write(shaded(5), id="short")
        writer.write(shaded(100), id="long")
    return tmp_path / "data"


def video(folder, out, *words):
    return main(["video", str(folder), "--out", str(out), *words])


def test_mp4_has_every_row_in_order(folder, tmp_path):
    av = pytest.importorskip("av")
    out = tmp_path / "new" / "a.mp4"
    assert video(folder.as_uri(), out, "--episode", "1", "--fps", "12", "--scale", "1") == 0
    with av.open(out) as file:
        assert file.streams.video[0].average_rate == 12
        means = [frame.to_ndarray(format="rgb24").mean() for frame in file.decode(video=0)]
    np.testing.assert_allclose(means, 20 + 2 * np.arange(100), atol=3)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("every", [3, 20])
def test_gif_has_the_chosen_rows(folder, tmp_path, every):
    words = ["--episode", "long", "--start", "10", "--stop", "71", "--every", str(every)]
    assert video(folder, tmp_path / "a.gif", *words) == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.size == (21 * 13, 15 * 13)
        shades = [frame.convert("RGB").getpixel((0, 0))[0] for frame in ImageSequence.Iterator(gif)]
    assert shades == [20 + 2 * row for row in range(10, 71, every)]


def test_contact_sheet_spans_the_episode(folder, tmp_path, capsys):
    assert video(folder, tmp_path / "a.PNG", "--episode", "-1", "--scale", "2") == 0
    assert "40 frames" in capsys.readouterr().out
    corners = np.asarray(Image.open(tmp_path / "a.PNG"))[4::48, 4::46, 0].ravel()[:40]
    np.testing.assert_array_equal(corners, 20 + 2 * np.linspace(0, 99, 40).round())


def test_cameras_stand_side_by_side_pixel_for_pixel(tmp_path):
    episode = make_episode(rows=2) | {"wrist": make_episode(2, mark=1, side=16)["image"][..., 0]}
    with collector.Writer(tmp_path) as writer:
        writer.write(episode)
    words = ["--column", "wrist", "--column", "image", "--scale", "1", "--start", "1"]
    assert video(tmp_path, tmp_path / "a.png", *words) == 0
    sheet = np.asarray(Image.open(tmp_path / "a.png"))
    np.testing.assert_array_equal(sheet[4:36:2, 4:36:2, 1], episode["wrist"][1])
    np.testing.assert_array_equal(sheet[4:36, 40:72], episode["image"][1])


@pytest.mark.parametrize(
    "out, words, message",
    [
        ("a.avi", [], ".mp4, .gif or .png"),
        ("a.gif", ["--episode", "2"], "No episode 2"),
        ("a.gif", ["--episode", "other"], "id 'other'"),
        ("a.gif", ["--stop", "6"], "has 5 rows"),
        ("a.gif", ["--every", "0"], "--every"),
        ("a.gif", ["--fps", "nan"], "--fps"),
        ("a.gif", ["--scale", "9999"], "Lower --scale"),
        ("a.gif", ["--episode", "1", "--scale", "300"], "too many"),
        ("a.gif", ["--column", "reward"], "'reward' is float32 ()"),
        ("a.gif", ["--column", "imag"], "no column 'imag'"),
        ("taken.gif", [], "Cannot write"),
    ],
)
def test_mistakes_are_one_line_and_leave_no_file(folder, tmp_path, capsys, out, words, message):
    (tmp_path / "taken.gif").mkdir()
    assert video(folder, tmp_path / out, *words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "taken.gif"]


def test_states_alone_point_to_the_viewer(tmp_path, capsys):
    with collector.Writer(tmp_path) as writer:
        writer.write({k: v for k, v in make_episode().items() if k != "image"})
    assert video(tmp_path, tmp_path / "a.gif") == 1
    assert "collector view" in capsys.readouterr().err
