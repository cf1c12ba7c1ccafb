"""Folders of videos, beside what PyAV decodes of them."""

import json
import pickle
import shutil
from fractions import Fraction

import numpy as np
import pytest
from robot_data import decoded, picture, shown, write_video

import collector
from collector import Dataset, SequenceLoader
from collector.cli.main import main
from collector.dataset.dataset import view_of

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("ignore:.*Key frames are over")
B_FRAMES = {"g": "40", "x264-params": "b-adapt=0:bframes=3:scenecut=0"}
KINDS = {
    "long.mp4": ("libx264", {"g": "250", "bf": "0"}),
    "b-frames.mov": ("libx264", B_FRAMES),
    "b-frames.mkv": ("libx264", B_FRAMES),
    "plain.MKV": ("libx264", {"g": "4", "bf": "0"}),
    "vp9.webm": ("libvpx-vp9", {"g": "30", "cpu-used": "8"}),
    "vp8.webm": ("libvpx", {"g": "30", "cpu-used": "8"}),
}


def encode(path, codec, options, times):
    """`times` are in milliseconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=30, options=options)
        stream.width, stream.height, stream.pix_fmt = 128, 64, "yuv420p"
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def play(folder, tables, frames=6):
    folder.mkdir(exist_ok=True)
    for number, (name, text) in enumerate(tables.items()):
        write_video(
            folder / f"{name.partition('.')[0]}.mp4",
            range(10 * number, 10 * number + frames),
            fps=10,
        )
        (folder / name).write_text(text)
    return folder


def moves(rows, separator=","):
    return "\n".join(separator.join(map(str, row)) for row in [("dx", "dy"), *rows])


@pytest.mark.parametrize("name", KINDS)
def test_frames_at_a_variable_rate_equal_those_of_pyav(tmp_path, name):
    (folder := tmp_path / "clips").mkdir()
    encode(folder / name, *KINDS[name], np.cumsum([0, *[20, 33, 70] * 23]).tolist())
    expected, data = decoded(folder / name), Dataset(folder, cache_bytes=0)
    np.testing.assert_array_equal(data[0]["image"], expected)
    assert data.records[0].metadata["file"] == name and "action" not in data.schema
    with SequenceLoader(
        pickle.loads(pickle.dumps(data)), 16, 3, frame_skip=2, indices=True
    ) as loader:
        batch = next(loader)
    np.testing.assert_array_equal(batch["image"], expected[batch["step"]])
    report = collector.convert(folder, tmp_path / "copy", "parquet", codecs="keep")
    copy, is_kept = Dataset(tmp_path / "copy"), name in ("long.mp4", "plain.MKV")
    np.testing.assert_array_equal(copy[data.records[0].id]["image"], expected)
    assert bool(view_of(copy).episode(0).frames(copy.schema["image"])) == is_kept
    assert ("cannot be kept" in str(report)) != is_kept
    assert collector.verify(folder).ok


def test_opening_and_ids_decode_nothing_and_each_video_is_a_group(tmp_path, monkeypatch):
    for number in range(12):
        write_video(tmp_path / f"clip{number}.mp4", range(number, number + 5))
    shutil.copy(tmp_path / "clip0.mp4", tmp_path / "copy.mp4")
    monkeypatch.setattr("collector.formats.frames.decode.VideoDecoder.frames", None)
    data = Dataset(tmp_path)
    assert [r.metadata["file"] for r in data.records[9:11]] == ["clip9.mp4", "clip10.mp4"]
    assert len({r.id for r in data.records}) == 13 and len({r.group for r in data.records}) == 12
    assert data.card["fps"] == 30 and data.steps == 13 * 4


@pytest.mark.filterwarnings("default")
def test_long_groups_and_unlike_rates_and_sizes_say_what_to_do(tmp_path):
    encode(tmp_path / "a.mp4", *KINDS["long.mp4"], range(0, 2000, 40))
    write_video(tmp_path / "b.mp4", range(5), fps=10)
    with pytest.warns(collector.CollectorWarning, match="Rates differ.*--codec image=h264"):
        data = Dataset(tmp_path, resize={"image": (32, 64)})
    assert next(SequenceLoader(data, 4, 2))["image"].shape == (4, 2, 32, 64, 3)


def test_tables_as_people_save_them_give_the_actions(tmp_path):
    lines = [json.dumps({"dx": t, "dy": 0.5}) for t in range(1, 7)]
    whole_numbers = moves([(t, 2) for t in range(1, 7)], ";")
    folder = play(tmp_path / "play", {"a.CSV": whole_numbers + "\n\n", "b.jsonl": "\n".join(lines)})
    options = {"alignment": "from", "mapping": {"action": ["dx", "dy"]}}
    data = Dataset(folder, **options)
    assert data[0]["action"].tolist() == [[0, 0], *[[t, 2] for t in range(1, 7)]]
    assert data[1]["action"][1].tolist() == [1, 0.5]
    assert shown(data[1]["image"]) == [10, 11, 12, 13, 14, 15, 15]
    assert data[1]["has_observation"].tolist() == [True] * 6 + [False]
    words = ["--alignment", "from", "--map", "action=dx,dy", "--codec", "keep"]
    assert main(["convert", str(folder), str(tmp_path / "copy"), *words]) == 0
    for record, rows in zip(data.records, data, strict=True):
        for name, values in Dataset(tmp_path / "copy")[record.id].items():
            np.testing.assert_array_equal(values, rows[name], name, strict=True)
    with pytest.raises(
        collector.CollectorError, match="a.CSV does not say how its actions line up"
    ):
        Dataset(folder, mapping=options["mapping"])


@pytest.mark.parametrize("above", ["", "Level 1, easy\n\n"])
def test_a_table_may_have_the_actions_alone(tmp_path, above):
    play(tmp_path, {"a.csv": above + "Action\n2\n0\n1\n"}, frames=3)
    assert collector.Dataset(tmp_path, alignment="from")[0]["action"].tolist() == [0, 2, 0, 1]


def test_each_file_may_be_stated_to_be_an_episode(tmp_path):
    folder = play(tmp_path / "play", {"a.csv": "episode,action\n7,2\n7,0\n7,1\n"}, frames=3)
    collector.convert(folder, tmp_path / "out", alignment="from", boundaries="files")
    assert shown(Dataset(tmp_path / "out")[0]["image"]) == [0, 1, 2, 2]
    with pytest.raises(collector.CollectorError, match="--from table"):
        collector.convert(folder, tmp_path / "other", alignment="from", boundaries="flags")


@pytest.mark.parametrize(
    ("name", "values"),
    [("episode", "4455"), ("episode", "aabb"), ("is_first", "1010"), ("done", "0101")],
)
def test_a_table_of_two_episodes_beside_one_video_is_refused(tmp_path, name, values):
    play(tmp_path, {"a.csv": f"{name},action\n" + "".join(f"{v},1\n" for v in values)}, frames=4)
    with pytest.raises(collector.CollectorError, match=f"'{name}', an episode ends in row 2 of 4"):
        Dataset(tmp_path, alignment="from")
    kept = Dataset(tmp_path, alignment="from", mapping={f"info/{name}": name})
    assert f"info/{name}" in kept.schema and kept.steps == 4


def test_counts_that_differ_are_an_error_that_gives_both(tmp_path):
    folder = play(tmp_path, {"a.csv": moves([(1, 1)] * 6), "b.csv": moves([(1, 1)] * 5)})
    options = {"alignment": "from", "mapping": {"action": "d*"}}
    with pytest.raises(
        collector.CollectorError, match=r"b.csv has 5 rows, but .*b.mp4 has 6 frames"
    ):
        Dataset(folder, **options)
    with pytest.warns(collector.CollectorWarning):
        assert len(Dataset(folder, **options, on_error="skip")) == 1
    final = Dataset(folder / "b.mp4", **options | {"alignment": "from-final"})[0]
    assert shown(final["image"]) == list(range(10, 16)) and final["action"].sum() == 10
    (folder / "b.csv").unlink()
    with pytest.raises(collector.CollectorError, match="b.mp4 has no table"):
        Dataset(folder, **options)


@pytest.mark.parametrize(("header", "unit"), [("time", 1), ("Time (ms)", 1000)])
def test_a_table_with_times_may_have_its_own_rate(tmp_path, header, unit):
    rows = [f"{ms * unit / 1000},{ms},{ms},1" for ms in range(0, 520, 25)]
    folder = play(tmp_path, {"a.csv": "\n".join([f"{header},action,health,reward", *rows])})
    rows = Dataset(folder, alignment="from")[0]
    assert rows["action"].tolist() == [0, 75, 175, 275, 375, 475]
    assert rows["health"].tolist() == [0, 100, 200, 300, 400, 500]
    assert rows["reward"].tolist() == [0, 4, 4, 4, 4, 4] and shown(rows["image"]) == list(range(6))
    assert Dataset(folder, alignment="into")[0]["action"].tolist() == [0, 100, 200, 300, 400, 500]
    (folder / "a.csv").write_text("time,action\n1700000000.0,1\n1700000000.2,2")
    with pytest.raises(collector.CollectorError, match="Times must count from its first frame"):
        Dataset(folder, alignment="from")


def test_a_damaged_video_is_named_and_can_be_skipped(tmp_path):
    write_video(tmp_path / "a.mp4", range(5))
    (tmp_path / "b.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:300])
    with pytest.raises(collector.CollectorError, match=r"b\.mp4.*cut short"):
        Dataset(tmp_path)
    with pytest.warns(collector.CollectorWarning, match=r"b\.mp4"):
        assert len(Dataset(tmp_path, on_error="skip")) == 1


def test_videos_in_a_runs_folder_are_no_episodes_of_its_writer(tmp_path):
    write_video(tmp_path / "evaluation.mp4", range(5))
    with collector.Writer(tmp_path) as writer:
        assert len(writer.dataset) == 0
        writer.write({"observ": np.arange(3)})
    assert [record.steps for record in Dataset(tmp_path).records] == [2]


def test_another_packages_importer_passes_packets_through(tmp_path, monkeypatch):
    from collector import importers

    class Logs(importers.Source):
        def episodes(self, start=0, stop=None):
            frames = importers.Video(importers.SourcePath.of(tmp_path / "a.log")).rows()
            yield importers.Episode({"front": frames}, 0, self.name)

    added = importers.Importer("logs", lambda probe: False, lambda p, _: Logs(p, "logs", "none"))
    monkeypatch.setattr("collector.exchange.opening.importers", lambda: (added,))
    write_video(tmp_path / "a.mp4", range(9))
    source = (tmp_path / "a.mp4").rename(tmp_path / "a.log")
    collector.convert(source, tmp_path / "copy", source_format="logs", codecs="keep")
    data = Dataset(tmp_path / "copy")
    assert view_of(data).episode(0).frames(data.schema["front"])
    assert shown(data[0]["front"]) == list(range(9))


def test_info_gives_no_size_where_it_has_none(tmp_path, capsys):
    write_video(tmp_path / "a.mp4", range(5))
    assert main(["info", str(tmp_path)]) == 0
    assert "image" in (printed := capsys.readouterr().out) and "0 B" not in printed
