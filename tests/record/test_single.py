import contextlib
import pickle
import shutil
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from recorders import KINDS, Player
from toys import Counter, assert_same, play

import collector
from collector import CollectDataset, Dataset, SchemaError, UsageError


def test_row_t_holds_the_action_that_caused_observation_t(tmp_path, format):
    with CollectDataset(Counter(), tmp_path, format) as env:
        play(env, seed=2**64 - 1)
    data = Dataset(tmp_path)
    assert_same(
        data[0],
        {
            "observ": np.array([0, 1, 2, 3]),
            "action": np.array([0, 1, 2, 3]),
            "reward": np.array([0, 10, 20, 30], np.float32),
            "is_first": np.array([1, 0, 0, 0], bool),
            "is_last": np.array([0, 0, 0, 1], bool),
            "is_terminal": np.array([0, 0, 0, 1], bool),
        },
    )
    (record,) = data.records
    assert (record.steps, record.total_reward, record.seed) == (3, 60.0, 2**64 - 1)


def test_one_step_episode_keeps_its_final_observation(tmp_path, format):
    with CollectDataset(Counter(1), tmp_path, format) as env:
        play(env)
    assert Dataset(tmp_path)[0]["observ"].tolist() == [0, 1]


def test_endings_are_told_apart(tmp_path, format):
    endings = [(True, False), (False, True), (np.True_, np.True_)]
    for ending in endings:
        with CollectDataset(Counter(ending=ending), tmp_path, format) as env:
            play(env)
    data = Dataset(tmp_path)
    assert [(r.terminated, r.truncated) for r in data.records] == endings
    assert [episode["is_terminal"][-1] for episode in data] == [True, False, True]


def test_reused_buffers_are_copied(tmp_path, format):
    shared = {"x": np.zeros(2, np.float32)}

    def observe(t):
        shared["x"][:] = t
        return shared

    class Scribbler(gymnasium.Wrapper):
        def step(self, action):
            action[:] = -1
            return self.env.step(0)

    inner = Scribbler(Counter(space=spaces.Dict(x=spaces.Box(0, 9, (2,))), observe=observe))
    inner.action_space = spaces.Box(-9, 9, (1,))
    action = np.zeros(1, np.float32)
    with CollectDataset(inner, tmp_path, format) as env:
        env.reset()
        for t in (1, 2, 3):
            action[:] = t
            env.step(action)
    (episode,) = Dataset(tmp_path)
    assert episode["x"][:, 0].tolist() == episode["action"][:, 0].tolist() == [0, 1, 2, 3]


def test_infos_fill_missing_rows_with_zeros(tmp_path, format):
    inner = Counter(inform=lambda t: {"x": t + 7, "cost": t / 2, "y": 1} if t else {"x": 7})
    with CollectDataset(inner, tmp_path, format, info_keys=["x", "cost"]) as env:
        play(env)
        play(env)
    for episode in Dataset(tmp_path):
        assert episode["info/x"].tolist() == [7, 8, 9, 10]
        assert episode["info/cost"].tolist() == [0, 0.5, 1, 1.5]
        assert "info/y" not in episode


def test_an_info_key_that_never_came_is_reported(tmp_path):
    env = CollectDataset(Counter(), tmp_path, info_keys=["sucess"])
    play(env)
    with pytest.warns(collector.CollectorWarning, match="sucess"):
        env.close()


def test_every_fixed_space_is_stored_and_described(tmp_path, format):
    space = spaces.Dict(
        arm=spaces.Dict(
            joints=spaces.Box(-np.inf, 1, (2, 3), np.float16), on=spaces.MultiBinary(3)
        ),
        pair=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiDiscrete([[2, 3], [4, 5]])]),
        mission=spaces.Text(9, min_length=0, charset="aé✓ "),
        mask2=spaces.Box(0, 1, (2,), np.bool_),
        nothing=spaces.Box(0, 1, (0,)),
    )
    space.seed(0)
    seen = [space.sample() for _ in range(4)]
    inner = Counter(space=space, observe=seen.__getitem__)
    inner.action_space = spaces.Dict(
        pick=spaces.Discrete(3, start=1), say=spaces.Tuple([spaces.Text(3), spaces.Box(0, 1, (2,))])
    )
    with CollectDataset(inner, tmp_path, format) as env:
        env.reset()
        for _ in range(3):
            env.step({"pick": 2, "say": ("hi", [0.1, 1])})
    data = Dataset(tmp_path)
    expected = {
        "arm/joints": [o["arm"]["joints"] for o in seen],
        "arm/on": [o["arm"]["on"] for o in seen],
        "pair/0": [o["pair"][0] for o in seen],
        "pair/1": [o["pair"][1] for o in seen],
        **{key: [o[key] for o in seen] for key in ("mission", "mask2", "nothing")},
        "action/pick": [0, 2, 2, 2],
        "action/say/0": ["", "hi", "hi", "hi"],
        "action/say/1": np.array([[0, 0]] + [[0.1, 1]] * 3, np.float32),
        "reward": np.array([0, 10, 20, 30], np.float32),
    }
    assert_same(data[0], {name: np.array(values) for name, values in expected.items()})
    assert data.schema.observation_space["arm"] == space["arm"]
    assert data.schema.observation_space["pair"] == space["pair"]
    assert data.schema.action_space == inner.action_space
    assert collector.verify(tmp_path).ok


