import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from toys import Counter, play

import collector
from collector import envs
from collector.dataset.dataset import view_of
from collector.schema.environment import environment_from_json

NEEDS = {"dmc": "dm_control", "atari": "ale_py", "Hopper-v5": "mujoco"}


def record(env, path, seeds=(0, 1), steps=25, **options):
    with collector.CollectDataset(env, path, **options) as env:
        for seed in seeds:
            env.reset(seed=seed)
            env.action_space.seed(seed or 0)
            for _ in range(steps):
                if any(env.step(env.action_space.sample())[2:4]):
                    break
    return path


def rewrite(source, target, change=lambda episode: None, environment=None, **fields):
    """Copy the episodes, altered, under the same or another description of their environment."""
    data = collector.Dataset(source)
    with collector.Writer(target) as writer:
        stored = view_of(data).index.part(0).environment
        writer._environment = environment_from_json(environment) if environment else stored
        for own, episode in zip(data.records, data, strict=True):
            episode = {name: rows for name, rows in episode.items() if not name.startswith("is_")}
            change(episode)
            ending = {"terminated": own.terminated, "truncated": own.truncated}
            writer.write(episode, **{"seed": own.seed, **ending, **fields})
    return target


def places(report):
    return [(one.index, one.row, one.column) for one in report.differences]


@pytest.fixture
def cartpole(tmp_path):
    return record(gymnasium.make("CartPole-v1"), tmp_path / "cartpole", steps=500)


@pytest.mark.parametrize(
    "descriptor, options",
    [
        ("CartPole-v1", {"max_steps": 8}),
        ("Pendulum-v1", {"max_steps": 6, "pixels": True, "size": [24, 32], "g": 5.0}),
        ("Hopper-v5", {"max_steps": 8}),
        ("dmc:walker-walk", {"max_steps": 4, "action_repeat": 2, "size": 32}),
        ("atari:Breakout", {"max_steps": 20, "repeat_action_probability": 0.25}),
        ("atari:Breakout", {"max_steps": 20, "preset": "deepmind"}),
    ],
)
def test_real_environments_replay_and_shifted_actions_do_not(tmp_path, descriptor, options):
    pytest.importorskip(NEEDS.get(descriptor.partition(":")[0], "gymnasium"))
    collector.collect(descriptor, tmp_path / "a", episodes=2, envs=2, seed=1, env_options=options)
    report = collector.replay(tmp_path / "a")
    assert report.ok and report.matched == [0, 1], report
    assert report.steps == collector.Dataset(tmp_path / "a").steps

    def delay(episode):
        episode["action"][1:] = episode["action"][:-1].copy()

    report = collector.replay(rewrite(tmp_path / "a", tmp_path / "b", delay))
    assert not report.ok and [one.index for one in report.differences] == [0, 1]
    assert all(one.row > 0 for one in report.differences)


@pytest.mark.parametrize("column, row", [("observ", 0), ("observ", 7), ("reward", 3)])
def test_the_first_row_and_column_that_differ_are_named(cartpole, tmp_path, column, row):
    def nudge(episode):
        episode[column][row:] += 1e-4

    changed = rewrite(cartpole, tmp_path / "b", nudge)
    assert places(collector.replay(changed)) == [(0, row, column), (1, row, column)]
    assert not collector.replay(changed, tolerance=5e-5).ok
    assert "within 0.001" in str(report := collector.replay(changed, tolerance=1e-3)) and report.ok


def test_one_wrong_action_shows_in_its_own_row(cartpole, tmp_path):
    def flip(episode):
        episode["action"][5] ^= 1

    report = collector.replay(rewrite(cartpole, tmp_path / "b", flip), indices=[-1])
    assert places(report) == [(1, 5, "observ")] and not report.matched


def test_endings_are_compared_where_they_are_known(tmp_path):
    data = record(Counter(3), tmp_path / "a", seeds=[0])
    for env, expected in [
        (functools.partial(Counter, 2), (2, "is_last")),
        (functools.partial(Counter, 4), (3, "is_terminal")),
        (functools.partial(Counter, 3, (True, True)), (3, "is_last")),
    ]:
        assert places(collector.replay(data, env)) == [(0, *expected)]
    unknown = rewrite(data, tmp_path / "b", terminated=None, truncated=None)
    assert collector.replay(unknown, Counter, env_options={"length": 4}).ok


def test_parts_rounding_and_running_episodes_replay(tmp_path, format):
    options = {"format": format, "part_bytes": 100, "dtypes": {"observ": "float16"}}
    with collector.CollectDataset(gymnasium.make("Pendulum-v1"), tmp_path, **options) as env:
        env.reset(seed=2**70)
        for _ in range(20):
            env.step(env.action_space.sample())
        env.flush(partial=True)
        assert collector.replay(tmp_path).steps == 20


