"""Every format holds the same two episodes, so that each import has one right answer.

Episode e observes (e, t), takes the action t into it and is paid 10t, for 3 and 2 steps.
"""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import collector

STEPS = (3, 2)
OBS = [np.array([[e, t] for t in range(n + 1)], np.float32) for e, n in enumerate(STEPS)]
ACT = [np.arange(1, n + 1) for n in STEPS]
REW = [10 * np.arange(1, n + 1, dtype=np.float32) for n in STEPS]
LAST = np.array([0, 0, 1, 0, 1], bool)
TERMINAL = np.array([0, 0, 1, 0, 0], bool)
KNOWN, UNKNOWN = [(True, False), (False, True)], [(None, None)] * 2
BEFORE, AFTER = np.concatenate([o[:-1] for o in OBS]), np.concatenate([o[1:] for o in OBS])
FLAT = {"observations": BEFORE, "actions": np.concatenate(ACT), "rewards": np.concatenate(REW)}
TASK = "put the bowl on the plate"


def save_h5(path, arrays, attributes=None):
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            file[name] = value
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


def save_npz(path, arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def imported(source, tmp_path, **options):
    report = collector.convert(source, tmp_path / "out", "parquet", **options)
    return collector.Dataset(tmp_path / "out"), report


def endings(data):
    return [(record.terminated, record.truncated) for record in data.records]


def check(data, *, final, ended, key="observ", rewards=True):
    assert endings(data) == ended
    for episode, obs, act, rew in zip(data, OBS, ACT, REW, strict=True):
        np.testing.assert_array_equal(episode[key], obs if final else [*obs[:-1], obs[-2]])
        assert episode["action"].ravel().tolist() == [0, *act]
        assert episode["reward"].tolist() == [0, *rew * rewards]
        real = episode.get("has_observation", np.ones(len(obs), bool))
        assert real.tolist() == [True] * len(act) + [final]


def d4rl(path):
    flags = {"terminals": TERMINAL[:, None].astype("f4"), "timeouts": LAST & ~TERMINAL}
    return save_h5(path / "d.hdf5", {**FLAT, **flags, "metadata/weights": np.ones(5)})


def d4rl_with_next(path):
    return save_h5(path / "d.h5", {**FLAT, "terminals": LAST, "next_observations": AFTER})


def ogbench(path):
    arrays = {"observations": np.asfortranarray(BEFORE), "actions": FLAT["actions"].astype(">i4")}
    return save_npz(path / "cube-v0.npz", {**arrays, "terminals": LAST, "qpos": BEFORE})


def d3rlpy_1(path):
    early = TERMINAL | np.roll(TERMINAL, -1)
    return save_h5(path / "d.h5", {**FLAT, "terminals": early, "episode_terminals": LAST})


def d3rlpy_2(path):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 2}
    for e in range(2):
        arrays |= {f"observations_{e}": OBS[e][:-1], f"actions_{e}": ACT[e][:, None]}
        arrays |= {f"rewards_{e}": REW[e][:, None], f"terminated_{e}": e == 0}
    return save_h5(path / "d.h5", arrays)


