"""The schema says what a column is, and no made-up row reaches training as data."""

import json

import gymnasium
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toys import Counter

import collector
from collector import Dataset, SequenceLoader, samplers, transforms

IN_ORDER = samplers.Epoch(shuffle=False)
SECOND, SENSOR = "info/base_action", "info/force"
STEPS = np.arange(1.0, 7)


def first(data, *args, **options):
    with SequenceLoader(data, 100, *args, sampler=IN_ORDER, **options) as loader:
        return next(loader)


@pytest.fixture
def arm(tmp_path, format):
    """An import with a second action, a sensor and no final observation. No value is near zero."""
    with h5py.File(tmp_path / "arm.hdf5", "w") as file:
        file["observations/qpos"], file["action"] = 100 + STEPS[:, None], 200 + STEPS[:, None]
        file["base_action"], file["force"] = 300 + STEPS[:, None], 400 + STEPS[:, None]
        file["reward"] = 500 + STEPS
    collector.convert(tmp_path / "arm.hdf5", tmp_path / "arm", format)
    return tmp_path / "arm"


def written(folder, **columns):
    rows = len(next(iter(columns.values())))
    with collector.Writer(folder, "parquet") as writer:
        writer.write({"action": np.arange(rows), "reward": np.arange(rows), **columns})
    return folder


def roles(data):
    return {name: column.role for name, column in data.schema.columns.items()}


def test_meanings_survive_renaming_copying_and_compacting(arm, tmp_path):
    expected = {"qpos": "observation", "action": "action", SECOND: "action", SENSOR: "other"}
    expected |= dict.fromkeys(["has_observation", "is_first", "is_last", "is_terminal"], "flag")
    assert roles(Dataset(arm)) == expected | {"reward": "reward"}
    renamed = Dataset(arm, rename={"reward": "r", "action": "a", SENSOR: "force"})
    assert [roles(renamed)[name] for name in ("r", "a", "force")] == ["reward", "action", "other"]
    collector.convert(arm, tmp_path / "copy", "hdf5", rename={"info": "more"})
    collector.compact(tmp_path / "copy")
    for name in (SECOND, SENSOR):
        copied = Dataset(tmp_path / "copy").schema[name.replace("info", "more")]
        assert copied.meaning == Dataset(arm).schema[name].meaning


def test_no_made_up_row_is_in_a_statistic(arm):
    for columns in (None, ["qpos", "a", SECOND, SENSOR]):
        found = Dataset(arm, rename={"action": "a"}, columns=columns).statistics()
        for name, level in (("qpos", 100), ("a", 200), (SECOND, 300), (SENSOR, 400)):
            assert (found[name].count, found[name].mean) == (6, level + 3.5)


def test_no_made_up_row_is_real_in_a_mask(arm):
    names = ["qpos", "action", SECOND, SENSOR]
    batch = first(arm, offsets=dict.fromkeys(names, range(-6, 7)), pad="edge")
    for name, level in zip(names, (100, 200, 300, 400), strict=True):
        assert_array_equal(batch[name][0, batch[f"mask/{name}"][0], 0], level + STEPS)
        assert batch[name].min() == level + 1


def test_frame_skip_goes_by_roles(arm):
    batch = first(Dataset(arm, rename={"action": "a", "reward": "r"}), 2, frame_skip=3)
    assert batch["a"][0, ..., 0].tolist() == [[0, 0, 0], [201, 202, 203]]
    assert batch[SECOND][0, 1, :, 0].tolist() == [301, 302, 303]
    assert batch["r"][0].tolist() == [0, 1506] and batch[SENSOR][0, :, 0].tolist() == [401, 404]