def test_nested_values_nan_text_and_infos(tmp_path):
    class Nested(gymnasium.Env):
        action_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([spaces.Text(4)]))
        observation_space = spaces.Dict(
            x=spaces.Tuple([spaces.Box(0, 9, (2,))]), say=spaces.Text(4), left=spaces.Discrete(2)
        )

        def __init__(self, cost=1):
            self.cost = cost

        def reset(self, *, seed=None, options=None):
            return self.step({"a": 0, "b": ("",)})[0], {}

        def step(self, action):
            x = np.array([np.nan, action["a"]], np.float32)
            return (
                {"x": (x,), "say": action["b"][0], "left": 0},
                0.1,
                False,
                False,
                {"c": self.cost},
            )

    data = record(Nested(), tmp_path, [0], exclude=["left"], info_keys=["c"])
    assert collector.replay(data, Nested, columns=["info/c", "say"]).ok
    assert collector.replay(data, lambda: Nested(2)).ok
    assert places(collector.replay(data, lambda: Nested(2), columns="info/c")) == [(0, 1, "info/c")]
    assert places(collector.replay(data, "CartPole-v1")) == [(0, 0, "x/0")]


def test_unseeded_and_skipped_episodes_are_counted_and_never_pass(tmp_path):
    record(gymnasium.make("CartPole-v1"), tmp_path, [None])
    report = collector.replay(tmp_path)
    assert not report.ok and report.unseeded == [0] and "without a seed" in str(report)
    record(gymnasium.make("CartPole-v1"), tmp_path, [3])
    assert collector.replay(tmp_path).ok
    record(gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs), tmp_path, [4])
    report = collector.replay(tmp_path)
    assert not report.ok and (report.unseeded, report.matched, [*report.skipped]) == ([0], [1], [2])
    assert "Skipped 1 episode: The environment had the wrapper 'TransformReward'" in str(report)
    assert str(report).endswith(" 1 skipped, 1 unseeded.")


