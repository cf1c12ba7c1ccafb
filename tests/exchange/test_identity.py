"""An imported episode's id follows its content, and so do its tags, layers and side of a split."""

import io
import pickle
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from robot_data import CAMERA, STATE, dataset, rows_of, shown, videos, write_video

import collector
from collector import Dataset, UsageError
from collector.cli.main import main
from collector.formats.containers import arrow_digests


def ids(data):
    return [record.id for record in (data if isinstance(data, Dataset) else Dataset(data)).records]


def flat(path, marks, rows=3, pixels=None):
    """D4RL's layout, with an episode for each mark."""
    count = len(marks) * rows
    with h5py.File(path, "w") as file:
        file["observations/state"] = np.repeat(marks, rows).astype("f4")[:, None]
        if pixels is not None:
            file["observations/image"] = pixels
        file["actions"], file["rewards"] = np.arange(count) % rows, np.ones(count)
        file["terminals"] = np.arange(count) % rows == rows - 1
    return path


def imported(source, name, **options):
    collector.convert(source, source.with_name(name), "parquet", **options)
    return Dataset(source.with_name(name))


def robot(root, marks, version=2, encoding="h264", frames=0):
    """An episode for each mark, which decides all that it holds, wherever it stands."""

    def change(number, rows):
        own = rows_of(marks[number], 5, 0)
        rows |= {name: own[name] for name in (STATE, "action", "next.truncated")}

    shutil.rmtree(root, ignore_errors=True)
    dataset(root, version, [5] * len(marks), encoding, change, per_file=1)
    for video, mark in zip(videos(root), marks, strict=False):
        write_video(video, range(frames + 5 * mark, frames + 5 * mark + 5), encoding)
    return root


def marks_of(data):
    return [int(data.read(at, 0, 1, [STATE])[STATE][0, 0]) for at in range(len(data))]


def bad(source, sidecar):
    return marks_of(Dataset(source, sidecar=sidecar).filter(lambda r: r.metadata.get("bad")))


def test_an_id_depends_on_no_other_episode_and_on_no_selection(tmp_path):
    whole = ids(imported(flat(tmp_path / "a.h5", [1, 2, 3]), "a"))
    assert ids(imported(flat(tmp_path / "b.h5", [3, 1]), "b")) == [whole[2], whole[0]]
    assert ids(imported(tmp_path / "a.h5", "c", rename={"state": "s"}, ids=whole[1:])) == whole[1:]
    assert sorted(ids([tmp_path / "a", tmp_path / "b"])) == sorted(whole)
    assert collector.convert([tmp_path / "a", tmp_path / "b.h5"], tmp_path / "d").episodes == 3


@pytest.mark.parametrize("rows", [3, 400])
def test_one_pixel_in_the_last_row_makes_another_episode_of_the_same_group(tmp_path, rows):
    pixels = np.random.default_rng(0).integers(0, 255, (rows, 128, 128, 3), np.uint8)
    one = imported(flat(tmp_path / "a.h5", [1], rows, pixels), "a")
    assert np.array_equal(one[0]["image"][:-1], pixels)
    pixels[-1, -1, -1] += 1
    other = imported(flat(tmp_path / "b.h5", [1], rows, pixels), "b", columns=["state"])
    assert ids(one) != ids(other) and one.records[0].group == other.records[0].group