@pytest.mark.parametrize(
    "window",
    [
        {"length": 3},
        {"length": 9, "pad": True},
        {"length": 2, "frame_skip": 2, "pad": "both"},
        {"length": 3, "sampler": samplers.Stream(), "seed": 0},
        {"offsets": {"a": [0, 1], SECOND: [-1, 1], SENSOR: [0, 2], "r": [0]}},
        {"offsets": {"a": [-1, 0, 1], SENSOR: [0, 2]}, "pad": "edge"},
        {"length": 1, "goals": {"goal": samplers.Goals(["a", SENSOR], random=0.5)}, "seed": 0},
    ],
    ids=str,
)
def test_filler_stays_zero_in_every_window_whatever_the_columns(arm, window):
    data = Dataset(arm, rename={"action": "a", "reward": "r"})
    names = ["a", "r", SECOND, SENSOR]
    statistics = data.statistics(names)
    normalize, seen = transforms.Normalize(statistics), []

    def own(batch):
        seen.extend(batch)
        return normalize({name: values.copy() for name, values in batch.items()})

    options = {"sampler": IN_ORDER, "columns": names} | window
    plain, found = (next(SequenceLoader(data, 50, **options, transform=t)) for t in (None, own))
    assert {key for key in seen if not key.startswith("mask/")} <= plain.keys()
    for key in plain:
        if (name := key.removeprefix("goal/")) in names:
            scaled = (plain[key] - statistics[name].mean) / statistics[name].std
            assert_allclose(found[key], np.where(plain[key] == 0, 0, scaled), rtol=1e-5)
    assert any((plain[name] == 0).any() for name in names)


def test_transforms_that_move_rows_take_every_action_along_and_keep_filler_zero(arm):
    data = Dataset(arm, rename={"action": "a", "reward": "r"})
    normalize = transforms.Normalize(data.statistics(["a", SECOND, SENSOR]), mode="range")
    options = {"columns": ["qpos", "a", "r", SECOND, SENSOR]}
    batch = first(data, 7, transform=[transforms.ShiftActions(), normalize], **options)
    for name in ("a", SECOND, SENSOR):
        assert_allclose(batch[name][0, :, 0], [*np.linspace(-1, 1, 6), 0], atol=1e-6)
    stack = transforms.FrameStack("a", frames=2, trim=True)
    batch = first(data, 7, transform=[stack, normalize], **options)
    assert batch["a"][0, 0, :, 0].tolist() == [0, -1] and batch[SENSOR][0, -1, 0] == 0
    batch = first(data, 2, transform=transforms.Transitions("qpos"), **options)
    for name, level in (("observation", 100), ("a", 200), (SECOND, 300), ("r", 500)):
        assert_array_equal(batch[name].ravel(), level + STEPS[:5])


def test_has_observation_comes_with_an_observation_only(arm):
    assert list(first(arm, 2, columns=["qpos"])) == ["qpos", "has_observation"]
    assert list(first(Dataset(arm), 2, columns=["qpos"])) == ["qpos", "has_observation"]
    assert list(first(arm, 2, columns=["action"])) == ["action"]


@pytest.mark.parametrize(
    "name, dtype, shape, stated",
    [
        ("image", "int32", (32, 32), None),
        ("image", "uint16", (32, 32, 1), None),
        ("image", "float32", (32, 32), None),
        ("wrist_seg", "uint8", (32, 32, 3), None),
        ("image", "uint8", (32, 32), {"image": "measurements"}),
    ],
)
def test_resizing_invents_no_class_and_no_depth(tmp_path, name, dtype, shape, stated):
    pictures = np.zeros((2, *shape), dtype)
    pictures[:, :, 15:] = 10
    source = written(tmp_path / "a", **{name: pictures}, rgb=np.uint8(pictures))
    options = {"rename": {name: "x"}, "resize": {"x": 8, "rgb": 8}}
    options["roles"] = stated and {"x": stated[name]}
    collector.convert(source, tmp_path / "b", **options)
    for data in (Dataset(source, **options), Dataset(tmp_path / "b")):
        assert set(data[0]["x"].flat) == {0, 10} and len(set(data[0]["rgb"].flat)) > 2
    assert set(Dataset(tmp_path / "b", resize={"x": 3})[0]["x"].flat) == {0, 10}


@pytest.mark.parametrize("given", [{"action": "other"}, {"observ": "input"}, {"nil": "step"}, "x"])
def test_bad_roles_are_refused(tmp_path, given):
    with pytest.raises(collector.CollectorError, match="roles"):
        Dataset(written(tmp_path, observ=np.ones(3)), roles=given)


