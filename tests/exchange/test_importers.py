"""Each format is detected and aligned; `foreign_data` has the episodes that they all hold."""

import io
import pickle
import warnings

import fsspec
import numpy as np
import pytest
from foreign_data import (
    ACT,
    AFTER,
    BEFORE,
    FLAT,
    KNOWN,
    LAST,
    OBS,
    REW,
    STEPS,
    UNKNOWN,
    Trap,
    check,
    d3rlpy_1,
    d3rlpy_2,
    d4rl,
    d4rl_with_next,
    dreamer_v3,
    dreamer_v3_of_2023,
    endings,
    imitation,
    imitation_folder,
    imported,
    isaac_lab,
    lerobot,
    lerobot_v2,
    lerobot_v3,
    ogbench,
    robomimic,
    save_chunk,
    save_h5,
    save_npz,
    save_video,
    stable_baselines,
    stable_worldmodel,
    stream,
)
from gymnasium import spaces
from PIL import Image
from toys import Counter, play

import collector
from collector import ConversionError

CASES = [
    (d4rl, "d4rl", False, KNOWN, True),
    (d4rl_with_next, "d4rl", True, UNKNOWN, True),
    (ogbench, "ogbench", False, UNKNOWN, False),
    (d3rlpy_1, "d3rlpy", False, KNOWN, True),
    (d3rlpy_2, "d3rlpy", False, KNOWN, True),
    (stable_baselines, "stable_baselines", False, UNKNOWN, True),
    (imitation, "imitation", True, UNKNOWN, True),
    (imitation_folder, "imitation", True, UNKNOWN, True),
    (stable_worldmodel, "stable_worldmodel", True, KNOWN, True),
    (robomimic, "robomimic", True, UNKNOWN, True),
    (isaac_lab, "isaac_lab", False, UNKNOWN, False),
    (dreamer_v3, "dreamer_v3", True, KNOWN, True),
    (dreamer_v3_of_2023, "dreamer_v3", True, KNOWN, True),
    (lerobot_v2, "lerobot_v2", False, UNKNOWN, True),
    (lerobot_v3, "lerobot_v3", False, KNOWN, True),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.mark.parametrize(("build", "name", "final", "ended", "rewards"), CASES)
def test_format_is_detected_and_aligned(
    tmp_path, folder, threaded, build, name, final, ended, rewards
):
    source = build(folder)
    data, report = imported(source, tmp_path)
    assert report.sources[0].format == name
    check(data, final=final, ended=ended, rewards=rewards)
    assert data.steps == report.steps == 5
    assert any("no final observation" in note for note in report.notes) != final
    assert any("does not say why" in note for note in report.notes) == (ended == UNKNOWN)
    stated = "lerobot" if name.startswith("lerobot") else name
    dry = collector.convert(source, tmp_path / "dry", dry_run=True, source_format=stated)
    assert dry.notes == report.notes and not (tmp_path / "dry").exists()

    # The same files behind a URL, in shares, are the same episodes.
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(folder), f"{url}/source", recursive=True)
    collector.convert(f"{url}/{source.relative_to(tmp_path)}", f"{url}/out", "parquet")
    assert collector.Dataset(f"{url}/out").records == data.records
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("build", [d4rl, imitation, robomimic, ogbench])
def test_a_cut_off_file_is_an_error_that_names_it(tmp_path, folder, build):
    source = build(folder)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    with pytest.raises(collector.CollectorError, match=source.name):
        imported(source, tmp_path)


FAMILY = {
    "planet": ({}, (None, None)),
    "dreamer_v1": ({"discount": [1.0, 1, 1, 0]}, (True, False)),
    "dreamer_v2": ({"is_first": [1, 0, 0, 0], "is_terminal": [0] * 4}, (False, True)),
    "dreamerv3_torch": (
        {"is_first": [1, 0, 0, 0], "is_terminal": [0] * 4, "discount": [1.0, 1, 1, 0]},
        (False, True),
    ),
    "drqv2": ({"reward": [[0.0], [10], [20], [30]], "discount": np.ones((4, 1))}, (None, None)),
    "crafter": (
        {"done": [0, 0, 0, 1], "discount": [0.0, 1, 1, 1], "achievement_eat": [0] * 4},
        (False, True),
    ),
}


@pytest.mark.parametrize("name", FAMILY)
def test_episode_files_are_told_apart_and_keep_their_order(tmp_path, folder, name):
    extra, ending = FAMILY[name]
    for index in (9, 10):
        episode = {"observ": OBS[0] + index, "action": [0, 1, 2, 3], "reward": [0.0, 10, 20, 30]}
        save_npz(folder / f"20250101T000000_{index}_3.npz", episode | extra)
    data, report = imported(folder, tmp_path)
    assert (report.sources[0].format, report.sources[0].shift) == (name, "none")
    assert [episode["observ"][0, 0] for episode in data] == [9, 10]
    assert endings(data) == [ending] * 2


