"""`clip`, against the plain way: cutting the arrays and writing them to another folder."""

import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import robot_data
from foreign_data import save_h5
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import SAMPLERS, assert_same_batches, episode, fill, take
from toys import assert_same

import collector
from collector import Dataset, SequenceLoader

WINDOWS = [
    {"length": 2},
    {"length": 4, "pad": True},
    {"offsets": {"observ": [-1, 0], "action": [1, 2, 3]}, "pad": "edge"},
    {"length": 2, "frame_skip": 2, "pad": True},
]


def cut_by_hand(arrays, start, stop):
    cut = {name: values[start:stop].copy() for name, values in arrays.items()}
    cut["action"][0] = cut["reward"][0] = 0
    return {name: values for name, values in cut.items() if not name.startswith("is_")}


def copy_by_hand(folder, data, ranges, clips):
    """`ranges` has a list or None for each episode. The copy gets the ids of `clips`."""
    origins = iter([{"id": record.id, "created": record.created} for record in clips.records])
    with collector.Writer(folder, "npz") as writer:
        for arrays, record, listed in zip(data, data.records, ranges, strict=True):
            for start, stop in [(0, record.steps + 1)] if listed is None else sorted(listed):
                ended = record.terminated and stop == record.steps + 1
                writer.write(cut_by_hand(arrays, start, stop), terminated=ended, **next(origins))
    assert next(origins, None) is None
    return Dataset(folder)


def assert_same_episodes(found, expected):
    assert len(found) == len(expected)
    others = {record.id: record for record in expected.records}
    for one, other in ((record, others[record.id]) for record in found.records):
        assert_same(found[one.id], expected[one.id])
        assert one.steps == other.steps
        assert bool(one.terminated) == bool(other.terminated)
        assert one.total_reward == pytest.approx(other.total_reward)


def tagged(path, ranges, **options):
    ids = [record.id for record in Dataset(path).records]
    tags = {key: {"keep": r} for key, r in zip(ids, ranges, strict=True) if r is not None}
    collector.tag(path, tags, **options)
    return Dataset(path, **options)


def write_in_parts(folder, sizes, format):
    with collector.StepWriter(folder, format, alignment="into") as writer:
        for mark, rows in enumerate(sizes):
            arrays = episode(rows, mark, pixels=True)
            for row in range(rows):
                flags = {"is_first": row == 0, "terminated": row == rows - 1}
                writer.add({name: values[row] for name, values in arrays.items()} | flags)
                if row % 5 == 4:
                    writer.flush(partial=True)


@st.composite
def sizes_and_ranges(draw):
    sizes, ranges = draw(st.lists(st.integers(2, 14), min_size=1, max_size=4)), []
    for rows in sizes:
        one = st.integers(0, rows - 2).flatmap(
            lambda start, rows=rows: st.tuples(st.just(start), st.integers(start + 2, rows))
        )
        ranges.append(draw(st.none() | st.lists(one, max_size=3, unique=True)))
    return [*sizes, 9], [*ranges, [(1, 8)]]


@settings(max_examples=40)
@given(
    sizes_and_ranges(),
    st.sampled_from(["npz", "hdf5", "parquet"]),
    st.booleans(),
    st.sampled_from(SAMPLERS),
    st.sampled_from(WINDOWS),
)
@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_clipped_view_equals_a_cut_copy(drawn, format, in_parts, sampler, window):
    sizes, ranges = drawn
    window = {"length": 3} if sampler == "stream" else window
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "data")
        if in_parts:
            write_in_parts(folder, sizes, format)
        else:
            fill(folder, sizes, pixels=True, format=format)
        collector.add_layer(folder, "more", lambda rows: {"twice": rows["observ"] * 2})
        tagged(folder, ranges)
        data = Dataset(folder, layers=["more"])
        clips = data.clip("keep")
        expected = copy_by_hand(Path(temporary, "copy"), data, ranges, clips)
        assert_same_episodes(clips, expected)
        assert_same_episodes(pickle.loads(pickle.dumps(clips)), expected)
        for name, found in clips.statistics().items():
            np.testing.assert_allclose(found.mean, expected.statistics()[name].mean, 1e-6)
        options = {"sampler": sampler, "seed": 3, **window}
        with (
            SequenceLoader(clips, 3, **options) as one,
            SequenceLoader(expected, 3, **options) as b,
        ):
            wanted = take(b, 6)
            found = [{name: batch[name] for name in wanted[0]} for batch in take(one, 6)]
        assert_same_batches(found, wanted)


def test_an_epoch_gives_every_window_of_every_clip_once(tmp_path):
    clips = tagged(fill(tmp_path, [10, 8, 6]), [[[1, 4], [6, 10]], [], None]).clip("keep")
    loader = SequenceLoader(clips, 4, 3, sampler="epoch")
    starts = sorted(tuple(row) for batch in loader for row in batch["observ"][:, 0].tolist())
    assert starts == [(0, 1), (0, 6), (0, 7), (2, 0), (2, 1), (2, 2), (2, 3)]


def test_a_clip_has_its_episodes_metadata_and_stays_on_its_side_of_a_split(tmp_path):
    data = tagged(fill(tmp_path, [12] * 20), [[[0, 4], [5, 12, "pour"]]] * 20)
    collector.tag(data, ["e0"], operator="a")
    clips = data.clip("keep")
    first, second = clips.records[:2]
    assert (first.group, second.group, second.metadata["operator"]) == ("e0", "e0", "a")
    assert second.metadata["subtask"] == "pour" and "subtask" not in first.metadata
    assert (first.terminated, second.terminated) == (False, True)
    assert len({record.id for record in clips.records}) == 40
    train, test = ({r.group for r in side.records} for side in clips.split(0.4))
    assert train and test and not train & test
    assert_same(clips[second.id], clips[1])


