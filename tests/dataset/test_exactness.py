"""One content for each id, fillers in row 0, widening infos, and metadata that is read-only."""

import copy
import json
import pickle
import shutil
from datetime import datetime

import gymnasium
import numpy as np
import pytest
from toys import assert_same, make_episode

import collector
from collector.cli.main import main

WHEN = datetime(2026, 1, 1)


def write(folder, format, episode, **record):
    with collector.Writer(folder, format) as writer:
        return writer.write(episode, **record)


def changed(column):
    episode = make_episode()
    episode[column][5] += 1
    return episode


@pytest.mark.parametrize(
    ("episode", "record", "cause"),
    [
        (changed("reward"), {}, "values in column 'reward'"),
        (changed("image"), {}, "values in column 'image'"),
        (make_episode(), {"metadata": {"a": 1}}, "metadata"),
        (make_episode(), {"seed": 3}, "seed"),
        (make_episode(), {"created": WHEN}, "created"),
        (make_episode(), {"terminated": True}, "terminated"),
        ({k: v[:8] for k, v in make_episode().items()}, {}, "length"),
        (make_episode() | {"info/x": np.ones(10)}, {}, "columns"),
    ],
)
def test_a_writer_refuses_other_content_under_a_stored_id(tmp_path, episode, record, cause):
    write(tmp_path, "parquet", make_episode(), id="a")
    with pytest.raises(collector.SchemaError, match=f"episode a, which differs in its {cause}"):
        write(tmp_path, "parquet", episode, id="a", **record)
    assert_same(*collector.Dataset(tmp_path), make_episode())


def test_the_same_content_again_writes_nothing(tmp_path, format):
    with collector.Writer(tmp_path, format, flush_seconds=60) as writer:
        first = writer.write(make_episode(), id="a")
        assert writer.write(make_episode(), id="a") == first
        with pytest.raises(collector.SchemaError, match="differs"):
            writer.write(changed("reward"), id="a")
    assert write(tmp_path, format, make_episode(), id="a") == first
    assert len(list(tmp_path.iterdir())) == 1


def test_an_unfinished_episode_is_completed_under_its_id(tmp_path):
    def failing():
        yield make_episode()
        raise RuntimeError

    with collector.Writer(tmp_path, "hdf5", part_bytes=10_000) as writer:
        with pytest.raises(RuntimeError):
            writer.write_parts(failing(), id="a")
        writer.write(make_episode(), id="a")
    assert_same(*collector.Dataset(tmp_path), make_episode())
    assert collector.verify(tmp_path).ok


@pytest.mark.parametrize("column", ["image", "reward"])
def test_two_contents_are_reported_kept_and_mended(tmp_path, column):
    folder, other = tmp_path / "data", tmp_path / "other"
    write(folder, "parquet", make_episode(), id="a", created=WHEN)
    for mark in (1, 2):
        write(folder, "parquet", make_episode(mark=mark))
    write(other, "parquet", changed(column), id="a", created=WHEN)
    (intruder,) = other.iterdir()
    shutil.copy(intruder, folder)

    (problem,) = collector.verify(folder).problems
    assert intruder.name in problem.message and "episode a" in problem.message
    with pytest.warns(collector.CollectorWarning, match="not joined"):
        assert collector.compact(folder).shards_after == 3
    assert main(["prune", str(folder), "--id", "a", "--shard", intruder.name, "--yes"]) == 0
    data = collector.Dataset(folder)
    assert len(data) == 3 and collector.verify(folder).ok
    assert_same(data[0], make_episode())


def test_npz_writers_that_race_for_an_id_overwrite_nothing(tmp_path):
    one, other = (collector.Writer(tmp_path, flush_seconds=60) for _ in range(2))
    other._publisher.submit, submit = (held := []).append, other._publisher.submit
    other.write(changed("image"), id="a", created=WHEN)
    with one:
        one.write(make_episode(), id="a", created=WHEN)
    with other:
        submit(*held)
    assert "different values" in str(collector.verify(tmp_path))


@pytest.mark.parametrize(
    "filled",
    [
        {"action": [np.nan, 1, 2], "reward": [np.nan, 0.5, 1.0], "is_terminal": [np.nan, 0, 1]},
        {"action": [None, 1, 2], "reward": [None, 0.5, 1.0], "is_terminal": [None, False, True]},
        {"action": [1, 2], "reward": [0.5, 1.0], "is_terminal": [False, True]},
        {"action": [-1, 1, 2], "reward": [0, 0.5, 1.0], "is_terminal": [False, False, True]},
    ],
)
def test_other_agents_fillers_in_row_0_become_zeros(tmp_path, filled):
    with collector.Writer(tmp_path, action_space=gymnasium.spaces.Discrete(3)) as writer:
        assert writer.write({"observ": [7, 8, 9], **filled}).terminated
    expected = {"observ": np.int64([7, 8, 9]), "action": np.int64([0, 1, 2])}
    assert_same(*collector.Dataset(tmp_path), expected | {"reward": np.float32([0, 0.5, 1])})


def test_a_value_in_row_0_that_may_be_real_is_refused(tmp_path):
    with (
        collector.Writer(tmp_path, action_space=gymnasium.spaces.Box(-1, 1, ())) as writer,
        pytest.raises(collector.SchemaError, match="Row 0 of column 'action'"),
    ):
        writer.write({"observ": [7, 8], "action": [5.0, 1.0], "reward": [np.nan, 1.0]})


def test_an_info_reads_in_the_widest_dtype_of_its_shards(tmp_path, format):
    for cost in ([0, 1, 2], [0, 0.5, 1.5], [False, True, True]):
        write(tmp_path, format, make_episode(3) | {"info/cost": cost})
    expected = np.array([[0, 1, 2], [0, 0.5, 1.5], [0, 1, 1]])
    found = np.stack([episode["info/cost"] for episode in collector.Dataset(tmp_path)])
    np.testing.assert_array_equal(found, expected, strict=True)
    epoch = collector.samplers.Epoch(shuffle=False)
    batch = next(collector.SequenceLoader(tmp_path, 3, 3, sampler=epoch))
    np.testing.assert_array_equal(batch["info/cost"], expected, strict=True)

    write(tmp_path, format, make_episode(3) | {"info/cost": [0, 1, 2**60 + 1]})
    with pytest.raises(collector.SchemaError, match="'info/cost' holds integers that float64"):
        collector.Dataset(tmp_path)[3]


def test_changing_metadata_raises_and_copies_are_plain(tmp_path):
    metadata = write(tmp_path, "npz", make_episode(), metadata={"a": {"b": [1]}}).metadata
    for change in (metadata.update, metadata["a"].clear, metadata["a"]["b"].pop):
        with pytest.raises(collector.UsageError, match=r"collector\.tag"):
            change()
    for copied in (copy.deepcopy(metadata), pickle.loads(pickle.dumps(metadata))):
        copied["a"]["b"].append(2)
    assert json.dumps(metadata) == '{"a": {"b": [1]}}'


def test_info_warns_of_returns_that_are_not_finite(tmp_path, capsys):
    write(tmp_path, "npz", make_episode(2) | {"reward": [0, np.inf]}, id="odd")
    with pytest.warns(collector.CollectorWarning, match="1 episode, such as odd"):
        collector.Dataset(tmp_path)._repr_html_()