def test_episode_files_of_another_alignment_need_it_stated(tmp_path, folder):
    for e in range(2):
        save_npz(folder / f"ep{e}.npz", {"observ": OBS[e][:-1], "action": ACT[e], "reward": REW[e]})
    with pytest.raises(ConversionError, match="ep0.npz.*row 0.*--alignment"):
        imported(folder, tmp_path)
    check(imported(folder, tmp_path, alignment="from")[0], final=False, ended=UNKNOWN)


def test_a_stated_dreamer_folder_is_read_past_its_pickled_member(tmp_path, folder):
    for e in range(2):
        episode = {"observ": OBS[e], "action": [0, *ACT[e]], "reward": [0, *REW[e]]}
        save_npz(folder / f"ep{e}.npz", episode | {"info": np.array([Trap()] * len(OBS[e]))})
    data, report = imported(folder, tmp_path, source_format="planet")
    check(data, final=True, ended=UNKNOWN)
    assert any("pickled" in note and "info" in note for note in report.notes)


@pytest.mark.parametrize("name", ["data.pkl", "data.bin", "data.npz", "000/00/0/0.pt"])
def test_pickles_are_never_loaded(tmp_path, folder, name):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith("npz"):
        np.savez(path, episodes=np.array([Trap()]))
    else:
        path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ConversionError, match="pickle.*collector.Writer"):
        imported(folder if "/" in name else path, tmp_path)


def test_a_parent_folder_points_at_the_dataset_below(tmp_path, folder):
    (folder / "run").mkdir()
    dreamer_v3(folder / "run/replay")
    with pytest.raises(ConversionError, match="try .*run/replay"):
        imported(folder, tmp_path)


def test_an_option_that_the_format_has_no_use_for_is_refused(tmp_path, folder):
    with pytest.raises(collector.UsageError, match="--terminals.*robomimic"):
        imported(robomimic(folder), tmp_path, terminals="end")


def maze(folder, terminals, timeouts):
    rows = np.arange(12)
    arrays = {"observations": rows[:, None] * 1.0, "actions": rows + 1, "rewards": rows * 0.0}
    arrays |= {"terminals": np.isin(rows, terminals), "timeouts": np.isin(rows, timeouts)}
    return save_h5(folder / "maze.hdf5", arrays)


