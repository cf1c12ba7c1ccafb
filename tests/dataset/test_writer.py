import contextlib
import threading
import time
from datetime import datetime, timezone

import numpy as np
import pytest
from gymnasium import spaces
from toys import assert_same, make_episode, marks

import collector
from collector import Dataset, SchemaError, UsageError, Writer
from collector.storage.local import LocalFolder
from collector.write import admission
from collector.write.draft import Draft


def test_the_record_keeps_what_was_given(tmp_path, format):
    given = {"seed": 2**80, "group": "game", "id": "my-id", "metadata": {"é": [1, {"b": None}]}}
    given["created"] = datetime(2021, 5, 23, 1, 2, 3, 4, timezone.utc)
    with Writer(tmp_path, format) as writer:
        returned = writer.write(make_episode(), truncated=True, **given)
    expected = collector.EpisodeRecord(
        steps=9, total_reward=22.5, terminated=False, truncated=True, **given
    )
    assert list(Dataset(tmp_path).records) == [returned] == [expected]


def test_an_ending_that_nobody_stated_is_unknown(tmp_path):
    with Writer(tmp_path) as writer:
        unknown = writer.write(make_episode(2))
        flagged = writer.write(make_episode(2) | {"is_terminal": [False, True]})
    assert (unknown.terminated, unknown.truncated) == (None, None)
    assert (flagged.terminated, flagged.truncated) == (True, False)


def test_the_callers_arrays_are_copied_and_left_alone(tmp_path, format):
    episode = make_episode()
    with Writer(tmp_path, format) as writer:
        writer.write(episode)
        assert_same(episode, make_episode())
        episode["image"][:] = 0
    assert_same(Dataset(tmp_path)[0], make_episode())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"observ": np.zeros((9, 2), int)}, "'observ' has 9 rows"),
        ({"action": np.ones((10, 2), np.float32)}, "Row 0 of column 'action'"),
        ({"reward": np.ones(10)}, "Row 0 of column 'reward'"),
        ({"reward": np.arange(10) * 1e300}, "'reward'"),
        ({"observ": np.zeros((10, 2), np.float32)}, "'observ' is float32"),
        ({"observ": np.zeros((10, 3), int)}, r"'observ' is int64 \(3,\)"),
        ({"extra": np.zeros(10)}, "'extra'"),
        ({"observ": np.zeros(10, complex)}, "'observ' has dtype complex"),
        ({"observ": [None] * 10}, "'observ'"),
        ({"info/x": ["a\0"] * 10}, "NUL"),
        ({"info/x": ["a", 1] * 5}, "'info/x'"),
        ({"info/x": [0.5, 2**53 + 1] * 5}, "'info/x'"),
        ({"info/x": 3}, "'info/x' is a single value"),
        ({"Step": np.zeros(10)}, "'Step' is reserved"),
        ({"observ/x": np.zeros(10)}, "nested"),
        ({"../x": np.zeros(10)}, "cannot name a column"),
        ({"is_first": np.ones(10, bool)}, "'is_first'"),
        ({"is_last": np.zeros(10, bool)}, "'is_last'"),
        ({"is_terminal": np.arange(10) == 4}, "'is_terminal'"),
    ],
)
def test_a_bad_episode_is_refused_by_column_and_costs_nothing(tmp_path, change, named):
    with Writer(tmp_path, "parquet") as writer:
        writer.write(make_episode(mark=0))
        with pytest.raises(SchemaError, match=named):
            writer.write(make_episode() | change)
        writer.write(make_episode(mark=1))
    assert marks(Dataset(tmp_path)) == [0, 1]


@pytest.mark.parametrize("rows", [0, 1])
def test_an_episode_without_a_step_is_refused(tmp_path, rows):
    with Writer(tmp_path) as writer, pytest.raises(SchemaError, match="2 rows"):
        writer.write(make_episode(rows))