@pytest.mark.parametrize(
    "leaf", [spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)]
)
def test_a_leaf_of_varying_shape_is_refused_by_name_and_can_be_left_out(tmp_path, format, leaf):
    space = spaces.Dict(t=spaces.Discrete(9), arm=spaces.Dict(mesh=leaf))
    inner = Counter(space=space, observe=lambda t: {"t": t, "arm": {"mesh": object()}})
    with pytest.raises(SchemaError, match=r"exclude=\['arm/mesh'\]"):
        CollectDataset(inner, tmp_path, format)
    with CollectDataset(inner, tmp_path, format, exclude=["arm/mesh"]) as env:
        play(env)
    assert Dataset(tmp_path)[0]["t"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("key", ["action", "Step", "mask", "episode_id", "info", "REWARD"])
def test_reserved_observation_keys_are_refused(tmp_path, key):
    with pytest.raises(SchemaError, match=f"'{key}'.*Rename"):
        CollectDataset(Counter(space=spaces.Dict({key: spaces.Discrete(2)})), tmp_path)
    space = spaces.Dict({key: spaces.Discrete(2), "t": spaces.Discrete(9)})
    inner = Counter(space=space, observe=lambda t: {key: 0, "t": t})
    with CollectDataset(inner, tmp_path, exclude=[key]) as env:
        play(env)
    (episode,) = Dataset(tmp_path)
    assert episode["t"].tolist() == episode["action"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("last", [3, 2])
def test_dreamer_style_flags_are_accepted_when_they_agree(tmp_path, last):
    def observe(t):
        return {"t": t, "reward": 10.0 * t, "is_first": t == 0, "is_last": t == last}

    space = spaces.Dict(t=spaces.Discrete(9), is_first=spaces.Box(0, 1, (), bool))
    refusal = pytest.raises(SchemaError, match="is_last") if last == 2 else contextlib.nullcontext()
    with CollectDataset(Counter(space=space, observe=observe), tmp_path) as env, refusal:
        play(env)
    assert Dataset(tmp_path).steps == (3 if last == 3 else 1)


def test_recording_is_transparent(tmp_path):
    def run(env):
        np.random.seed(0)
        env.action_space.seed(0)
        trace = [env.reset(seed=0)]
        for _ in range(100):
            trace.append(env.step(env.action_space.sample()))
            if any(trace[-1][2:4]):
                trace.append(env.reset())
        env.close()
        return pickle.dumps((trace, env.np_random.random(), np.random.random()))

    assert run(CollectDataset(gymnasium.make("CartPole-v1"), tmp_path)) == run(
        gymnasium.make("CartPole-v1")
    )
    data = Dataset(tmp_path)
    assert data.steps == 100
    assert data.schema.env_spec["id"] == "CartPole-v1"
    assert data.schema.env_spec["wrappers"] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_gymnasiums_checker_passes(tmp_path, name):
    with CollectDataset(gymnasium.make(name), tmp_path) as env:
        check_env(env, skip_render_check=True)
    assert collector.verify(tmp_path).ok


@pytest.mark.parametrize("keep", [True, False])
def test_cut_episodes_are_marked_or_dropped(tmp_path, format, keep):
    with CollectDataset(Counter(), tmp_path, format, keep_partial=keep) as env:
        env.reset()
        env.reset()
        env.step(1)
        play(env)
        env.reset()
        env.step(1)
        env.step(2)
    data = Dataset(tmp_path)
    found = [(r.steps, r.terminated, r.truncated) for r in data.records]
    assert found == (
        [(1, False, False), (3, True, False), (2, False, False)] if keep else [(3, True, False)]
    )
    assert all(episode["is_last"][-1] for episode in data)


@pytest.mark.parametrize("flush_seconds", [0, 60])
@pytest.mark.parametrize("partial", [False, True])
def test_annotations_and_tags_land_on_their_rows(tmp_path, format, flush_seconds, partial):
    called = []
    options = {"flush_seconds": flush_seconds, "on_episode": called.append}
    with CollectDataset(Counter(), tmp_path, format, **options) as env:
        play(env)
        env.reset()
        env.tag(policy="random")
        for t in range(3):
            env.annotate(value=np.float32(t + 1))
            env.annotate_action(log_prob=-1.0 - t)
            env.step(t + 1)
            if partial and t < 2:
                env.flush(partial=True)
        env.annotate(value=np.float32(4))
        env.tag(success=np.True_)
    data = Dataset(tmp_path)
    assert data[0]["value"].tolist() == data[0]["log_prob"].tolist() == [0, 0, 0, 0]
    assert data[1]["value"].tolist() == [1, 2, 3, 4]
    assert data[1]["log_prob"].tolist() == [0, -1, -2, -3]
    assert data[1]["is_last"].tolist() == data[1]["is_terminal"].tolist() == [0, 0, 0, 1]
    assert [r.metadata for r in data.records] == [{}, {"policy": "random", "success": True}]
    assert [r.total_reward for r in data.records] == [60, 60]
    assert len(called) == 2
    assert_same(called[1], data[1])
    assert collector.verify(tmp_path).ok
    if format == "npz" and flush_seconds and not partial:
        assert len(list(tmp_path.iterdir())) == 2


def test_annotations_are_checked(tmp_path):
    with CollectDataset(Counter(), tmp_path) as env:
        with pytest.raises(UsageError, match="reset"):
            env.tag(a=1)
        env.reset()
        for name in ("reward", "observ", "Mask"):
            with pytest.raises(SchemaError, match=name):
                env.annotate(**{name: 1})
        env.annotate(value=1.0)
        with pytest.raises(SchemaError, match="'value'.*shape"):
            env.annotate(value=[1.0, 2.0])
        with pytest.raises(SchemaError, match="loss"):
            env.tag(loss=float("nan"))
        env.step(1)
    assert Dataset(tmp_path)[0]["value"].tolist() == [1, 0]


def test_without_a_path_only_the_callback_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []
    env = CollectDataset(Counter(), None, on_episode=lambda e, record: seen.append((e, record)))
    play(env, seed=4)
    ((episode, record),) = seen
    assert (episode["observ"].tolist(), record.seed) == ([0, 1, 2, 3], 4)
    env.close()
    assert not list(tmp_path.iterdir())


def test_a_callback_cannot_change_or_cost_the_episode(tmp_path):
    def vandal(episode):
        episode["observ"][:] = 9
        raise KeyError("mine")

    with CollectDataset(Counter(), tmp_path, on_episode=vandal) as env, pytest.raises(KeyError):
        play(env)
    assert Dataset(tmp_path)[0]["observ"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("bad", [None, "two", object(), np.zeros(2, int), 0.5, [[1], [2, 3]]])
def test_a_bad_value_fails_at_its_step_and_costs_no_finished_episode(tmp_path, format, bad):
    inner = Counter()
    with CollectDataset(inner, tmp_path, format) as env:
        play(env)
        inner.observe = lambda t: bad if t == 2 else t
        env.reset()
        env.step(1)
        with pytest.raises(SchemaError, match="'observ'"):
            env.step(2)
        with pytest.warns(collector.CollectorWarning, match="not recorded"):
            env.step(3)
        inner.observe = None
        play(env)
    assert [e["observ"].tolist() for e in Dataset(tmp_path)] == [[0, 1, 2, 3], [0, 1], [0, 1, 2, 3]]


@pytest.mark.parametrize("bad", [1.5, [1, 2], "left", 2**70])
def test_a_bad_action_is_refused_before_it_is_taken(tmp_path, bad):
    with CollectDataset(Counter(), tmp_path) as env:
        env.reset()
        with pytest.raises(SchemaError, match="'action'"):
            env.step(bad)
        assert env.step(1)[0] == 1
    assert Dataset(tmp_path)[0]["action"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("first", "later", "stored"),
    [
        (0, np.float32(0.1), "float32"),
        (0.1, np.float32(0.1), "float64"),
        (np.float32(1), 0.1, "float64"),
    ],
)
def test_observations_keep_the_dtype_of_the_first_step(tmp_path, first, later, stored):
    inner = Counter(space=spaces.Box(0, 1, ()), observe=lambda t: later if t else first)
    with CollectDataset(inner, tmp_path) as env:
        play(env)
        play(env)
    for episode in Dataset(tmp_path):
        assert episode["observ"].dtype == stored
        assert episode["observ"].tolist() == [float(first)] + [float(later)] * 3


def test_chosen_dtypes_round_but_never_overflow(tmp_path):
    inner = Counter(9, space=spaces.Box(0, np.inf, (), np.float64), observe=lambda t: 0.1 * 100**t)
    with CollectDataset(inner, tmp_path, dtypes={"observ": "float16", "reward": "float64"}) as env:
        env.reset()
        env.step(1)
        env.step(2)
        with pytest.raises(SchemaError, match="'observ'"):
            env.step(3)
    (episode,) = Dataset(tmp_path)
    assert episode["observ"].tobytes() == np.array([0.1, 10, 1000], np.float16).tobytes()
    assert episode["reward"].dtype == np.float64


def test_vector_rewards_keep_their_shape(tmp_path, format):
    inner = gymnasium.wrappers.TransformReward(Counter(), lambda r: np.array([r, 1.0]))
    with CollectDataset(inner, tmp_path, format) as env:
        play(env)
    data = Dataset(tmp_path)
    assert data[0]["reward"].tolist() == [[0, 0], [10, 1], [20, 1], [30, 1]]
    assert data.records[0].total_reward == 63


def test_another_schema_is_refused_at_the_first_step(tmp_path, format):
    with CollectDataset(Counter(), tmp_path, format) as env:
        play(env)
    with CollectDataset(Counter(observe=np.int8), tmp_path) as env:
        env.reset()
        with pytest.raises(SchemaError, match="'observ' is int8"):
            env.step(1)
    assert len(Dataset(tmp_path)) == 1


def test_a_long_episode_reaches_the_disk_in_parts_and_grows(tmp_path, format):
    with CollectDataset(Counter(50), tmp_path, format, part_bytes=200, flush_seconds=0) as env:
        env.reset()
        for t in range(1, 26):
            env.step(t)
        data = Dataset(tmp_path)
        assert 10 < data.steps < 25
        env.flush(partial=True)
        assert (data.refresh(), data.steps, data[0]["is_last"].any()) == (0, 25, False)
        for t in range(26, 51):
            env.step(t)
    data.refresh()
    (episode,) = data
    assert episode["observ"].tolist() == episode["action"].tolist() == list(range(51))
    assert (episode["is_first"].sum(), episode["is_last"].nonzero()[0].tolist()) == (1, [50])
    assert data.records[0].total_reward == 10 * sum(range(51))


def test_an_episode_cut_right_after_a_partial_flush_gets_its_end(tmp_path, format):
    with CollectDataset(Counter(), tmp_path, format) as env:
        env.reset()
        env.step(1)
        env.flush(partial=True)
    data = Dataset(tmp_path)
    assert (data[0]["is_last"].tolist(), data.records[0].total_reward) == ([False, True], 10)


def test_episodes_appear_without_a_flush(tmp_path, format):
    with CollectDataset(Counter(), tmp_path, format, flush_seconds=0.05) as env:
        play(env)
        data, deadline = Dataset(tmp_path), time.monotonic() + 30
        while not len(data) and time.monotonic() < deadline:
            time.sleep(0.01)
            data.refresh()
        assert len(data) == 1


def test_a_vanished_folder_raises_and_loses_nothing(tmp_path, format):
    with CollectDataset(Counter(), tmp_path / "run", format, flush_seconds=0) as env:
        play(env)
        shutil.rmtree(tmp_path / "run")
        with pytest.raises(collector.StorageError, match="run"):
            play(env, seed=1)
        env.flush()
        assert [record.seed for record in Dataset(tmp_path / "run").records] == [1]


def test_a_pickled_copy_stores_only_what_it_adds(tmp_path, format):
    with CollectDataset(Counter(), tmp_path, format, flush_seconds=60) as env:
        play(env, seed=0)
        env.reset(seed=1)
        env.step(1)
        with pickle.loads(pickle.dumps(env)) as copy:
            play(copy, seed=2)
    assert sorted((r.seed, r.steps) for r in Dataset(tmp_path).records) == [(0, 3), (1, 1), (2, 3)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_dtype_for_no_column_gets_a_warning(tmp_path, kind):
    player = Player(kind, tmp_path, dtypes={"rewad": "float64", "value": "int8"})
    player.play(3, annotate=True)
    with pytest.warns(collector.CollectorWarning, match="names 'rewad', which no episode held"):
        player.env.close()


def test_short_episodes_that_wait_together_keep_their_order_and_records(tmp_path, format):
    count = 20 if format == "npz" else 600
    one, other = (CollectDataset(Counter(n), tmp_path, format, flush_seconds=60) for n in (2, 3))
    with one, other:
        for seed in range(count):
            env = other if seed % 7 == 0 else one
            env.reset(seed=seed)
            env.tag(early=seed)
            for step in range(1 if seed == 10 else env.unwrapped.length):
                env.step(step + 1)
            if seed == 5:
                env.tag(late=True)
    data = Dataset(tmp_path)
    assert [record.seed for record in data.records] == list(range(count))
    for seed, (episode, record) in enumerate(zip(data, data.records, strict=True)):
        rows = np.arange(2 if seed == 10 else 4 if seed % 7 == 0 else 3)
        assert_same(episode, {"observ": rows, "action": rows, "reward": np.float32(10 * rows)})
        assert (record.total_reward, record.terminated) == (10 * rows.sum(), seed != 10)
        assert record.metadata == {"early": seed} | ({"late": True} if seed == 5 else {})
