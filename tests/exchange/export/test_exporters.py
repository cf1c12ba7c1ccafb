import json
import os
import uuid
from datetime import datetime, timezone

import fsspec
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from memory import peak_of

from collector.errors import ConversionError, SchemaError, StorageError, UsageError
from collector.exchange.export import (
    FORMATS,
    ExportSchema,
    base,
    dreamerv3,
    npz,
    open_exporter,
    workspace,
)
from collector.exchange.opening import open_sources
from collector.formats.containers.lazy import Lazy, whole
from collector.schema.columns import FLAGS
from collector.schema.records import CUT_SHORT, TERMINATED, TRUNCATED, UNKNOWN
from collector.sources.source import Episode
from collector.storage.local import LocalFolder
from collector.storage.locate import locate

BOTH = (True, True)
NOON = datetime(2025, 3, 1, 12, tzinfo=timezone.utc)
every_format = pytest.mark.parametrize("target", FORMATS)
LEROBOT_NAMES = {"observ": "observation.state", "image": "observation.images.image"}


def counter(position=0, steps=3, ending=TERMINATED, **more):
    t = np.arange(steps + 1)
    columns = {"observ": t + 100 * position, "action": t, "reward": 10 * t.astype(np.float32)}
    return Episode(columns | more, position, f"episode {position}", ending, created=NOON)


def pixels(position, steps=None):
    steps = steps or (7, 1, 40, 3, 23)[position % 5]
    rng = np.random.default_rng(position)
    action, reward = rng.random((steps + 1, 2), np.float32), rng.random(steps + 1, np.float32)
    action[0], reward[0] = 0, 0
    image = rng.integers(0, 256, (steps + 1, 48, 64, 3), np.uint8)
    ending = (TERMINATED, TRUNCATED)[position % 2]
    observ = rng.normal(size=(steps + 1, 3))
    return counter(
        position, steps, ending, observ=observ, image=image, action=action, reward=reward
    )


def export(target, where, episodes, layout=None, **options):
    with open_exporter(target, locate(where), layout, **options) as exporter:
        for episode in episodes:
            exporter.write(episode)
    return "\n".join(exporter.notes)


def load(target, where):
    (source,) = open_sources(f"{where}/dataset.hdf5" if target == "d4rl" else where)
    return [
        ({name: whole(rows) for name, rows in episode.columns.items()}, episode.ending)
        for episode in source.episodes()
    ]


def assert_comes_back(target, where, episodes):
    found = load(target, where)
    assert len(found) == len(episodes)
    for (columns, ending), episode in zip(found, episodes, strict=True):
        assert ending == (UNKNOWN if target == "planet" else episode.ending)
        for name, rows in episode.columns.items():
            rows = whole(rows)
            if target == "lerobot" and name not in ("action", "reward"):
                name = LEROBOT_NAMES.get(name, f"observation.{name.replace('/', '.')}")
                rows = np.concatenate([rows[:-1], rows[-2:-1]])
                assert columns["has_observation"].tolist() == [True] * episode.steps + [False]
            strict = rows.dtype.kind != "U"
            np.testing.assert_array_equal(columns[name], rows, err_msg=name, strict=strict)


def files(folder):
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def stopping(episodes, after):
    yield from episodes[:after]
    raise KeyboardInterrupt


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 300_000)
    monkeypatch.setattr(npz, "HELD_BYTES", 100_000)
    monkeypatch.setattr(dreamerv3, "CHUNK_ROWS", 16)


def test_dreamerv3_rows_hold_the_action_taken_from_their_observation(tmp_path):
    export("dreamerv3", tmp_path, [counter()])
    (path,) = tmp_path.iterdir()
    with np.load(path) as chunk:
        assert chunk["action"].tolist() == [1, 2, 3, 0]
        assert chunk["observ"].tolist() == [0, 1, 2, 3]
        assert chunk["reward"].tolist() == [0, 10, 20, 30]
        assert [chunk[flag].tolist() for flag in FLAGS] == [[1, 0, 0, 0], *[[0, 0, 0, 1]] * 2]
    assert_comes_back("dreamerv3", tmp_path, [counter()])