def test_a_tag_a_column_and_a_function_give_the_same_clips(tmp_path):
    ranges = [[[2, 5], [7, 10]], [[0, 3]]]
    data = tagged(fill(tmp_path, [10, 6]), ranges)

    def moving(rows, record):
        row, listed = rows["observ"][:, 1], ranges[int(record.id[1:])]
        return {"moving": np.any([(low <= row) & (row < high) for low, high in listed], 0)}

    collector.add_layer(data, "motion", moving)
    data = Dataset(data, layers=["motion"])
    for other in (data.clip("moving"), data.clip(lambda record: ranges[int(record.id[1:])])):
        assert_same_episodes(other, data.clip("keep"))


def test_a_clip_of_a_clip_counts_its_own_rows(tmp_path):
    data = Dataset(fill(tmp_path, [12]))
    twice = data.clip(lambda record: [[3, 11]]).clip(lambda record: [[2, 6]])
    assert_same_episodes(twice, data.clip(lambda record: [[5, 9]]))


@pytest.mark.parametrize(
    ("ranges", "error", "words"),
    [
        ([[4, 11]], collector.OutOfRangeError, r"episode e0 has the range \[4, 11\].* 10 rows"),
        ([[-1, 3]], collector.OutOfRangeError, r"episode e0 has the range \[-1, 3\]"),
        ([[5, 3]], collector.OutOfRangeError, "start <= stop"),
        ([[0.5, 3]], collector.UsageError, "must be a list of ranges"),
        ("yes", collector.UsageError, "must be a list of ranges"),
    ],
)
def test_a_wrong_range_is_refused_with_its_episode(tmp_path, ranges, error, words):
    with pytest.raises(error, match=words):
        tagged(fill(tmp_path, [10]), [ranges]).clip("keep")


def test_a_misspelt_name_is_refused_and_a_single_row_is_counted(tmp_path):
    data = tagged(fill(tmp_path, [10]), [[[0, 1], [2, 5]]])
    with pytest.raises(collector.UsageError, match="the tag 'kep'"):
        data.clip("kep")
    with pytest.raises(collector.SchemaError, match="one bool a row"):
        data.clip("reward")
    with pytest.warns(collector.CollectorWarning, match="Leaving out 1 range "):
        assert len(data.clip("keep")) == 1


def test_clips_follow_new_tags_new_episodes_and_compaction(tmp_path):
    clips = tagged(fill(tmp_path, [10, 10], apart=True), [[[1, 5]], None]).clip("keep")
    fill(tmp_path, [6], first=2)
    collector.tag(tmp_path, {"e1": {"keep": [[4, 7]]}})
    collector.compact(tmp_path)
    assert clips.records[0].total_reward == (2 + 3 + 4) / 2
    assert clips[0]["observ"][:, 1].tolist() == [1, 2, 3, 4]
    clips.refresh()
    assert [e["observ"][0].tolist() for e in clips] == [[0, 1], [1, 4], [2, 0]]


@pytest.mark.parametrize("codec", ["h264", "jpeg"])
def test_clips_of_encoded_frames_convert_without_another_encoding(tmp_path, codec):
    pytest.importorskip("av" if codec == "h264" else "simplejpeg")
    with collector.Writer(tmp_path / "data", "parquet", codecs={"image": codec}) as writer:
        for mark in range(2):
            frames = np.stack([robot_data.picture(40 * mark + row) for row in range(40)])
            writer.write(episode(40, mark) | {"image": frames})
    ranges = [[[3, 17], [21, 40]], [[0, 9]]]
    data = tagged(tmp_path / "data", ranges)
    clips = data.clip("keep")
    expected = copy_by_hand(tmp_path / "expected", data, ranges, clips)
    assert_same_episodes(clips, expected)
    collector.convert(clips, tmp_path / "copy", "hdf5")
    assert_same_episodes(Dataset(tmp_path / "copy"), expected)
    assert collector.verify(tmp_path / "copy").ok


def flat_hdf5(folder):
    rows = np.arange(30, dtype=np.float32)
    arrays = {"observations": rows[:, None], "actions": -rows[:, None], "rewards": rows}
    folder.mkdir()
    save_h5(folder / "data.hdf5", arrays | {"terminals": rows % 10 == 9, "timeouts": rows < 0})
    return folder / "data.hdf5"


@pytest.mark.parametrize("make", [flat_hdf5, robot_data.dataset])
def test_another_librarys_dataset_is_clipped_in_place(tmp_path, make):
    ranges = [[[1, 4], [4, 7]], None, [[2, 5]]]
    data = tagged(make(tmp_path / "theirs"), ranges, sidecar=tmp_path / "side")
    clips, cuts = data.clip("keep"), [(0, 1, 4), (0, 4, 7), (1, 0, None), (2, 2, 5)]
    for found, (at, start, stop) in zip(clips, cuts, strict=True):
        expected = cut_by_hand(data[at], start, stop)
        for name in expected.keys() - {"info/timestamp", "info/task", "info/task_index"}:
            np.testing.assert_array_equal(found[name], expected[name], name)
    for batch in itertools.islice(SequenceLoader(clips, 8, 3), 3):
        assert not batch["action"][batch["is_first"]].any()
    collector.convert(clips, tmp_path / "copy", "parquet")
    assert_same_episodes(Dataset(tmp_path / "copy"), clips)