def test_jpeg_files_count_for_the_id(tmp_path):
    for level in (10, 200):
        Image.new("RGB", (16, 16), (level,) * 3).save(jpeg := io.BytesIO(), "JPEG")
        with h5py.File(tmp_path / f"{level}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.ones((3, 2))
            file["observations/images/top"] = np.tile(np.frombuffer(jpeg.getvalue(), "u1"), (3, 1))
    assert collector.convert(sorted(tmp_path.iterdir()), tmp_path / "both").episodes == 2


def test_equal_episodes_stay_apart_however_the_work_is_shared_out(tmp_path, threaded):
    source = flat(tmp_path / "a.h5", [1, 2, 1, 3, 1, 2])
    collector.convert(source, tmp_path / "serial", "npz")
    shared = imported(source, "shared")
    assert len(set(ids(shared))) == 6 and ids(shared) == ids(tmp_path / "serial")
    assert len({record.group for record in shared.records}) == 3
    assert collector.convert(source, tmp_path / "shared", append=True).present == 6


@pytest.mark.parametrize("version", [2, 3])
def test_a_dataset_its_import_and_a_subset_count_once(tmp_path, version):
    source, subset = robot(tmp_path / "a", [1, 2, 1], version), robot(tmp_path / "b", [2, 4])
    copy = imported(source, "copy", codecs="keep")
    assert ids(copy) == ids(source) == ids(imported(source, "blind", videos=False))
    assert len(set(ids(copy))) == 3
    for order in (1, -1):
        both = Dataset([source, tmp_path / "copy", subset][::order])
        assert sorted(marks_of(both)) == [1, 1, 2, 4] and both.refresh() == 0


def test_a_recoloured_copy_has_its_own_ids_and_layers_and_the_same_sides(tmp_path):
    both = [robot(tmp_path / "night", range(8)), robot(tmp_path / "day", range(8), frames=900)]
    assert collector.convert(both, tmp_path / "merged", codecs="keep").episodes == 16

    def light(rows):
        return {"light": rows[CAMERA].mean((1, 2, 3))}

    collector.add_layer(Dataset(both, sidecar=tmp_path / "side"), "light", light)
    data = Dataset(both, sidecar=tmp_path / "side", layers=["light"])
    assert len(data) == 16 and all((own["light"] == light(own)["light"]).all() for own in data)
    train, test = map(marks_of, data.split(count=4))
    assert len(test) == 4 and not set(train) & set(test)


@pytest.mark.parametrize("version", [2, 3])
def test_deleting_and_reordering_episodes_moves_no_tag_layer_or_side(tmp_path, version):
    source, side = robot(tmp_path / "a", range(10), version), tmp_path / "side"
    collector.tag(source, ids(source)[3:6], bad=True, sidecar=side)
    collector.add_layer(source, "x", lambda rows: {"x": rows[STATE]}, reads=[STATE], sidecar=side)
    held_out = set(marks_of(Dataset(source).split(0.5)[1]))
    left = [9, 8, 5, 4, 2, 1, 7]
    robot(source, left, version)
    data = Dataset(source, sidecar=side, layers=["x"])
    assert bad(source, side) == [5, 4] and marks_of(data) == left
    assert all(np.array_equal(own["x"], own[STATE]) for own in data)
    assert set(marks_of(data.split(0.5)[1])) == held_out & set(left)


def test_tags_follow_a_video_that_was_encoded_again_and_stay_after_more_tagging(tmp_path):
    source, side = robot(tmp_path / "a", [0, 1, 2]), tmp_path / "side"
    collector.tag(source, ids(source)[1:2], bad=True, sidecar=side)
    before = ids(source)
    robot(source, [1, 2], encoding="mpeg4")
    assert not set(before) & set(ids(source)) and bad(source, side) == [1]
    collector.tag(source, ids(source)[1:], bad=True, sidecar=side)
    assert bad(robot(source, [2, 1], encoding="b-frames"), side) == [2, 1]
    shutil.rmtree(source / "videos")
    states = Dataset(source, sidecar=side, columns=[STATE])
    assert [record.metadata["bad"] for record in states.records] == [True, True]


def test_tags_follow_an_episode_that_got_another_column(tmp_path):
    source, side = robot(tmp_path / "a", [0, 1, 2], encoding=None), tmp_path / "side"
    collector.tag(source, ids(source)[1:2], bad=True, sidecar=side)
    for file in source.glob("data/*/*"):
        pq.write_table(pq.read_table(file).append_column("observation.new", [np.ones(5)]), file)
    assert bad(source, side) == [1]


def test_a_tag_does_not_pass_to_a_copy_that_was_there_all_along(tmp_path):
    source, side = robot(tmp_path / "a", [1, 1]), tmp_path / "side"
    write_video(videos(source)[1], range(900, 905))
    collector.tag(source, ids(source)[:1], bad=True, sidecar=side)
    assert bad(robot(source, [1], frames=895), side) == []


@pytest.mark.parametrize("answer, tagged", [("same", [1]), ("other", [])])
def test_opening_stops_where_a_match_is_not_certain(tmp_path, answer, tagged):
    source, side = robot(tmp_path / "a", [0, 1]), tmp_path / "side"
    collector.tag(source, ids(source)[1:], bad=True, sidecar=side)
    elsewhere = robot(tmp_path / "b", [0, 1], encoding="mpeg4")
    with pytest.raises(UsageError, match="--changed same"):
        Dataset(elsewhere, sidecar=side)
    assert main(["tag", str(elsewhere), "--sidecar", str(side), "--changed", answer]) == 0
    assert bad(elsewhere, side) == tagged and bad(source, side) == [1]


def test_opening_stops_when_one_of_two_equal_episodes_with_unlike_tags_has_gone(tmp_path):
    source, side = robot(tmp_path / "a", [1, 1], encoding=None), tmp_path / "side"
    collector.tag(source, ids(source)[1:], bad=True, sidecar=side)
    with pytest.raises(UsageError, match="match_tags"):
        Dataset(robot(source, [1], encoding=None), sidecar=side)
    assert collector.match_tags(source, same=True, sidecar=side) == 1
    assert bad(source, side) == [1]


def test_digests_depend_on_values_and_not_on_how_a_file_holds_them(tmp_path, monkeypatch):
    def digests(table, **options):
        pq.write_table(table, tmp_path / "a.parquet", **options)
        with pq.ParquetFile(tmp_path / "a.parquet") as reader:
            tables = arrow_digests.batches(reader, names := table.column_names)
            return arrow_digests.range_digests(tables, names, [(0, 30), (30, 50)], {})

    rows = np.arange(100.0).reshape(50, 2)
    columns = {"text": [str(n) for n in range(50)], "some": [None, True] * 25}
    columns["image"] = [{"bytes": bytes([n]), "path": str(n)} for n in range(50)]
    usual = digests(pa.table(columns | {"vector": list(rows)}))
    monkeypatch.setattr(arrow_digests, "_BATCH_BYTES", 300)
    fixed = pa.FixedSizeListArray.from_arrays(rows.ravel(), 2)
    assert digests(pa.table(columns | {"vector": fixed}), row_group_size=20) == usual
    for name, value in (("text", "x"), ("some", False), ("image", {"bytes": b"x", "path": ""})):
        changed = digests(pa.table(columns | {name: [*columns[name][:-1], value]}))
        at = list(columns).index(name)
        assert changed[at][0] == usual[at][0] and changed[at][1] != usual[at][1]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("read_before", [[STATE], [CAMERA], []])
def test_a_dataset_that_is_edited_while_open_pairs_no_rows_with_other_frames(
    tmp_path, version, read_before
):
    source = robot(tmp_path / "a", [1, 2, 3], version)
    data = Dataset(source, cache_bytes=0)
    loader, pickled = collector.SequenceLoader(data, 16, 2, prefetch=0), pickle.dumps(data)
    for at in range(3):
        data.read(at, columns=read_before)
    robot(source, [2, 3], version)
    for use in (lambda: data[0], lambda: next(loader), lambda: pickle.loads(pickled)):
        with pytest.raises(collector.NotFoundError):
            use()
    data.refresh()
    assert [(own[STATE][0, 0], shown(own[CAMERA][:1])) for own in data] == [(2, [10]), (3, [15])]


def test_a_loader_goes_on_when_only_a_video_is_written_again(tmp_path):
    source = robot(tmp_path / "a", [1], 3)
    with collector.SequenceLoader(Dataset(source, cache_bytes=0), 1, 6, prefetch=0) as loader:
        next(loader)
        write_video(videos(source)[0], range(5, 20), "mpeg4")
        assert shown(next(loader)[CAMERA][0]) == [5, 6, 7, 8, 9, 9]