def test_dreamerv3_chunks_are_one_chain_in_name_order(tmp_path, small_parts):
    export("dreamerv3", tmp_path, map(pixels, range(6)))
    names = sorted(os.listdir(tmp_path))
    fields = [name.removesuffix(".npz").split("-") for name in names]
    assert len(names) > 5 and [f[2] for f in fields[:-1]] == [f[1] for f in fields[1:]]
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    for name, (_, key, _, rows) in zip(names, fields, strict=True):
        number = sum(digits.index(digit) * 62**place for place, digit in enumerate(key[::-1]))
        expected = [(number << 32 | row).to_bytes(20, "big") for row in range(int(rows))]
        with np.load(tmp_path / name) as chunk:
            assert list(map(bytes, chunk["stepid"])) == expected and len(key) == 22


@every_format
@pytest.mark.parametrize("remote", [False, True])
def test_export_in_many_parts_imports_back(tmp_path, target, small_parts, remote):
    where = f"memory://{uuid.uuid4().hex}/out" if remote else str(tmp_path / "a [b] é")
    episodes = list(map(pixels, range(11)))
    export(target, where, episodes)
    assert_comes_back(target, where, episodes)
    fs, root = fsspec.core.url_to_fs(where)
    assert not [name for name in fs.find(root) if "/." in name.removeprefix(root)]


@every_format
def test_every_dtype_and_shape_survives(tmp_path, target):
    def episode(position):
        return counter(
            position,
            big=np.full(4, 2**53 + 1),
            unsigned=np.full((4, 2), 2**64 - 1, np.uint64),
            half=np.array([[0.1, np.nan]] * 4, np.float16),
            flag=np.array([True, False, True, True]),
            depth=np.random.default_rng(position).random((4, 40, 30), np.float32),
            say=np.array(["", "é", "go " * position, "x"]),
            **{"arm/grid": np.arange(24, dtype=np.int8).reshape(4, 2, 3)},
        )

    episodes = [episode(0), episode(5)]
    export(target, tmp_path, episodes)
    assert_comes_back(target, tmp_path, episodes)


@pytest.mark.parametrize(
    "target, expected, said",
    [
        ("planet", [UNKNOWN] * 3, ["whether the episode terminated or was truncated (2 episodes)"]),
        ("dreamer", [TERMINATED, TRUNCATED, TRUNCATED], ["both", "cut short", "Unknown"]),
        ("dreamerv3", [TERMINATED, CUT_SHORT, TRUNCATED], ["both", "Unknown"]),
        ("minari", [BOTH, CUT_SHORT, CUT_SHORT], ["Unknown"]),
        ("d4rl", [BOTH, TRUNCATED, TRUNCATED], ["cut short", "Unknown"]),
        ("lerobot", [TRUNCATED, CUT_SHORT, CUT_SHORT], ["both", "Unknown"]),
    ],
)
def test_each_ending_is_kept_or_its_loss_is_said(tmp_path, target, expected, said):
    episodes = [counter(i, ending=ending) for i, ending in enumerate([BOTH, CUT_SHORT, UNKNOWN])]
    notes = export(target, tmp_path, episodes)
    assert [ending for _, ending in load(target, tmp_path)] == expected
    for word in ["both", "cut short", "Unknown", *said]:
        assert (word in notes) == (word in said)


@every_format
def test_dry_run_says_the_same_without_reading_or_writing(tmp_path, target):
    def episodes(read):
        for position in range(2):
            episode = counter(position, **{"info/cost": np.ones(4), "value": np.ones(4)})
            episode.columns["image"] = Lazy((4, 8, 8, 3), np.uint8, read)
            episode.optional, episode.group, episode.seed = frozenset({"value"}), "game", 2**70
            episode.id = f"{position:032x}"
            yield episode

    dry = export(target, tmp_path / "dry", episodes(None), dry_run=True)
    black = episodes(lambda start, stop: np.zeros((stop - start, 8, 8, 3), np.uint8))
    assert dry == export(target, tmp_path / "wet", black)
    assert not (tmp_path / "dry").exists()
    assert "group (2 episodes)" in dry and "seed" in dry and "value" in dry
    assert ("Not carried: the final observation" in dry) == (target == "lerobot")