def test_damage_and_an_environment_that_raises_do_not_end_the_run(tmp_path):
    with collector.CollectDataset(Counter(), tmp_path) as env:
        play(env, 0), play(env, 1)
    data = collector.Dataset(tmp_path)
    (tmp_path / view_of(data).index.shard(0).name).unlink()
    report = collector.replay(data, lambda: Counter(observe=lambda t: np.array(t + 0 // (2 - t))))
    assert "no longer" in report.skipped[0] and places(report) == [(1, 2, "action")]
    assert "ZeroDivisionError" in report.differences[0].detail


@pytest.mark.parametrize("make", [gymnasium.make, envs.make])
def test_gymnasiums_wrappers_are_rebuilt_in_order(tmp_path, make):
    env = wrappers.RescaleAction(make("Pendulum-v1", g=3.0), np.zeros(1, "f4"), np.ones(1, "f4"))
    env = wrappers.TimeLimit(wrappers.RecordEpisodeStatistics(env), 9)
    env = wrappers.ReshapeObservation(wrappers.FrameStackObservation(env, 2), (3, 2))
    report = collector.replay(record(envs.Monitor(wrappers.ClipReward(env, -1, 0)), tmp_path))
    assert report.ok and report.steps == 18


@pytest.mark.parametrize(
    "id, options",
    [
        ("FrozenLake-v1", {"map_name": "8x8"}),
        ("Blackjack-v1", {}),
        ("ALE/Pong-v5", {}),
        ("FrozenLake-v1", {"desc": ["SF", "HG"]}),
        ("CartPole-v1", {"max_episode_steps": 4}),
    ],
)
def test_plain_gymnasium_environments_replay(tmp_path, id, options):
    if id.startswith("ALE"):
        pytest.importorskip("ale_py")
    assert collector.replay(record(gymnasium.make(id, **options), tmp_path, steps=6)).ok


@pytest.mark.parametrize("mode", ["sync", "async", "ours"])
def test_first_episodes_of_vector_environments_replay(tmp_path, mode):
    if mode == "ours":
        vector = envs.make_vector("CartPole-v1", 2, action_repeat=2)
    else:
        vector = gymnasium.make_vec("CartPole-v1", 2, mode)
    with collector.CollectVectorDataset(vector, tmp_path) as vector:
        vector.reset(seed=5)
        for _ in range(20):
            vector.step(np.ones(2, int))
    report = collector.replay(tmp_path)
    assert report.ok and len(report.matched) == 2 and report.unseeded


CARTPOLE = {"id": "CartPole-v1", "entry_point": gymnasium.spec("CartPole-v1").entry_point}
CARTPOLE |= {"max_episode_steps": 500}


def wrapped(name, entry_point, **kwargs):
    return {
        "spec": CARTPOLE
        | {"wrappers": [{"name": name, "entry_point": entry_point, "kwargs": kwargs}]}
    }


@pytest.mark.parametrize(
    "environment, advice",
    [
        ({"recipe": {"descriptor": "canary:build"}}, "give --env canary:build"),
        ({"recipe": {"descriptor": "canary:CartPole-v1"}}, "give --env canary:CartPole-v1"),
        ({"recipe": {"descriptor": "dmc:canary:build"}}, "names the code"),
        ({"recipe": {"descriptor": "canary:a b\x1b"}}, r"'canary:a b\\x1b'.*--env \.\.\."),
        ({"spec": {"id": "canary:CartPole-v1"}}, "give --env canary:CartPole-v1"),
        ({"spec": {"id": "Own-v0", "entry_point": "canary:build"}}, "--env MODULE:Own-v0"),
        ({"spec": CARTPOLE | {"entry_point": "canary:build"}}, "give --env CartPole-v1"),
        ({"spec": CARTPOLE | {"kwargs": {"env_id": "canary:X-v0"}}}, "--env-option env_id="),
        ({"spec": CARTPOLE | {"kwargs": {"also": {"canary:build": 1}}}}, "--env-option"),
        ({"spec": CARTPOLE | {"kwargs": {"render_mode": "canary:build"}}}, "--env-option"),
        ({"spec": CARTPOLE | {"omitted": ["physics"]}}, "'physics'.*--env MODULE:FUNCTION"),
        ({"recipe": {"descriptor": "Ant-v5", "kwargs": {"xml_file": "./a.xml"}}}, "xml_file=./a"),
        ({"recipe": {"descriptor": "Ant-v5", "kwargs": {"xml_file": 0}}}, "load code or a file"),
        ({"recipe": {"descriptor": "CartPole-v1", "wrappers": ["Own"]}}, "--env MODULE:FUNCTION"),
        (wrapped("ClipReward", "canary:build"), "--env MODULE:FUNCTION"),
        (wrapped("Own", "gymnasium.wrappers.common:gym.make", id="canary:X-v0"), "MODULE:FUNC"),
        (wrapped("NormalizeReward", "gymnasium.wrappers.a:NormalizeReward"), "episodes before"),
        ({"spec": {}}, "Name it with --env"),
    ],
)
def test_a_dataset_cannot_name_code_or_files(cartpole, tmp_path, monkeypatch, environment, advice):
    (tmp_path / "canary.py").write_text("build = None")
    monkeypatch.syspath_prepend(tmp_path)
    data = rewrite(cartpole, tmp_path / "b", environment=environment)
    with pytest.raises(collector.UsageError, match=advice):
        collector.replay(data)
    assert collector.replay(data, "CartPole-v1").ok
    assert "canary" not in sys.modules


def test_a_malformed_description_is_an_error_of_ours(cartpole, tmp_path):
    data = rewrite(cartpole, tmp_path / "b", environment={"spec": CARTPOLE | {"wrappers": 5}})
    with pytest.raises(collector.UsageError, match="Building the environment failed"):
        collector.replay(data)


def test_a_stored_video_wrapper_writes_nothing(cartpole, tmp_path):
    folder = tmp_path / "videos"
    stored = wrapped(
        "RecordVideo", "gymnasium.wrappers.rendering:RecordVideo", video_folder=str(folder)
    )
    assert collector.replay(rewrite(cartpole, tmp_path / "b", environment=stored)).ok
    assert not folder.exists()


def test_what_is_left_out_under_env_is_noted(tmp_path):
    record(wrappers.NormalizeReward(gymnasium.make("CartPole-v1", max_episode_steps=5)), tmp_path)
    report = collector.replay(tmp_path, "CartPole-v1", columns=["observ"])
    assert report.ok and report.steps == 10 and "'NormalizeReward'" in str(report)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"env": Counter()}, "function that builds"),
        ({"env": lambda: 5}, "must return a gymnasium.Env"),
        ({"env": "CartPol-v1"}, "Did you mean"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"indices": [2]}, "No episode 2"),
        ({"indices": 1}, "list of episode numbers"),
        ({"columns": ["action"]}, "cannot be compared"),
    ],
)
def test_bad_arguments_are_refused(cartpole, arguments, message):
    with pytest.raises(collector.UsageError, match=message):
        collector.replay(cartpole, **arguments)