def test_antmaze_is_split_on_its_timeouts_alone(tmp_path, folder):
    data, report = imported(maze(folder, [2, 3, 4, 5], [5, 11]), tmp_path)
    assert [record.steps for record in data.records] == [6, 6]
    assert data[0]["info/terminals"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert any("AntMaze" in note for note in report.notes)


def test_runs_of_terminals_without_that_evidence_need_a_decision(tmp_path, folder):
    source = maze(folder, [2, 3, 4], [11])
    with pytest.raises(ConversionError, match="--terminals ignore"):
        imported(source, tmp_path)
    data, _ = imported(source, tmp_path, terminals="terminated")
    assert [record.steps for record in data.records] == [3, 1, 1, 7]
    assert endings(data) == [(True, False)] * 3 + [(False, True)]


def test_next_observations_show_a_reset_that_has_no_flag(tmp_path, folder):
    arrays = {**FLAT, "terminals": np.arange(5) == 4, "next_observations": AFTER}
    check(imported(save_h5(folder / "d.h5", arrays), tmp_path)[0], final=True, ended=UNKNOWN)


def test_the_next_episodes_reset_is_never_taken_as_a_final_observation(tmp_path, folder):
    arrays = {**FLAT, "terminals": LAST, "next_observations": np.roll(BEFORE, -1, 0)}
    check(imported(save_h5(folder / "d.h5", arrays), tmp_path)[0], final=False, ended=UNKNOWN)


def test_shuffled_transitions_need_a_decision(tmp_path, folder):
    arrays = {**FLAT, "terminals": LAST & False, "next_observations": AFTER}
    source = save_h5(folder / "d.h5", {name: rows[::-1] for name, rows in arrays.items()})
    with pytest.raises(ConversionError, match="--boundaries observations"):
        imported(source, tmp_path)
    data, _ = imported(source, tmp_path, boundaries="observations")
    assert [episode["observ"][:, 1].tolist() for episode in data][:2] == [[1, 2], [0, 1]]


def test_d4rl_infos_move_with_what_they_belong_to(tmp_path, folder):
    infos = {"infos/qpos": BEFORE[:, 1], "infos/action_log_probs": -FLAT["actions"]}
    data, _ = imported(save_h5(folder / "d.h5", {**FLAT, "terminals": LAST, **infos}), tmp_path)
    assert data[0]["info/qpos"].tolist() == [0, 1, 2, 0]
    assert data[0]["info/action_log_probs"].tolist() == [0, -1, -2, -3]


def test_arrays_of_unequal_length_are_refused(tmp_path, folder):
    source = save_h5(folder / "d.h5", {**FLAT, "terminals": LAST, "actions": np.arange(4)})
    with pytest.raises(ConversionError, match="'action' has 4 rows"):
        imported(source, tmp_path)


def test_isaac_lab_states_start_from_the_initial_one(tmp_path, folder):
    data, _ = imported(isaac_lab(folder), tmp_path)
    np.testing.assert_array_equal(data[0]["info/states/arm/q"], OBS[0])
    assert data[0]["actions"].tolist() == [0, 1, 2, 2]
    assert data.records[1].metadata == {"demo": "demo_10", "subsets": ["valid"]}


def test_dreamer_v3_follows_each_stream_and_reports_what_has_no_start(tmp_path, folder):
    one, other = stream(), stream()
    other["observ"] = other["observ"] + 100
    other["is_last"][3] = other["is_terminal"][3] = False  # abandoned
    save_chunk(folder, 0, "a", "c", one, 2, 5)
    save_chunk(folder, 1, "b", "d", other, 0, 2)
    save_chunk(folder, 2, "d", "x", other, 2, 6)
    save_chunk(folder, 3, "c", "y", one, 5, 7)
    data, report = imported(folder, tmp_path)
    assert [episode["observ"][:, 0].tolist() for episode in data] == [[1] * 3, [100] * 4, [101] * 2]
    assert endings(data) == [(False, True), (False, False), (False, False)]
    assert any("2 rows of episodes whose start" in note for note in report.notes)


def test_dreamer_v3_action_keys_are_asked_for(tmp_path, folder):
    arrays = stream()
    arrays["move"] = arrays["turn"] = arrays.pop("action")
    save_chunk(folder, 0, "a", "b", arrays, 0, 7)
    with pytest.raises(ConversionError, match="--map action="):
        imported(folder, tmp_path)
    episode = imported(folder, tmp_path, mapping={"action": "move,turn"})[0][0]
    assert episode["action/move"].tolist() == episode["action/turn"].tolist() == [0, 1, 2, 3]


def encoded(level, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.full((32, 32, 3), level, np.uint8)).save(file, format)
    return file.getvalue()


def test_stable_baselines_images_are_read_from_their_files(tmp_path, folder):
    (folder / "recorded_images").mkdir()
    paths = [f"/elsewhere/recorded_images/{row}.png" for row in range(5)]
    for row in range(5):
        (folder / f"recorded_images/{row}.png").write_bytes(encoded(row))
    arrays = {"obs": paths, "actions": FLAT["actions"], "episode_starts": np.roll(LAST, 1)}
    data, _ = imported(save_npz(folder / "expert.npz", arrays), tmp_path)
    assert data[1]["observ"][:, 0, 0, 0].tolist() == [3, 4, 4]


def test_lerobot_v3_finds_each_episode_in_a_shared_video(tmp_path, folder):
    pictures = [{"bytes": encoded(row), "path": None} for row in range(5)]
    lerobot(folder, "v3.0", {"wrist": pictures}, {"cam": {"dtype": "video", "shape": [3, 32, 32]}})
    save_video(folder / "cam-000-000.mp4", [0, 50, 100, 150, 200])
    data, _ = imported(folder, tmp_path)
    np.testing.assert_allclose(data[1]["cam"].mean((1, 2, 3)), [150, 200, 200], atol=8)
    assert data[1]["wrist"][:, 0, 0, 0].tolist() == [3, 4, 4]
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    collector.convert(url, tmp_path / "remote")
    np.testing.assert_array_equal(collector.Dataset(tmp_path / "remote")[1]["cam"], data[1]["cam"])
    collector.convert(folder, tmp_path / "light", videos=False)
    light = collector.Dataset(tmp_path / "light")
    assert light.records == data.records and "cam" not in light.schema

    save_video(folder / "cam-000-000.mp4", [0, 50, 100, 150])
    with pytest.raises(ConversionError, match="cam-000-000.mp4 has no frame at 0.400"):
        collector.convert(folder, tmp_path / "short")


def test_lerobot_paths_cannot_leave_the_dataset(tmp_path, folder):
    described = lerobot_v2(folder) / "meta/info.json"
    described.write_text(described.read_text().replace("data/chunk", "../chunk"))
    with pytest.raises(ConversionError, match="lies outside"):
        imported(folder, tmp_path)


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_as_its_own_library_writes_it(tmp_path, monkeypatch, storage, jpeg):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(
        observ=spaces.Box(0, 9, (2,)),
        same=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Box(0, 255, (32, 32), np.uint8), spaces.Text(5)]),
    )
    buffers = []
    for e, n in enumerate(STEPS):
        ramps = np.stack(
            [np.tile(np.arange(32, dtype=np.uint8) * t, (32, 1)) for t in range(n + 1)]
        )
        seen = {"observ": OBS[e], "same": np.full((n + 1, 32, 32, 3), 80, np.uint8)}
        seen["pair"] = (ramps, ["a" * (t + 1) for t in range(n + 1)])
        last = [False] * (n - 1) + [True]
        flags = {"terminations": last, "truncations": [False] * n}
        if e:
            flags = {"terminations": [False] * n, "truncations": last}
        infos = {"grid": np.ones((n + 1, 2, 3)), "t": np.arange(n + 1)}
        steps = {"observations": seen, "actions": ACT[e], "rewards": REW[e].tolist()}
        buffers.append(EpisodeBuffer(seed=e + 5, infos=infos, **steps, **flags))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        minari.create_dataset_from_buffers(
            "toy-v0",
            buffers,
            observation_space=space,
            action_space=spaces.Discrete(4),
            data_format=storage,
            jpeg_encoding=jpeg,
        )
    data, report = imported(tmp_path / "toy-v0", tmp_path)
    check(data, final=True, ended=KNOWN)
    assert any("JPEG" in note for note in report.notes) == jpeg
    assert data.schema.observation_space == space
    assert [record.seed for record in data.records] == [5, 6]
    episode = data[1]
    np.testing.assert_allclose(episode["pair/0"], ramps.astype(int), atol=3 * jpeg)
    np.testing.assert_allclose(episode["same"], np.full((3, 32, 32, 3), 80), atol=3 * jpeg)
    assert episode["pair/1"].tolist() == ["a", "aa", "aaa"]
    assert episode["info/grid"].shape == (3, 2, 3) and episode["info/t"].tolist() == [0, 1, 2]