@every_format
def test_interrupted_export_resumes_without_reading_what_is_stored(tmp_path, target, small_parts):
    episodes = list(map(pixels, range(12)))
    notes = export(target, tmp_path / "once" / "out", episodes)
    out = tmp_path / "out"
    for after in (1, 6, 9):
        with pytest.raises(KeyboardInterrupt):
            export(target, out, stopping(episodes, after))
        assert not {"dataset.hdf5", "data/metadata.json", "meta/info.json"} & files(out).keys()
    again = list(map(pixels, range(12)))
    for episode, before in zip(again[:7], episodes, strict=False):
        episode.id = before.id
        episode.columns["image"] = Lazy(episode.columns["image"].shape, np.uint8, None)
    assert export(target, out, again) == notes
    assert_comes_back(target, out, episodes)
    once = files(tmp_path / "once" / "out")
    assert files(out).keys() == once.keys()
    for name in once.keys() & {"meta/stats.json", "meta/info.json"}:
        assert (out / name).read_text() == once[name].read_text()


@every_format
def test_resuming_with_other_episodes_is_refused(tmp_path, target, small_parts):
    episodes = list(map(pixels, range(8)))
    with pytest.raises(KeyboardInterrupt):
        export(target, tmp_path, stopping(episodes, 6))
    for others in (episodes[1:], episodes[:2], [counter()]):
        with pytest.raises(ConversionError, match="cannot be resumed"):
            export(target, tmp_path, others)
    export(target, tmp_path, episodes)
    assert_comes_back(target, tmp_path, episodes)


@every_format
def test_failure_at_any_write_is_an_error_and_resumes(tmp_path, target, small_parts, monkeypatch):
    episodes, sync = list(map(pixels, range(4))), os.fsync
    monkeypatch.setattr(LocalFolder, "_sync", lambda self: None)
    for allowed in range(100):
        calls = iter(range(allowed))

        def fill_up(descriptor, calls=calls):
            if next(calls, None) is None:
                raise OSError(28, "No space left on device")

        out = tmp_path / str(allowed)
        monkeypatch.setattr(os, "fsync", fill_up)
        try:
            export(target, out, episodes)
            break
        except StorageError as error:
            assert "No space" in str(error) and str(out) in str(error)
        monkeypatch.setattr(os, "fsync", sync)
        export(target, out, episodes)
        assert_comes_back(target, out, episodes)
    assert 3 < allowed < 99


@every_format
def test_huge_episode_is_streamed(tmp_path, target, monkeypatch):
    monkeypatch.setattr(workspace, "_QUEUED_BYTES", 1 << 22)
    monkeypatch.setattr(dreamerv3, "HELD_BYTES", 1 << 22)
    shape = (500, 256, 256, 3)  # 98 MB
    episode = counter(steps=499)
    episode.id = "0" * 32
    episode.columns["image"] = Lazy(
        shape, np.uint8, lambda a, b: np.zeros((b - a, *shape[1:]), "B")
    )
    export(target, tmp_path / "warm", [counter()])
    peak = peak_of(lambda: export(target, tmp_path / "out", [episode]))
    assert peak < np.prod(shape) / 2


@every_format
def test_missing_final_observation_is_never_passed_off_as_real(tmp_path, target):
    episode = counter(observ=np.array([0, 1, 2, 2]), has_observation=np.arange(4) < 3)
    notes = export(target, tmp_path, [episode])
    ((columns, _),) = load(target, tmp_path)
    assert columns["has_observation"].tolist() == [1, 1, 1, 0]
    assert ("only repeats" in notes) == (target not in ("d4rl", "lerobot"))


