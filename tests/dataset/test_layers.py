"""Layers: computing them, reading them like any column, and what housekeeping does to them."""

import os
import pickle
import signal
import subprocess
import sys

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from tampering import block_offset, flip
from toys import assert_same, make_episode, marks

import collector
from collector.cli.main import main


def write(folder, numbers=range(4), format="parquet"):
    with collector.Writer(folder, format, part_bytes=20_000) as writer:
        for mark in numbers:
            writer.write(make_episode(8 + mark, mark), id=f"e{mark}")
    return folder


def code(rows):
    return {"code": rows["observ"] @ [100, 1]}


def sparse(rows):
    return {"reward": rows["observ"][:, 1] % 4 == 0}


def assert_coded(data, count):
    assert len(data) == count
    for episode in data:
        np.testing.assert_array_equal(episode["code"], code(episode)["code"], strict=True)


@pytest.mark.parametrize("rows", [None, 3])
def test_a_layer_is_computed_once_for_each_finished_episode(tmp_path, format, rows):
    seen, counts = [], []

    def noting(given):
        seen.append((list(given), len(given["observ"])))
        return code(given)

    options = {"reads": ["observ"], "rows": rows, "progress": lambda *n: counts.append(n)}
    report = collector.add_layer(write(tmp_path, range(2), format), "c", noting, **options)
    assert (report.computed, report.present, counts) == (2, 0, [(1, 2), (2, 2)])
    assert seen == [(["observ"], n) for n in ([3, 3, 2, 3, 3, 3] if rows else [8, 9])]
    assert "code" not in collector.Dataset(tmp_path).schema

    write(tmp_path, [2], format)
    with pytest.warns(collector.CollectorWarning, match="1 of 3 episodes.*layer 'c'"):
        data = collector.Dataset(tmp_path, layers=["c"])
    assert_coded(data, 2)
    report = collector.add_layer(tmp_path, "c", code)
    assert (report.computed, report.present, data.refresh()) == (1, 2, 1)
    assert_coded(pickle.loads(pickle.dumps(data)), 3)
    assert collector.verify(tmp_path).ok


@pytest.mark.parametrize(
    "options",
    [{"length": 4}, {"length": 5, "sampler": "stream"}, {"length": 12, "pad": "both"}],
)
@pytest.mark.parametrize("compression", [None, "none"])
def test_a_layer_is_in_every_window_beside_stored_columns(tmp_path, options, compression):
    collector.add_layer(write(tmp_path), "c", code, compression=compression)
    data = collector.Dataset(tmp_path, layers=["c"]).filter(lambda record: record.id != "e1")
    batch = next(collector.SequenceLoader(data, 16, seed=0, **options))
    np.testing.assert_array_equal(batch["code"], code(batch)["code"])
    assert data.statistics(["code"])["code"].max == 310


def test_a_layer_has_rows_of_its_own_and_follows(tmp_path):
    collector.add_layer(write(tmp_path, [0]), "c", code)
    data = collector.Dataset(tmp_path, layers=["c"], columns=["code", "observ"])
    loader = collector.SequenceLoader(data, 32, offsets={"code": [-1, 2]}, follow=0, seed=0)
    write(tmp_path, [1])
    with pytest.warns(collector.CollectorWarning, match="lack"):
        assert not next(loader)["observ"][..., 0].any()
    collector.add_layer(tmp_path, "c", code)
    batch = next(loader)
    assert batch["observ"][..., 0].any() and list(batch) == ["code", "observ"]
    np.testing.assert_array_equal(batch["code"], code(batch)["code"] + [-1, 2])


def test_new_rewards_replace_the_stored_ones_and_decode_no_frame(tmp_path):
    flip(file := next(write(tmp_path).iterdir()), block_offset(file, "image") + 20)
    collector.add_layer(tmp_path, "sparse", sparse, reads=["observ"])
    data = collector.Dataset(tmp_path, layers="sparse")
    rewards = data.read(1, columns=["reward"])["reward"]
    np.testing.assert_array_equal(rewards, np.float32([0, 0, 0, 0, 1, 0, 0, 0, 1]), strict=True)
    assert [record.total_reward for record in data.records] == [1, 2, 2, 2]
    assert data.to_arrow()["total_reward"].to_pylist() == [1, 2, 2, 2]
    assert collector.Dataset(tmp_path).records[0].total_reward == 14


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda codes: {"code": codes[1:]}, r"'code' has the shape \(9,\)"),
        (lambda codes: {"code": codes / 2}, "'code' is float64 .., but was int64"),
        (lambda codes: {"code": codes[:, None]}, r"'code' is int64 \(1,\)"),
        (lambda codes: {"other": codes}, "'code' is missing"),
        (lambda codes: codes, "a dict of arrays"),
    ],
)
def test_a_wrong_result_names_its_episode_and_column_and_keeps_the_rest(tmp_path, wrong, message):
    def function(rows):
        return wrong(code(rows)["code"]) if rows["observ"][0, 0] == 2 else code(rows)

    write(tmp_path)
    for _ in range(2):
        with pytest.raises(collector.SchemaError, match=f"episode e2.*{message}"):
            collector.add_layer(tmp_path, "c", function)
    report = collector.add_layer(tmp_path, "c", code)
    assert (report.computed, report.present) == (2, 2)


KILLED = """
import collector, os, sys
from collector.curate import layer_tasks
layer_tasks._PART_BYTES = layer_tasks._FLUSH_SECONDS = 0
def function(rows):
    if rows["observ"][0].tolist() == [2, 6]:
        os.kill(os.getpid(), 9)
    return {"code": rows["observ"] @ [100, 1] - (rows["observ"][0, 0] == 2)}
collector.add_layer(sys.argv[1], "c", function, rows=3)
"""