def rlds(alignment=None):
    def steps(e):
        shared = np.zeros(2, np.float32)
        for t in range(STEPS[e] + 1):
            shared[:] = OBS[e][t]
            last = t == STEPS[e]
            action = t if alignment == 3 else (t + 1) * (not last)
            reward = 10.0 * t if alignment in (3, 4) else 10.0 * (t + 1) * (not last)
            step = {
                "observation": {"observ": shared, "step": t},
                "action": action,
                "reward": reward,
            }
            step |= {"is_first": t == 0, "is_last": last, "is_terminal": last and e == 0}
            step |= {"instruction": "zählen".encode(), "discount": float(not last)}
            if last and alignment == 2:
                step["action"] = None
                del step["reward"]
            yield step | ({"alignment": alignment} if alignment else {})

    yield {"steps": steps(0), "episode_metadata": {"file": b"a.npy"}}
    yield {"steps": steps(0), "invalid": True}
    yield {"steps": steps(1)}


@pytest.mark.parametrize("alignment", [None, 2, 3, 4])
def test_rlds_from_a_generator(tmp_path, alignment):
    data, report = imported(rlds(alignment), tmp_path)
    check(data, final=True, ended=KNOWN)
    assert data.records[0].metadata == {"episode_metadata/file": "a.npy"}
    assert data[1]["info/instruction"].tolist() == ["zählen"] * 3
    assert data[1]["obs_step"].tolist() == [0, 1, 2]
    assert any("invalid" in note for note in report.notes)


@pytest.mark.parametrize("alignment", [None, "from"])
def test_rlds_keeps_a_last_action_that_looks_real(tmp_path, alignment):
    episodes = [
        {"steps": {"observation": OBS[e][:-1], "action": ACT[e], "reward": REW[e]}} for e in (0, 1)
    ]
    check(imported(episodes, tmp_path, alignment=alignment)[0], final=False, ended=UNKNOWN)


def test_a_recording_survives_the_dreamer_v3_layout(tmp_path):
    with collector.CollectDataset(Counter(), tmp_path / "ours") as env:
        play(env)
    collector.convert(tmp_path / "ours", tmp_path / "v3", "dreamerv3")
    with np.load(next((tmp_path / "v3").rglob("*.npz"))) as chunk:
        assert chunk["action"].tolist() == [1, 2, 3, 0]
    (episode,) = imported(tmp_path / "v3", tmp_path)[0]
    for name, column in collector.Dataset(tmp_path / "ours")[0].items():
        np.testing.assert_array_equal(episode[name], column, err_msg=name)