@every_format
def test_bad_input_is_named(tmp_path, target):
    with pytest.raises(SchemaError, match="episode 1: column 'observ' is float64"):
        export(target, tmp_path / "a", [counter(), counter(1, observ=np.zeros(4))])
    assert target in ("planet", "dreamer") or not os.listdir(tmp_path / "a")
    with pytest.raises(ConversionError, match="no episode"):
        export(target, tmp_path / "b", [])
    episode = counter()
    del episode.columns["action"]
    with pytest.raises(ConversionError, match="needs an observation, an action"):
        export(target, tmp_path / "b", [episode])
    with pytest.raises(UsageError, match="no option 'speed'"):
        export(target, tmp_path / "b", [counter()], speed=1)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    "target, option, value",
    [
        ("lerobot", "fps", 0),
        ("lerobot", "task", 3),
        ("minari", "dataset_id", "no version"),
        ("d4rl", "filename", "a/b.hdf5"),
        ("d4rl", "flatten", "yes"),
        ("dreamer", "one_hot", -1),
        ("dreamer", "one_hot", True),
    ],
)
def test_bad_option_is_named(tmp_path, target, option, value):
    with pytest.raises(UsageError, match=option):
        export(target, tmp_path / "out", [counter()], **{option: value})
    assert not (tmp_path / "out").exists()


def test_dreamer_names_sort_in_order_and_count_rows(tmp_path):
    episodes = [counter(position, steps=position + 1) for position in range(9)]
    export("dreamer", tmp_path, episodes)
    fields = [name.removesuffix(".npz").split("-") for name in sorted(os.listdir(tmp_path))]
    assert [field[1:] for field in fields] == [[e.id, str(e.steps + 1)] for e in episodes]
    assert fields[0][0] == "20250301T120000"


def test_dreamer_gets_one_hot_actions_flags_and_discount(tmp_path):
    layout = ExportSchema(action_space=spaces.Discrete(3, start=1))
    assert "one-hot" in export("dreamer", tmp_path / "a", [counter()], layout)
    with np.load(next((tmp_path / "a").iterdir())) as file:
        assert set(file) == {"observ", "action", "reward", "discount", *FLAGS}
        np.testing.assert_array_equal(file["action"], np.eye(4, 3, -1, np.float32), strict=True)
        assert file["discount"].tolist() == [1, 1, 1, 0]
    export("dreamer", tmp_path / "b", [counter()], layout, one_hot=False)
    assert_comes_back("dreamer", tmp_path / "b", [counter()])
    export("dreamer", tmp_path / "c", [counter()], one_hot=5)
    assert load("dreamer", tmp_path / "c")[0][0]["action"].shape == (4, 5)
    with pytest.raises(ConversionError, match="episode 0: action 3 is not between 0 and 2"):
        export("dreamer", tmp_path / "d", [counter()], one_hot=3)


def test_d4rl_has_a_row_for_each_step(tmp_path):
    cost, odds = "info/cost", "info/action_log_probs"
    episodes = [
        counter(0, 3, TERMINATED, **{cost: np.arange(4), odds: np.arange(4)}),
        counter(1, 2, TRUNCATED),
        counter(2, 0),
    ]
    assert "without a step (1 episode)" in export("d4rl", tmp_path, episodes, filename="x.h5")
    expected = {
        "observations": [0, 1, 2, 100, 101],
        "next_observations": [1, 2, 3, 101, 102],
        "actions": [1, 2, 3, 1, 2],
        "rewards": [10, 20, 30, 10, 20],
        "terminals": [0, 0, 1, 0, 0],
        "timeouts": [0, 0, 0, 0, 1],
        "infos/cost": [0, 1, 2, 0, 0],
        "infos/action_log_probs": [1, 2, 3, 0, 0],
    }
    with h5py.File(tmp_path / "x.h5") as file:
        assert {key: file[key][:].tolist() for key in expected} == expected


def test_flatten_joins_the_states_and_leaves_pixels_alone(tmp_path):
    episode = pixels(0)
    episode.columns["height"] = np.arange(8, dtype=np.float32)
    episode.columns["discount"] = np.ones(8, np.float32)
    state = np.column_stack([episode.columns["observ"], episode.columns["height"]])
    for target in ("d4rl", "lerobot"):
        assert "observ 0:3, height 3:4" in export(
            target, tmp_path / target, [episode], flatten=True
        )
    with h5py.File(tmp_path / "d4rl/dataset.hdf5") as file:
        np.testing.assert_array_equal(file["next_observations"], state[1:])
        np.testing.assert_array_equal(file["infos/image"], episode.columns["image"][:-1])
    table = pq.read_table(tmp_path / "lerobot/data/chunk-000/file-000.parquet")
    assert table["observation.state"].to_pylist() == state[:-1].tolist()