def test_a_label_is_exported_beside_its_observation_and_as_no_input(tmp_path):
    source = written(tmp_path / "a", observ=np.arange(4.0)[:, None])

    def more(rows):
        late = rows["observ"][:, 0] > 1
        return {"late": late, "code": rows["observ"] * 2, "observ": rows["observ"] + 1}

    collector.add_layer(source, "more", more, roles={"code": "observation"})
    data = Dataset(source, layers=["more"])
    assert [roles(data)[n] for n in ("late", "code", "observ")] == ["other", *["observation"] * 2]
    collector.convert(data, tmp_path / "b", "lerobot")
    features = json.loads((tmp_path / "b/meta/info.json").read_text())["features"]
    assert {key for key in features if "observ" in key} == {"observation.state", "observation.code"}
    assert pq.read_table(tmp_path / "b/data")["late"].to_pylist() == [False, False, True]


@pytest.mark.parametrize("export", ["lerobot", "d4rl", "minari"])
def test_an_export_makes_no_filler_real(arm, tmp_path, export):
    collector.convert(arm, tmp_path / "exported", export)
    collector.convert(tmp_path / "exported", tmp_path / "back")
    found = Dataset(tmp_path / "back").statistics()
    for word, level in (("base_action", 300), ("force", 400)):
        (own,) = [found[name] for name in found if word in name]
        assert (own.count, own.mean) == (6, level + 3.5)


@pytest.mark.parametrize("noise, most", [(0, 1), (1e-7, 1), (0.5, 30)])
def test_a_gripper_that_is_nearly_always_at_rest_keeps_an_ordinary_size(tmp_path, noise, most):
    rng = np.random.default_rng(0)
    gripper = 800 * (np.arange(2000) > 1990) + rng.normal(0, noise, 2000)
    values = np.stack([rng.normal(size=2000), gripper], 1)
    statistics = Dataset(written(tmp_path, observ=values)).statistics(quantiles=[0.01, 0.99])
    normalize = transforms.Normalize(statistics, "observ", mode="quantile")
    scaled = normalize({"observ": values[None]})["observ"]
    low, high = (statistics["observ"].quantiles[level][0] for level in (0.01, 0.99))
    assert_allclose(scaled[0, :, 0], (values[:, 0] - low) / (high - low) * 2 - 1, atol=1e-5)
    assert np.abs(scaled[..., 1]).max() <= most
    assert_allclose(normalize.inverse({"observ": scaled})["observ"][0], values, atol=1e-2)


def real_values(folder, name):
    """Those that a mask calls real, which are also those that statistics count."""
    batch = first(folder, offsets={name: range(-9, 10)}, pad="edge")
    values = batch[name][0, batch[f"mask/{name}"][0]].tolist()
    found = Dataset(folder).statistics([name])[name]
    assert (found.count, found.mean) == (len(values), np.mean(values))
    return values


@pytest.mark.parametrize("vector", [False, True])
def test_a_recorder_says_which_columns_had_no_value_at_the_reset(tmp_path, vector):
    def make():
        return Counter(inform=lambda t: {"x": t + 5} | ({"cost": t + 5} if t else {}))

    env = gymnasium.vector.SyncVectorEnv([make]) if vector else make()
    record = collector.CollectVectorDataset if vector else collector.CollectDataset
    with record(env, tmp_path / "a", "parquet", info_keys=["x", "cost"]) as env:
        env.reset()
        for step in range(3):
            env.annotate_action(log_prob=np.full([1] * vector, step + 5))
            env.step(np.ones([1] * vector, int))
    data = Dataset(tmp_path / "a")
    with collector.Writer(tmp_path / "b", environment=data) as writer:
        writer.write(data[0], optional=["log_prob"])
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert real_values(folder, "info/x") == [5, 6, 7, 8]
        assert real_values(folder, "info/cost") == [6, 7, 8]
        assert real_values(folder, "log_prob") == [5, 6, 7]


@pytest.mark.parametrize("alignment", ["from", "into-no-reset"])
def test_a_step_writer_says_which_rows_it_added(tmp_path, alignment):
    rows = dict.fromkeys(["observ", "action", "reward", "info/force"], STEPS)
    with collector.StepWriter(tmp_path, "parquet", alignment=alignment) as writer:
        writer.extend(rows | {"truncated": STEPS == 6}, stream=0)
    for name in rows:
        assert real_values(tmp_path, name) == STEPS.tolist()
