"""The recorders outside each of Gymnasium's own wrappers."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector

import collector
from collector.schema.values import flatten

pytestmark = pytest.mark.filterwarnings("ignore", "error::collector.CollectorWarning")
WIDE = spaces.Box(-9, 9, (2,), np.float64)


class Toy(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}
    render_mode = "rgb_array"

    def __init__(self, kind="state", length=3):
        self.kind, self.length = kind, length
        state, image = spaces.Box(0, 9, (2,)), spaces.Box(0, 255, (4, 4, 3), np.uint8)
        both = spaces.Dict(a=state, b=spaces.Discrete(9))
        self.observation_space = {"state": state, "image": image, "dict": both}[kind]
        self.action_space = spaces.Box(-1, 1, (2,))

    def _look(self):
        state = np.float32([self.t, 1])
        return {"state": state, "image": self.render(), "dict": {"a": state, "b": self.t}}[
            self.kind
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._look(), {"t": 0}

    def step(self, action):
        self.t += 1
        return self._look(), float(self.t), self.t >= self.length, False, {"t": self.t}

    def render(self):
        return np.full((4, 4, 3), 20 * self.t, np.uint8)


def doubled(observation):
    return np.float64(observation) * 2


#: By name, the kind of observation and the arguments.
BOTH = {
    "TransformObservation": ("state", doubled, WIDE),
    "FilterObservation": ("dict", ["b"]),
    "FlattenObservation": ("dict",),
    "GrayscaleObservation": ("image",),
    "ResizeObservation": ("image", (2, 2)),
    "ReshapeObservation": ("state", (2, 1)),
    "RescaleObservation": ("state", np.float32(-1), np.float32(1)),
    "DtypeObservation": ("state", np.float64),
    "NormalizeObservation": ("state",),
    "TransformAction": ("state", np.negative, None),
    "ClipAction": ("state",),
    "RescaleAction": ("state", np.float32(0), np.float32(5)),
    "TransformReward": ("state", np.negative),
    "ClipReward": ("state", 0, 2),
    "NormalizeReward": ("state",),
    "RecordEpisodeStatistics": ("state",),
    "HumanRendering": ("state",),
}
SINGLE = BOTH | {
    "DelayObservation": ("dict", 1),
    "DiscretizeObservation": ("state", 4),
    "FrameStackObservation": ("dict", 2),
    "MaxAndSkipObservation": ("image", 2),
    "AddRenderObservation": ("state", False),
    "TimeAwareObservation": ("state",),
    "DiscretizeAction": ("state", 3),
    "StickyAction": ("state", 0.5),
    "RepeatAction": ("state", 2),
    "TimeLimit": ("state", 2),
    "Autoreset": ("state",),
    "PassiveEnvChecker": ("state",),
    "OrderEnforcing": ("state",),
    "AddWhiteNoise": ("image", 0.5),
    "ObstructView": ("image", 0.25, 1),
    "RenderCollection": ("state",),
}
VECTOR = BOTH | {
    "TransformObservation": ("state", doubled, None, WIDE),
    "VectorizeTransformObservation": ("dict", wrappers.FlattenObservation),
    "VectorizeTransformAction": ("state", wrappers.ClipAction),
    "VectorizeTransformReward": ("state", lambda env: wrappers.ClipReward(env, 0, 2)),
    "DictInfoToList": ("dict",),
}


def columns(observation, index=...):
    nested = observation if isinstance(observation, dict) else {"observ": observation}
    return {name: np.asarray(leaf)[index].tolist() for name, leaf in flatten(nested)}


def assert_stored(data, expected):
    """`expected` has each episode as a list of `(columns, reward)`."""
    expected = [rows for rows in expected if len(rows) > 1]
    assert len(data) == len(expected) > 1
    for episode, rows in zip(data, expected, strict=True):
        assert episode["reward"].tolist() == [np.float32(reward) for _, reward in rows]
        assert episode["info/t"][0] == 0 < episode["info/t"][-1]
        for name in rows[0][0]:
            assert episode[name].tolist() == [own[name] for own, _ in rows]


@pytest.mark.parametrize("name", [name for name in SINGLE if hasattr(wrappers, name)])
def test_a_single_recorder_stores_what_the_wrapper_gives(tmp_path, name):
    if name == "ResizeObservation":
        pytest.importorskip("cv2")
    kind, *arguments = SINGLE[name]
    inner = getattr(wrappers, name)(wrappers.TimeLimit(Toy(kind), 9), *arguments)
    with collector.CollectDataset(
        inner, tmp_path, "parquet", info_keys=["t", "episode"][: 1 + ("Stat" in name)]
    ) as env:
        expected, done = [[(columns(env.reset(seed=0)[0]), 0)]], False
        for _ in range(8):
            if done:
                first = env.step(np.float32([0, 0])) if name == "Autoreset" else env.reset()
                expected.append([(columns(first[0]), 0)])
            observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            expected[-1].append((columns(observation), reward))
            done = terminated or truncated
    assert_stored(collector.Dataset(tmp_path), expected)


def vector_loop(envs, mode):
    """For each of two environments, the episodes that a plain loop sees."""
    observation, _ = envs.reset(seed=0)
    expected, ended = [[[(columns(observation, i), 0)]] for i in range(2)], np.zeros(2, bool)
    envs.action_space.seed(0)
    for _ in range(9):
        restarting = ended & (mode == "NextStep")
        observation, reward, ended, _, info = copy.deepcopy(envs.step(envs.action_space.sample()))
        for i in range(2):
            seen = columns(observation, i)
            if ended[i] and mode == "SameStep":
                final = info[i]["final_obs"] if isinstance(info, list) else info["final_obs"][i]
                expected[i][-1].append((columns(final), reward[i]))
            if restarting[i] or (ended[i] and mode == "SameStep"):
                expected[i].append([(seen, 0)])
            else:
                expected[i][-1].append((seen, reward[i]))
        if mode == "Disabled" and ended.any():
            observation, _ = envs.reset(options={"reset_mask": ended.copy()})
            for i in np.flatnonzero(ended):
                expected[i].append([(columns(observation, i), 0)])
    return expected


@pytest.mark.parametrize("name", [name for name in VECTOR if hasattr(vector, name)])
def test_a_vector_recorder_stores_what_the_wrapper_gives(tmp_path, name):
    if name in ("ResizeObservation", "HumanRendering"):
        pytest.importorskip("cv2")
    kind, *arguments = VECTOR[name]

    def make(mode):
        makers = [lambda: Toy(kind, 3), lambda: Toy(kind, 4)]
        return getattr(vector, name)(SyncVectorEnv(makers, autoreset_mode=mode), *arguments)

    for mode in ("NextStep", "SameStep", "Disabled"):
        try:
            expected = vector_loop(make(mode), mode)
        except (ValueError, AssertionError):  # The wrapper itself does not support this mode.
            assert mode != "NextStep"
            continue
        keys = ["t", "episode"] if "Statistics" in name else ["t"]
        with collector.CollectVectorDataset(
            make(mode), tmp_path / mode, "parquet", info_keys=keys
        ) as envs:
            assert vector_loop(envs, mode) == expected
        data = collector.Dataset(tmp_path / mode)
        for i in range(2):
            assert_stored(data.filter(lambda r, i=i: r.metadata["env_index"] == i), expected[i])