@pytest.mark.parametrize(
    "options",
    [
        {"format": "zarr"},
        {"format": "npz", "compression": "zstd"},
        {"format": "hdf5", "compression": "lz4"},
        {"shard_bytes": 0},
        {"flush_seconds": -1},
        {"block_rows": 1.5},
    ],
)
def test_bad_options_are_named_before_a_folder_is_made(tmp_path, options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        Writer(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_new_writer_follows_the_folder(tmp_path, format):
    with Writer(tmp_path, format) as writer:
        writer.write(make_episode())
    with pytest.raises(UsageError, match="closed"):
        writer.write(make_episode())
    with Writer(tmp_path) as writer:
        assert writer.format == format
        with pytest.raises(SchemaError, match="'image'"):
            writer.write(make_episode(side=8))
    assert len(list(tmp_path.iterdir())) == 1


def test_optional_columns_read_as_zeros_where_they_are_absent(tmp_path, format):
    extra = {
        "value": np.ones(4),
        "info/say": np.array(["hi"] * 4),
        "has_observation": np.arange(4) < 3,
    }
    with Writer(tmp_path, format) as writer:
        writer.write(make_episode(4))
        writer.write(make_episode(4) | extra, optional=["value"])
        writer.write(make_episode(4))
    absent = {
        "value": np.zeros(4),
        "info/say": np.array([""] * 4),
        "has_observation": np.ones(4, bool),
    }
    for found, added in zip(Dataset(tmp_path), [absent, extra, absent], strict=True):
        assert_same(found, make_episode(4) | added)


def test_only_rewards_and_actions_are_rounded_unasked(tmp_path):
    episode = {name: np.array([0, 0.1]) for name in ("observ", "x", "action", "reward")}
    with Writer(tmp_path, dtypes={"x": "float16"}, action_space=spaces.Box(0, 1, ())) as writer:
        writer.write(episode)
    schema = Dataset(tmp_path).schema
    assert [schema[name].dtype for name in episode] == ["float64", "float16", "float32", "float32"]
    assert schema.action_space == spaces.Box(0, 1, ())


def test_runs_of_rows_become_one_episode(tmp_path, format):
    episode = make_episode(100)
    runs = ({k: v[start : start + 7] for k, v in episode.items()} for start in range(0, 100, 7))
    with Writer(tmp_path, format, part_bytes=100_000, shard_bytes=1) as writer:
        record = writer.write_parts(runs, terminated=True)
    data = Dataset(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
    assert list(data.records) == [record]
    assert_same(data[0], episode)
    assert [data[0][flag].nonzero()[0].tolist() for flag in ("is_first", "is_last")] == [[0], [99]]


def test_a_full_shard_is_published_without_a_flush(tmp_path, format):
    with Writer(tmp_path, format, shard_bytes=100_000, flush_seconds=999) as writer:
        for mark in range(20):
            writer.write(make_episode(mark=mark))
        deadline = time.monotonic() + 30
        while len(Dataset(tmp_path)) < 16 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(Dataset(tmp_path)) >= 16
    assert marks(Dataset(tmp_path)) == list(range(20))
    assert max(file.stat().st_size for file in tmp_path.iterdir()) < 170_000


def test_very_many_npz_files_get_a_hint(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "MANY_FILES", 3)
    with Writer(tmp_path) as writer, pytest.warns(collector.CollectorWarning, match="parquet"):
        for _ in range(4):
            writer.write(make_episode())


def test_a_dtype_for_a_column_that_never_came_is_reported(tmp_path):
    with (
        pytest.warns(collector.CollectorWarning, match="rewrad"),
        Writer(tmp_path, dtypes={"rewrad": "float64"}) as writer,
    ):
        writer.write(make_episode())


def test_the_next_shard_is_encoded_while_one_is_stored_and_a_failure_loses_neither(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("collector.write.publisher._BEHIND_BYTES", 0)
    publish, add = LocalFolder.publish, Draft.add
    storing, overlapped, calls = threading.Event(), threading.Event(), []

    def slow(folder, name, data):
        calls.append(name)
        if len(calls) == 1:
            storing.set()
            overlapped.wait(20)
            raise collector.StorageError("The disk is full.")
        publish(folder, name, data)

    def noting(draft, *groups):
        add(draft, *groups)
        if storing.is_set():
            overlapped.set()

    monkeypatch.setattr(LocalFolder, "publish", slow)
    monkeypatch.setattr(Draft, "add", noting)
    episodes = [make_episode(rows, mark) for mark, rows in enumerate([400, 5])]
    options = {"compression": "none", "shard_bytes": 50_000, "flush_seconds": 600}
    with collector.Writer(tmp_path, "parquet", **options) as writer:
        writer.write(episodes[0])
        assert storing.wait(20)
        writer.write(episodes[1])
        assert overlapped.wait(10) and not list(tmp_path.iterdir())
        with contextlib.suppress(collector.StorageError):
            writer.flush()
    assert calls[0] == calls[1] and len(calls) == 3 and collector.verify(tmp_path).ok
    for found, episode in zip(collector.Dataset(tmp_path), episodes, strict=True):
        assert_same(found, episode)