def test_a_killed_run_is_resumed_and_its_half_episode_replaced(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, write(tmp_path)]).returncode
        == -signal.SIGKILL
    )
    report = collector.add_layer(tmp_path, "c", code)
    assert (report.computed, report.present) == (2, 2)
    assert_coded(collector.Dataset(tmp_path, layers=["c"]), 4)
    assert collector.verify(tmp_path).ok


def test_workers_compute_a_layer_from_a_view(tmp_path):
    small = collector.Dataset(write(tmp_path), resize={"image": 4})
    collector.add_layer(
        small,
        "w",
        lambda rows: {"small": rows["image"], "pid": rows["reward"] * 0 + os.getpid()},
        workers=2,
    )
    data = collector.Dataset(tmp_path, layers=["w"])
    assert len(data) == 4 and os.getpid() not in [episode["pid"][0] for episode in data]
    np.testing.assert_array_equal(data[3]["small"], small[3]["image"])


def test_compact_and_prune_keep_layers_valid_under_a_running_loader():
    url = f"memory://{os.urandom(8).hex()}"
    collector.add_layer(write(url), "c", code)
    data = collector.Dataset(url, layers=["c"], cache_bytes=0)
    loader = collector.SequenceLoader(data, 32, 2, seed=0)
    collector.compact(url)
    collector.prune(url, ids=["e1"])
    batch = next(loader)
    np.testing.assert_array_equal(batch["code"], code(batch)["code"])
    assert_coded(data, 3)
    assert len(collector.Dataset(f"{url}/_layers/c")) == 3


def test_another_episode_under_an_old_id_does_not_get_the_old_layer(tmp_path):
    collector.add_layer(write(tmp_path, [0]), "c", code)
    next(tmp_path.glob("*.parquet")).unlink()
    with collector.Writer(tmp_path) as writer:
        writer.write(make_episode(8, 7), id="e0")
    with pytest.warns(collector.CollectorWarning, match="lack"):
        assert not len(collector.Dataset(tmp_path, layers=["c"]))
    collector.add_layer(tmp_path, "c", code)
    assert_coded(collector.Dataset(tmp_path, layers=["c"]), 1)


def test_convert_and_split_carry_layers_or_fold_the_named_ones(tmp_path, capsys):
    a, b, c, d, e = (str(tmp_path / name) for name in "abcde")
    collector.add_layer(write(a), "c", code)
    collector.add_layer(a, "sparse", sparse)
    assert main(["convert", a, b, "--layer", "sparse", "--min-return", "2"]) == 0
    assert collector.list_layers(b) == ["c"] and collector.verify(b).ok
    for found, expected in zip(
        collector.Dataset(b, layers=["c"]),
        list(collector.Dataset(a, layers=["c", "sparse"]))[1:],
        strict=True,
    ):
        assert_same(found, expected)
    collector.split(a, c, d, count=1)
    assert_coded(collector.Dataset(c, layers=["c", "sparse"]), 3)
    assert marks(collector.Dataset([c, d], layers=["c"])) == [0, 1, 2, 3]
    assert "Not carried (layers; --layer" in str(collector.convert(a, e, "planet"))
    capsys.readouterr()
    assert main(["info", a, "--layer", "c"]) == 0
    assert "code (layer c)" in (printed := capsys.readouterr().out) and "c, sparse" in printed


def test_layers_are_listed_removed_and_refused_by_name(tmp_path, capsys):
    collector.add_layer(write(tmp_path), "c", code)
    collector.add_layer(tmp_path, "d", code)
    with pytest.raises(collector.SchemaError, match="'c' and 'd' both have a column 'code'"):
        collector.Dataset(tmp_path, layers=["c", "d"])
    assert main(["layers", str(tmp_path), "--remove", "c", "--yes"]) == 0
    assert collector.list_layers(tmp_path) == ["d"]
    with pytest.raises(collector.NotFoundError, match="no layer 'c'. It has: d"):
        collector.Dataset(tmp_path, layers=["c"])
    for call in (collector.remove_layer, lambda *given: collector.add_layer(*given, code)):
        with pytest.raises(collector.UsageError, match="layer's name"):
            call(tmp_path, "../d")


def test_a_damaged_layer_is_reported_and_computed_again(tmp_path):
    collector.add_layer(write(tmp_path, [0]), "c", code)
    flip(file := next((tmp_path / "_layers/c").iterdir()), block_offset(file, "code") + 3)
    (problem,) = collector.verify(tmp_path, quarantine=True).problems
    assert file.name in problem.path and collector.add_layer(tmp_path, "c", code).computed == 1


def test_a_sidecar_leaves_the_folder_as_it_is(tmp_path):
    before = sorted(write(folder := tmp_path / "data").iterdir())
    place = {"sidecar": tmp_path / "mine"}
    collector.add_layer(folder, "c", code, **place)
    collector.tag(folder, ["e1"], bad=True, **place)
    data = collector.Dataset(folder, layers=["c"], **place)
    assert_coded(data, 4)
    assert data.records[1].metadata == {"bad": True} and sorted(folder.iterdir()) == before


def test_stock_tools_pass_over_additions_and_join_a_layer(tmp_path):
    collector.add_layer(write(tmp_path), "c", code)
    collector.tag(tmp_path, "e1", bad=True)
    collector.describe(tmp_path, fps=5)
    collector.freeze(tmp_path)
    assert pq.read_table(tmp_path).num_rows == 38
    query = """select count(*) from read_parquet(?) join read_parquet(?) using (episode_id, step)
               where code = 100 * observ[1] + observ[2]"""
    files = [f"{tmp_path}/*.parquet", f"{tmp_path}/_layers/c/*.parquet"]
    assert duckdb.execute(query, files).fetchall() == [(38,)]
