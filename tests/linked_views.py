"""Views for the tests of links, each with the arguments of its export."""

import numpy as np
import pytest
import robot_data

import collector
from collector import Dataset


def robot(folder, joints=3, codec="h264", camera="top", seed=0, lengths=(21, 9, 30), **more):
    pytest.importorskip("av")
    rng, codecs = np.random.default_rng(seed), {camera: codec} if codec else {}
    with collector.Writer(folder, "parquet", codecs=codecs) as writer:
        for number, rows in enumerate(lengths):
            action = rng.normal(size=(rows, joints)).astype(np.float32)
            action[0] = 0
            arrays = {"observ": rng.normal(size=(rows, joints)), "action": action}
            arrays[camera] = np.stack([robot_data.picture(99 * number + t) for t in range(rows)])
            arrays |= {name: make(rows) for name, make in more.items()}
            arrays["reward"] = np.arange(rows, dtype=np.float32)
            metadata = {"task": f"task {number % 2}"}
            writer.write(arrays, terminated=number == 0, truncated=number == 1, metadata=metadata)
    collector.describe(folder, fps=10)
    return Dataset(folder)


def plain(folder):
    return robot(folder), {}


def curated(folder):
    data = robot(folder)
    first, second, _ = (record.id for record in data.records)
    collector.add_layer(data, "labels", lambda rows: {"near": rows["observ"][:, 0] > 0})
    collector.tag(data, {first: {"keep": [[3, 9], [11, 21]]}, second: {"bad": True}})
    data = Dataset(folder, layers=["labels"])
    return data.filter(lambda record: "bad" not in record.metadata).clip("keep"), {}


def mixed(folder):
    one = robot(folder / "one", joints=2, codec=None)
    other = Dataset(robot(folder / "other", camera="wrist", seed=1), rename={"wrist": "top"})
    changes = {"widen": {"observ": 3, "action": 3}, "resize": {"top": (32, 64)}}
    return Dataset([one[1:], other], **changes), {}


def odd_columns(folder):
    more = {
        "grip": lambda rows: np.arange(rows, dtype=np.uint8)[:, None],
        "info/pose": lambda rows: np.arange(rows * 4, dtype=np.int16).reshape(rows, 2, 2),
        "info/note": lambda rows: np.array([f"row {t}" for t in range(rows)]),
    }
    return robot(folder, codec=None, **more), {"flatten": True, "task": "all", "fps": 5}


def foreign(folder):
    data = Dataset(robot_data.dataset(folder / "theirs"), sidecar=folder / "side")
    collector.tag(data, [data.records[0].id], keep=[[1, 6]])
    return data.clip("keep"), {}


VIEWS = [plain, curated, mixed, odd_columns, foreign]


def linked_and_exported(make, folder):
    view, options = make(folder / "data")
    collector.link(view, folder / "link", **options)
    collector.convert(view, folder / "export", "lerobot", **options)
    return folder / "link", folder / "export"
