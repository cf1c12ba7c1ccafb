"""Rates, the order of elements and the numbers of tasks are checked wherever datasets meet."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from robot_data import dataset

import collector
from collector import Dataset, SchemaError, SequenceLoader

LEVELS = {"left": 1, "right": 2, "head": 3, "neck": 4}
NOTE = "annotation.human.step"


def arm(folder, order=("left", "right", "head"), **card):
    values = np.tile(np.float32([LEVELS[name.lower()] for name in order]), (4, 1))
    with collector.Writer(folder, "parquet") as writer:
        writer.write({"observ": values, "action": values[1:], "reward": np.ones(3)})
    collector.describe(folder, names=dict.fromkeys(["observ", "action"], list(order)), **card)
    return folder


def merged(sources, **options):
    collector.convert(sources, target := sources[0].with_name("merged"), **options)
    return list(Dataset(target))


def appended(sources, **options):
    collector.convert(sources[1], sources[0], append=True, **options)
    return list(Dataset(sources[0]))


def listed(sources, **options):
    return list(Dataset(sources, **options))


def mixed(sources, **options):
    members = [Dataset(source, **options) for source in sources]
    batch = next(SequenceLoader(members, 2, 9, pad=True, weights=[1, 1]))
    return [{name: batch[name][n, batch["mask"][n]] for name in batch} for n in range(2)]


WAYS = pytest.mark.parametrize("way", [merged, appended, listed, mixed])


@WAYS
def test_elements_are_put_in_the_order_of_the_first_dataset(tmp_path, way):
    episodes = way([arm(tmp_path / "a"), arm(tmp_path / "b", ["Head", "left", "right"])])
    assert [own["observ"].tolist() for own in episodes] == [[[1, 2, 3]] * 4] * 2
    assert episodes[1]["action"].tolist() == [[0, 0, 0], *[[1, 2, 3]] * 3]


def test_reordering_reaches_layers_windows_statistics_and_the_card(tmp_path):
    sources = [arm(tmp_path / "a"), arm(tmp_path / "b", ["head", "left", "right"])]
    for source in sources:
        collector.add_layer(source, "ten", lambda rows: {"observ": 10 * rows["observ"]})
    collector.convert(sources, tmp_path / "c")
    for path in (sources, tmp_path / "c"):
        data = Dataset(path, layers=["ten"], rename={"observ": "x"})
        assert data.card["names"]["x"] == ["left", "right", "head"]
        assert data.statistics()["x"].mean.tolist() == [10, 20, 30]
        goals = {"goal": collector.samplers.Goals(["x"], random=1)}
        batch = next(SequenceLoader(data, 32, offsets={"x": [1, 0]}, pad="edge", goals=goals))
        assert (batch["x"] == [10, 20, 30]).all() and (batch["goal/x"] == [10, 20, 30]).all()


@WAYS
def test_names_that_cannot_be_put_in_one_order_are_refused(tmp_path, way):
    with pytest.raises(SchemaError, match="'right' as element 0 of column 'observ'"):
        way([arm(tmp_path / "a"), arm(tmp_path / "b", ["right", "left", "neck"])])


@WAYS
def test_other_rates_are_refused_unless_asked_for(tmp_path, way):
    sources = [arm(tmp_path / "a", fps=10), arm(tmp_path / "b", fps=30)]
    with pytest.raises(SchemaError, match="30 steps a second.*has 10.*mixed_fps=True"):
        way(sources)
    assert len(way(sources, mixed_fps=True)) == 2
    for result in {merged: [tmp_path / "merged"], appended: sources[:1]}.get(way, []):
        assert "fps" not in Dataset(result).card


@WAYS
def test_nearly_equal_rates_go_together(tmp_path, way):
    assert len(way([arm(tmp_path / "a", fps=30), arm(tmp_path / "b", fps=29.97)])) == 2


def annotated(root, texts):
    """Its rows have the first two tasks, and annotations that name the third."""

    def change(number, rows):
        rows |= {"task_index": np.arange(4) // 2, NOTE: np.full(4, 2)}

    dataset(root, 2, [4], None, change)
    lines = (json.dumps({"task_index": n, "task": text}) for n, text in enumerate(texts))
    (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    return root


@pytest.fixture
def labs(tmp_path):
    one = annotated(tmp_path / "lab", ["lift", "drop", "slowly"])
    collector.convert(one, tmp_path / "a", "parquet")
    return [tmp_path / "a", annotated(tmp_path / "b", ["push", "lift", "quickly"])]


@WAYS
def test_a_number_names_one_task_in_all_episodes(labs, way):
    found = {
        (*own["info/task"][:4:2], *own["info/task_index"][::2], *own[f"info/{NOTE}"][3:])
        for own in way(labs)
    }
    assert found == {("lift", "drop", 0, 1, 0, 2, 0), ("push", "lift", 3, 0, 0, 4, 0)}


@pytest.mark.parametrize("route", ["direct", "list", "copy"])
def test_an_annotation_names_the_same_text_after_an_export(labs, tmp_path, route):
    if route == "copy":
        collector.convert(labs[::-1], tmp_path / "copy", rename={"info/timestamp": "info/time"})
    source = {"direct": labs, "list": Dataset(labs), "copy": tmp_path / "copy"}[route]
    collector.convert(source, tmp_path / "out", "lerobot")
    texts = pq.read_table(tmp_path / "out/meta/tasks.parquet")["task"].to_pylist()
    rows = pq.read_table(tmp_path / "out/data").to_pylist()[::4]
    found = {texts[row["task_index"]]: texts[row[NOTE]] for row in rows}
    assert found == {"lift": "slowly", "push": "quickly"}