def stable_baselines(path):
    arrays = {"obs": BEFORE, "actions": FLAT["actions"][:, None], "rewards": FLAT["rewards"]}
    return save_npz(path / "expert.npz", {**arrays, "episode_starts": np.roll(LAST, 1)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def imitation(path):
    arrays = {"obs": np.concatenate(OBS), "acts": FLAT["actions"], "rews": FLAT["rewards"]}
    arrays |= {"indices": [3], "terminal": [True, True], "infos": np.array([Trap()] * 5)}
    return save_npz(path / "final.npz", arrays)


def imitation_folder(path):
    columns = {"obs": [o.tolist() for o in OBS], "acts": ACT, "rews": REW, "terminal": [True] * 2}
    table = pa.table({**columns, "infos": [["{}"] * 3, ["{}"] * 2]})
    with pa.ipc.new_stream(path / "data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    files = [{"filename": "data-00000-of-00001.arrow"}]
    (path / "state.json").write_text(json.dumps({"_data_files": files}))
    (path / "dataset_info.json").write_text(json.dumps({"features": dict.fromkeys(columns, {})}))
    return path


def stable_worldmodel(path):
    arrays = {
        "observ": np.concatenate(OBS),
        "action": np.concatenate([[*a, -(2**63)] for a in ACT]),
        "reward": np.concatenate([[np.nan, *r] for r in REW]),
        "terminated": [np.nan, 0, 0, 1, np.nan, 0, 0],
        "truncated": [np.nan, 0, 0, 0, np.nan, 0, 1],
        "step_idx": [0, 1, 2, 3, 0, 1, 2],
    }
    return save_h5(path / "d.h5", {**arrays, "ep_len": [4, 3], "ep_offset": [0, 4]})


def demos(path, attributes, **columns):
    arrays = {
        f"data/demo_{number}/{name}": values[e]
        for e, number in enumerate((9, 10))
        for name, values in {"actions": ACT, **columns}.items()
    }
    return save_h5(path / "d.hdf5", {**arrays, "mask/valid": [b"demo_10"]}, {"data": attributes})


def robomimic(path):
    seen = {"obs/observ": [o[:-1] for o in OBS], "next_obs/observ": [o[1:] for o in OBS]}
    dones = [np.ones(n) for n in STEPS]
    return demos(path, {"env_args": '{"env_name": "Lift"}'}, rewards=REW, dones=dones, **seen)


def isaac_lab(path):
    columns = {"obs/observ": [o[:-1] for o in OBS], "obs/actions": [a - 1 for a in ACT]}
    columns |= {"states/arm/q": [o[1:] for o in OBS], "initial_state/arm/q": [o[:1] for o in OBS]}
    return demos(path, {"env_args": "{}"}, **columns)


def stream(**extra):
    first = np.array([1, 0, 0, 0, 1, 0, 0], bool)
    return {
        "observ": np.concatenate(OBS),
        "action": np.concatenate([[*a, 0] for a in ACT]).astype(np.int32),
        "reward": np.concatenate([[0, *r] for r in REW]).astype(np.float32),
        "is_first": first,
        "is_last": np.roll(first, -1),
        "is_terminal": np.arange(7) == 3,
        **(extra or {"stepid": np.zeros((7, 20), np.uint8), "dyn/deter": np.ones((7, 4))}),
    }


def save_chunk(path, second, own, successor, arrays, start, stop, uncut=False):
    name = f"20250101T0000{second:02d}F000001-{own * 22}-{successor * 22}-{stop - start}.npz"
    rows = {key: values[start:stop] for key, values in arrays.items()}
    if uncut:
        rows = {key: np.concatenate([values, np.ones_like(values)]) for key, values in rows.items()}
    save_npz(path / name, rows)


def dreamer_v3(path):
    save_chunk(path, 0, "b", "a", stream(), 0, 2)
    save_chunk(path, 1, "a", "c", stream(), 2, 7)
    return path


def dreamer_v3_of_2023(path):
    arrays = stream(id=np.zeros((7, 16), np.uint8), reset=np.zeros(7, bool))
    save_chunk(path, 0, "a", "b", arrays, 0, 5, uncut=True)
    save_chunk(path, 1, "b", "0", arrays, 5, 7, uncut=True)
    return path


def lerobot(path, version, extra=None, features=None):
    columns = {
        "observ": pa.FixedSizeListArray.from_arrays(BEFORE.ravel(), 2),
        "action": FLAT["actions"],
        "next.reward": FLAT["rewards"],
        "next.done": LAST,
        "episode_index": [0, 0, 0, 1, 1],
        "timestamp": np.array([0, 0.1, 0.2, 0, 0.1], np.float32),
    }
    table = pa.table({**columns, **(extra or {})})
    described = {
        "codebase_version": version,
        "fps": 10,
        "chunks_size": 1,
        "features": features or {},
    }
    listed = [{"episode_index": e, "length": n, "tasks": ["Count."]} for e, n in enumerate(STEPS)]
    for folder in ("meta/episodes/chunk-000", "data/chunk-000", "data/chunk-001"):
        (path / folder).mkdir(parents=True)
    if version == "v3.0":
        described["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        described["video_path"] = "{video_key}-{chunk_index:03d}-{file_index:03d}.mp4"
        for row, start in zip(listed, (0.0, 0.3), strict=True):
            row |= {"data/chunk_index": 0, "data/file_index": 0, "videos/cam/from_timestamp": start}
            row |= {"videos/cam/chunk_index": 0, "videos/cam/file_index": 0}
        episodes = pa.Table.from_pylist(listed)
        pq.write_table(episodes, path / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(table, path / "data/chunk-000/file-000.parquet")
    else:
        described["data_path"] = "data/chunk-{episode_chunk:03d}/e{episode_index:06d}.parquet"
        (path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
        pq.write_table(table[:3], path / "data/chunk-000/e000000.parquet")
        pq.write_table(table[3:], path / "data/chunk-001/e000001.parquet")
    (path / "meta/info.json").write_text(json.dumps(described))
    return path


def lerobot_v2(path):
    return lerobot(path, "v2.0")


def lerobot_v3(path):
    return lerobot(path, "v3.0", {"next.truncated": LAST & ~TERMINAL})


def save_video(path, levels):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=10, width=32, height=32)
        for level in levels:
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), level, np.uint8), "rgb24")
            container.mux(video.encode(frame))
        container.mux(video.encode())


def minari(path, padded=False):
    arrays = {}
    for e in range(2):
        own = {"actions": ACT[e], "rewards": REW[e], "terminations": ACT[e] == len(ACT[e])}
        own |= {"truncations": ACT[e] < 0, "infos/noisy": ACT[e] + 0.5}
        own = {name: np.append(v, v[:padded] * 0) for name, v in own.items()}
        arrays |= {f"episode_{e}/{n}": v for n, v in (own | {"observations": OBS[e]}).items()}
    (path / "data").mkdir()
    save_h5(path / "data/main_data.hdf5", arrays)
    box = {"type": "Box", "dtype": "float32", "shape": [2], "low": 0, "high": 9}
    spaces = {"observation_space": box, "action_space": {"type": "Discrete", "n": 4}}
    (path / "data/metadata.json").write_text(json.dumps({"data_format": "hdf5", **spaces}))
    return path


def libero(path, name="bowl_demo.hdf5", scale=1):
    """The position is the sum of the actions so far. `states` are from before each action."""
    arrays = {}
    for e in range(2):
        actions = scale * ACT[e][:, None] * 1.0
        after, done = actions.cumsum(0), np.uint8(ACT[e] == ACT[e][-1])
        own = {"actions": actions, "obs/ee_pos": after, "robot_states": after}
        own |= {"states": 100 + after - actions, "rewards": done, "dones": done}
        arrays |= {f"data/demo_{e}/{key}": values for key, values in own.items()}
    described = {"problem_info": json.dumps({"language_instruction": f'"{TASK}"'})}
    described |= {"env_args": '{"env_name": "Tabletop"}', "macros_image_convention": "opengl"}
    return save_h5(path / name, arrays, {"data": described})


def rlds_episode(last_action, last_reward, start=0):
    row = np.arange(4)
    steps = {"observation": start + row * 1.0, "action": [1.0, 2, 3, last_action]}
    steps |= {"reward": [0.0, 0, 0, last_reward], "said": ["go"] * 4}
    return {"steps": steps | {"is_last": row == 3, "is_terminal": row == 3}}