def test_lerobot_statistics_and_tasks_cover_all_files(tmp_path, small_parts):
    episodes = list(map(pixels, range(8)))
    episodes[6].metadata["task"] = "Stack the cups."
    export("lerobot", tmp_path, episodes, fps=12.5)
    statistics = json.loads((tmp_path / "meta/stats.json").read_text())
    actions = np.concatenate([e.columns["action"][1:] for e in episodes]).astype(float)
    frames = np.concatenate([e.columns["image"][:-1] for e in episodes]) / 255
    for kind in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(statistics["action"][kind], getattr(actions, kind)(0))
        expected = getattr(frames, kind)((0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(statistics["observation.images.image"][kind], expected)
    assert statistics["action"]["count"] == [len(actions)]
    table = pq.read_table(sorted(tmp_path.glob("data/*/*.parquet")), partitioning=None)
    assert table["index"].to_pylist() == list(range(len(actions)))
    np.testing.assert_allclose(table["timestamp"], table["frame_index"].to_numpy() / 12.5, 1e-6)
    tasks = pq.read_table(tmp_path / "meta/tasks.parquet")["task"].take(table["task_index"])
    assert tasks.to_pylist() == ["unknown"] * 81 + ["Stack the cups."] + ["unknown"] * 40


def test_column_that_only_later_episodes_have_is_said_to_be_lost(tmp_path):
    notes = export("minari", tmp_path, [counter(), counter(1, **{"info/cost": np.ones(4)})])
    assert "Not carried: the column info/cost" in notes


def test_d4rl_files_share_a_folder_with_each_other_and_with_writers(tmp_path, small_parts):
    episodes = list(map(pixels, range(6)))
    (tmp_path / ".shard.collector-tmp").write_text("a writer's")
    with pytest.raises(KeyboardInterrupt):
        export("d4rl", tmp_path, stopping(episodes, 4), filename="dataset.hdf5")
    export("d4rl", tmp_path, [counter()], filename="other.hdf5")
    assert any("part" in name for name in os.listdir(tmp_path))
    export("d4rl", tmp_path, episodes, filename="dataset.hdf5")
    assert sorted(os.listdir(tmp_path)) == [".shard.collector-tmp", "dataset.hdf5", "other.hdf5"]
    assert_comes_back("d4rl", tmp_path, episodes)


def test_minari_keeps_the_seed_and_the_metadata_that_suits_attributes(tmp_path):
    kept = {"policy": "ppo", "options": {"qpos": [[0.5, 1.0]], "names": ["a", "é"], "hard": True}}
    episode = counter()
    episode.seed = 2**64 - 1
    episode.metadata = {**kept, "ragged": [[1], [2, 3]], "nothing": None, "id": "mine"}
    episode.metadata |= {"start/x": 3, "policy/size": 1}
    notes = export("minari", tmp_path, [episode])
    assert all(
        f"the metadata {key}," in notes for key in ("ragged", "nothing", "id", "policy/size")
    )
    with h5py.File(tmp_path / "data/main_data.hdf5") as file:
        found = {key: np.array(value).tolist() for key, value in file["episode_0"].attrs.items()}
    assert (found["id"], found["seed"], found["rewards_sum"]) == (0, 2**64 - 1, 60)
    assert {key: found[f"options/{key}"] for key in kept["options"]} == kept["options"]
    assert (found["policy"], found["start/x"]) == ("ppo", 3)


@pytest.mark.parametrize("target", ["minari", "d4rl", "dreamer", "dreamerv3"])
def test_the_card_is_kept_or_its_loss_is_said(tmp_path, target):
    card = {"license": "MIT", "author": "A Lab", "total_steps": 1}
    notes = export(target, tmp_path, [counter()], ExportSchema(card=card))
    assert "the card's total_steps" in notes
    assert ("the card's license" in notes) == (target != "minari")
    if target == "minari":
        assert open_sources(tmp_path)[0].card == {"license": "MIT", "author": ["A Lab"]}
