import functools
import gc
import pickle
import shutil
import time
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Counter, assert_same

import collector
from collector import CollectDataset, CollectVectorDataset, Dataset, SchemaError, UsageError
from collector.record.vector import cut as vector_cut
from collector.record.vector import log as vector_log

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


@pytest.fixture(params=[NEXT, SAME, DISABLED], ids=lambda mode: mode.name.lower())
def mode(request):
    return request.param


def counters(lengths=(3, 5), mode=NEXT, **options):
    makers = [functools.partial(Counter, length, **options) for length in lengths]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def advance(envs, actions=None):
    """Step, and where the environment does not do it, reset those that ended."""
    result = envs.step(np.ones(envs.num_envs, int) if actions is None else actions)
    ended = result[2] | result[3]
    if ended.any() and getattr(envs.unwrapped, "autoreset_mode", None) is DISABLED:
        envs.reset(options={"reset_mask": ended})
    return result


def run(envs, steps, seed=None):
    envs.reset(seed=seed)
    envs.action_space.seed(0)
    for _ in range(steps):
        advance(envs, envs.action_space.sample())


def by_env(path):
    data, found = Dataset(path), {}
    for record, episode in zip(data.records, data, strict=True):
        found.setdefault(record.metadata["env_index"], []).append((record, episode))
    return found


def column(path, name):
    return {env: [e[name].tolist() for _, e in own] for env, own in by_env(path).items()}


def assert_replays(path, make, seeds):
    """Each sub-environment's episodes are what a plain loop with its seed and actions sees."""
    found = by_env(path)
    assert sorted(found) == list(range(len(seeds)))
    for index, seed in enumerate(seeds):
        with make() as env:
            for number, (record, episode) in enumerate(found[index]):
                assert record.seed == (None if number else seed)
                rows = [(env.reset(seed=record.seed)[0], 0, False, False)]
                rows += [env.step(action)[:4] for action in episode["action"][1:]]
                observations, rewards, terminated, truncated = map(
                    np.array, zip(*rows, strict=True)
                )
                assert not (terminated | truncated)[:-1].any()
                assert (record.terminated, record.truncated) == (terminated[-1], truncated[-1])
                assert record.terminated or record.truncated or number == len(found[index]) - 1
                assert not episode["action"][0].any()
                expected = {"observ": observations, "reward": rewards.astype(np.float32)}
                assert_same(episode, {**expected, "action": episode["action"]})
                assert record.total_reward == pytest.approx(expected["reward"].sum(dtype=float))


def test_next_step_autoreset_stores_no_phantom_step(tmp_path, format):
    with CollectVectorDataset(counters(), tmp_path, format, keep_partial=False) as envs:
        observations, _ = envs.reset()
        ended = np.zeros(2, bool)
        for _ in range(17):
            observations, _, ended, _, _ = envs.step(np.where(ended, 99, observations + 1))
    for index, (length, count) in enumerate([(3, 4), (5, 3)]):
        rows = np.arange(length + 1)
        assert len(by_env(tmp_path)[index]) == count
        for record, episode in by_env(tmp_path)[index]:
            assert_same(episode, {"observ": rows, "action": rows, "reward": np.float32(rows * 10)})
            assert episode["is_terminal"].tolist() == [False] * length + [True]
            assert (record.steps, record.total_reward) == (length, 10 * rows.sum())
    assert collector.verify(tmp_path).ok


def test_every_mode_gives_the_same_episodes(tmp_path, format, monkeypatch):
    built = {mode: counters(mode=mode) for mode in (SAME, DISABLED, NEXT)}
    for mode, inner in built.items():
        inner.metadata = built[NEXT].metadata  # As in older releases.
        path = tmp_path / mode.name
        with CollectVectorDataset(VectorWrapper(inner), path, format, keep_partial=False) as envs:
            envs.reset()
            for _ in range(17):
                advance(envs)
        stored = column(path, "observ")
        assert [stored[0][:3], stored[1][:3]] == [[[0, 1, 2, 3]] * 3, [[0, 1, 2, 3, 4, 5]] * 3]
        assert column(path, "reward")[0][2] == [0, 10, 20, 30]


class Bare(VectorEnv):
    """Two environments whose infos have no masks, and that declare no mode."""

    num_envs = 2
    single_observation_space = single_action_space = spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, int), {"x": np.array([1, 2])}

    def step(self, actions):
        return np.ones(2, int), [1, 2], [1, 0], [0, 1], {"x": [3, 4], "one": 5}


def test_a_refused_wrapper_leaves_the_environments_open(tmp_path, monkeypatch):
    def close_if_open(envs):
        if not getattr(envs, "closed", True):
            envs.close()

    # As in Gymnasium 1.1.
    monkeypatch.setattr(CollectVectorDataset, "__del__", close_if_open, raising=False)
    envs = counters()
    with pytest.raises(UsageError, match="format"):
        CollectVectorDataset(envs, tmp_path, "csv")
    gc.collect()
    assert not envs.closed


def test_an_undeclared_mode_must_be_stated(tmp_path, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", SAME)  # As ale-py leaves it.
    with pytest.raises(UsageError, match="autoreset_mode="):
        CollectVectorDataset(Bare(), tmp_path)
    with pytest.raises(UsageError, match="'next_step'.*'later'"):
        CollectVectorDataset(Bare(), tmp_path, autoreset_mode="later")
    with pytest.raises(UsageError, match="Leave the argument out"):
        CollectVectorDataset(counters(), tmp_path, autoreset_mode="same_step")
    with pytest.raises(UsageError, match="CollectDataset"):
        CollectVectorDataset(Counter(), tmp_path)
    with CollectVectorDataset(Bare(), tmp_path, autoreset_mode="same_step") as envs:
        envs.reset()
        with pytest.raises(SchemaError, match="final_obs"):
            envs.step([1, 1])


def reusing():
    shared = {"x": np.zeros(1, np.float32)}

    def observe(t):
        shared["x"][:] = t
        return shared

    return Counter(space=spaces.Dict(x=spaces.Box(0, 9, (1,))), observe=observe)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_recorder_inside_keeps_the_final_value_of_a_reused_buffer(tmp_path, format, kind):
    envs = kind([lambda: CollectDataset(reusing(), tmp_path, format)] * 2, autoreset_mode=SAME)
    run(envs, 6)
    envs.close()
    assert [e["x"][:, 0].tolist() for e in Dataset(tmp_path)] == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_recorder_outside_keeps_the_final_value_of_a_reused_buffer(tmp_path, kind):
    with CollectVectorDataset(kind([reusing] * 2, autoreset_mode=SAME), tmp_path) as envs:
        run(envs, 6)
    assert [e["x"][:, 0].tolist() for e in Dataset(tmp_path)] == [[0, 1, 2, 3]] * 4


def test_batches_that_are_overwritten_are_copied(tmp_path):
    actions = np.zeros(2, int)
    with CollectVectorDataset(SyncVectorEnv([reusing] * 2, copy=False), tmp_path) as envs:
        envs.reset()
        for t in (1, 2, 3):
            actions[:] = t
            for array in envs.step(actions)[1:4]:
                array[:] = 0
    assert column(tmp_path, "x")[1] == [[[0], [1], [2], [3]]]
    assert column(tmp_path, "action")[1] == [[0, 1, 2, 3]]
    assert [record.terminated for record in Dataset(tmp_path).records] == [True, True]


def test_infos_go_only_where_their_masks_say(tmp_path, format, mode):
    def first(t):
        return {"x": t + 7, "deep": {"a": t, "ok": np.True_}, "say": "a" * t} if t else {"x": 7}

    def second(t):
        return {"deep": {"b": np.full(2, t / 2)}} if t == 2 else {}

    makers = [lambda: Counter(3, inform=first), lambda: Counter(2, inform=second)]
    inner = SyncVectorEnv(makers, autoreset_mode=mode)
    with CollectVectorDataset(inner, tmp_path, format, info_keys=["x", "deep", "say"]) as envs:
        run(envs, 8)
    expected = {
        "info/x": ([7, 8, 9, 10], [0, 0, 0]),
        "info/say": (["", "a", "aa", "aaa"], ["", "", ""]),
        "info/deep/a": ([0, 1, 2, 3], [0, 0, 0]),
        "info/deep/ok": ([0, 1, 1, 1], [0, 0, 0]),
        "info/deep/b": ([[0, 0]] * 4, [[0, 0], [0, 0], [1, 1]]),
    }
    assert {name for name in Dataset(tmp_path)[0] if "info" in name} == set(expected)
    for name, (one, other) in expected.items():
        stored = column(tmp_path, name)
        assert (stored[0][:2], stored[1][:2]) == ([one] * 2, [other] * 2), name


def test_infos_without_masks_give_each_environment_its_own(tmp_path, format):
    options = {"autoreset_mode": "next_step", "info_keys": ["x", "never"]}
    envs = CollectVectorDataset(Bare(), tmp_path, format, **options)
    envs.reset(seed=3)
    envs.step([1, 1])
    with pytest.warns(collector.CollectorWarning, match="never"):
        envs.close()
    assert column(tmp_path, "info/x") == {0: [[1, 3]], 1: [[2, 4]]}
    found = [(r.terminated, r.truncated, r.seed) for r in Dataset(tmp_path).records]
    assert found == [(True, False, None), (False, True, None)]
    with CollectVectorDataset(Bare(), None, autoreset_mode="next_step", info_keys=["one"]) as envs:
        envs.reset()
        with pytest.raises(SchemaError, match="'info/one'.*each of 2"):
            envs.step([1, 1])


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_real_environments_replay_bit_for_bit(tmp_path, kind, mode, name):
    make = functools.partial(gymnasium.make, name, max_episode_steps=20)
    with CollectVectorDataset(kind([make] * 3, autoreset_mode=mode), tmp_path, "parquet") as envs:
        run(envs, 110, seed=5)
    assert_replays(tmp_path, make, [5, 6, 7])
    assert Dataset(tmp_path).schema.action_space == make().action_space


def test_make_vector_gives_its_seeds_and_recipe(tmp_path):
    inner = collector.envs.make_vector("CartPole-v1", 2, seed=4)
    with CollectVectorDataset(inner, tmp_path / "new") as envs:
        run(envs, 60)
    assert_replays(tmp_path / "new", lambda: gymnasium.make("CartPole-v1"), [8, 9])
    assert Dataset(tmp_path / "new").schema.env_spec["id"] == "CartPole-v1"
    inner = collector.envs.make_vector("CartPole-v1", 2, seed=4)
    inner.reset()
    with CollectVectorDataset(inner, tmp_path / "used") as envs:
        run(envs, 1)
    assert [record.seed for record in Dataset(tmp_path / "used").records] == [None, None]


def test_native_cartpoles_are_stored_as_seen_and_left_alone(tmp_path, format):
    def trace(envs):
        envs.action_space.seed(0)
        rows = [(np.zeros(8, int), envs.reset(seed=1)[0], np.zeros(8, np.float32), [False] * 8)]
        for _ in range(100):
            actions = envs.action_space.sample()
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            rows.append((actions, observations, rewards, terminated | truncated))
        envs.close()
        return [np.array(values) for values in zip(*rows, strict=True)]

    make = functools.partial(gymnasium.make_vec, "CartPole-v1", 8, "vector_entry_point")
    actions, observations, rewards, ended = seen = trace(make())
    assert pickle.dumps(trace(CollectVectorDataset(make(), tmp_path, format))) == pickle.dumps(seen)
    assert "num_envs" not in Dataset(tmp_path).schema.env_spec["kwargs"]
    for index, own in by_env(tmp_path).items():
        runs = np.split(np.arange(101), np.flatnonzero(ended[:, index]) + 1)
        for rows, (record, episode) in zip([r for r in runs if len(r) > 1], own, strict=True):
            taken = actions[rows, index] * (rows > rows[0])
            expected = {"observ": observations[rows, index], "reward": rewards[rows, index]}
            assert_same(episode, {**expected, "action": taken})
            assert record.seed is None  # They share one generator.


def atari(count, **options):
    ale = pytest.importorskip("ale_py.vector_env")
    size = {"img_height": 32, "img_width": 32, "stack_num": 2, "num_threads": 1}
    return ale.AtariVectorEnv("breakout", count, max_num_frames_per_episode=90, **size, **options)


@pytest.mark.parametrize(
    "options", [{}, {"autoreset_mode": SAME}, {"batch_size": 2}], ids=["next", "same", "turns"]
)
def test_atari_replays_bit_for_bit(tmp_path, options):
    inner = atari(3, **options)
    atari(1, autoreset_mode=NEXT if "autoreset_mode" in options else SAME).close()
    with CollectVectorDataset(inner, tmp_path, "parquet", info_keys=["env_id"]) as envs:
        run(envs, 90, seed=7)
    for index, own in by_env(tmp_path).items():
        alone = atari(1)
        assert len(own) > 2 and own[0][0].seed == 7 + index
        for record, episode in own:
            start = alone.reset(seed=record.seed) if record.seed else alone.step(np.array([0]))
            steps = [alone.step(np.array([action])) for action in episode["action"][1:]]
            frames = np.concatenate([start[0], *(step[0] for step in steps)])
            assert frames.tobytes() == episode["observ"].tobytes()
            assert episode["reward"][1:].tolist() == [step[1][0] for step in steps]
            assert (record.terminated, record.truncated) == (steps[-1][2][0], steps[-1][3][0])
            assert (episode["info/env_id"][:-1] == index).all()
        alone.close()


def test_partial_resets_cut_only_their_own_episodes(tmp_path, mode):
    with CollectVectorDataset(counters((4, 4, 2), mode), tmp_path) as envs:
        envs.reset(seed=[10, None, 12])
        envs.step(np.ones(3, int))
        envs.step(np.ones(3, int))
        envs.reset(seed=20, options={"reset_mask": np.array([False, True, True])})
        envs.step(np.ones(3, int))
        with pytest.raises(UsageError, match="reset_mask"):
            envs.reset(options={"reset_mask": np.array([0, 1])})
        envs.step(np.ones(3, int))
    found = {
        env: [(r.seed, e["observ"].tolist(), r.terminated) for r, e in own]
        for env, own in by_env(tmp_path).items()
    }
    assert found == {
        0: [(10, [0, 1, 2, 3, 4], True)],
        1: [(None, [0, 1, 2], False), (21, [0, 1, 2], False)],
        2: [(12, [0, 1, 2], True), (22, [0, 1, 2], True)],
    }


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_right_after_an_ending_adds_no_phantom_step(tmp_path, shared_memory):
    makers = [functools.partial(Counter, length) for length in (2, 9)]
    with CollectVectorDataset(AsyncVectorEnv(makers, shared_memory), tmp_path) as envs:
        run(envs, 2)
        run(envs, 3)
    assert column(tmp_path, "observ") == {0: [[0, 1, 2]] * 2, 1: [[0, 1, 2], [0, 1, 2, 3]]}


def test_steps_past_the_end_are_not_recorded(tmp_path):
    makers = [functools.partial(Counter, length) for length in (1, 3)]
    with CollectVectorDataset(AsyncVectorEnv(makers, autoreset_mode=DISABLED), tmp_path) as envs:
        envs.reset()
        envs.step([1, 1])
        with pytest.warns(collector.CollectorWarning, match="not recorded"):
            envs.step([1, 1])
        envs.annotate(value=[5, 6])
        envs.reset(options={"reset_mask": np.array([True, False])})
        envs.step([1, 1])
    assert column(tmp_path, "observ") == {0: [[0, 1]] * 2, 1: [[0, 1, 2, 3]]}
    assert column(tmp_path, "value") == {0: [[0, 0]] * 2, 1: [[0, 0, 6, 0]]}


def test_nested_spaces_and_text_are_stored_as_by_the_single_recorder(tmp_path, format, mode):
    space = spaces.Dict(
        arm=spaces.Dict(joints=spaces.Box(-9, 9, (2, 3), np.float16), on=spaces.MultiBinary(3)),
        pair=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Box(0, 1, (2,), np.float64)]),
        mission=spaces.Text(9, min_length=0, charset="aé✓ "),
        mesh=spaces.Sequence(spaces.Discrete(2)),
    )
    space.seed(0)
    seen = [space.sample() for _ in range(6)]
    options = {"exclude": ["mesh"], "dtypes": {"pair/1": "float16", "reward": "float64"}}

    def make(index, length):
        env = Counter(length, space=space, observe=seen.__getitem__)
        env.action_space = spaces.Dict(pick=spaces.Discrete(3, start=1), say=spaces.Text(3))
        return CollectDataset(env, tmp_path / str(index), format, **options)

    inner = SyncVectorEnv([lambda: make(0, 3), lambda: make(1, 5)], autoreset_mode=mode)
    with CollectVectorDataset(inner, tmp_path, format, **options) as envs:
        run(envs, 13)
    for index in (0, 1):
        expected = Dataset(tmp_path / str(index))
        for (_, episode), single in zip(by_env(tmp_path)[index], expected, strict=True):
            assert_same(episode, single)


def test_final_observations_are_cast_as_the_vector_environment_casts_the_others(tmp_path, mode):
    inner = counters([3], mode, space=spaces.Box(0, 1, ()), observe=lambda t: np.float64(t / 10))
    with CollectVectorDataset(inner, tmp_path, keep_partial=False) as envs:
        run(envs, 3)
    assert Dataset(tmp_path)[0]["observ"].tobytes() == np.float32([0, 0.1, 0.2, 0.3]).tobytes()


@pytest.mark.parametrize("last", [3, 2])
def test_dreamer_style_flags_are_accepted_when_they_agree(mode, last):
    def observe(t):
        return {"t": t, "reward": 10.0 * t, "is_first": t == 0, "is_last": t == last}

    flag = spaces.Box(0, 1, (), bool)
    space = spaces.Dict(t=spaces.Discrete(9), reward=spaces.Box(0, 99, ()))
    space = spaces.Dict({**space.spaces, "is_first": flag, "is_last": flag})
    seen = []
    inner = counters([3], mode, space=space, observe=observe)
    envs = CollectVectorDataset(inner, None, on_episode=seen.append)
    if last == 3:
        run(envs, 8)
        assert [episode["t"].tolist() for episode in seen] == [[0, 1, 2, 3]] * 2
    else:
        with pytest.raises(SchemaError, match="is_last"):
            run(envs, 8)


OPERATIONS = ["step"] * 6 + ["annotate", "annotate_action", "tag", "reset", "flush", "partial"]


@settings(max_examples=60)
@given(
    mode=st.sampled_from([NEXT, SAME, DISABLED]),
    lengths=st.lists(st.sampled_from([1, 2, 3, 7, 99]), min_size=1, max_size=3),
    script=st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 7)), min_size=15),
    options=st.fixed_dictionaries(
        {
            "keep_partial": st.just(True) | st.booleans(),
            "part_bytes": st.sampled_from([1, 150, 2**20]),
            "buffer_bytes": st.sampled_from([300, 2**20]),
            "flush_seconds": st.sampled_from([0, 0.002, 60, 60]),
        }
    ),
    call=st.booleans(),
    log_rows=st.sampled_from([4, 1000]),
)
def test_any_use_stores_what_single_recorders_store(
    tmp_path_factory, mode, lengths, script, options, call, log_rows
):
    path, expected, called = tmp_path_factory.mktemp("any"), [], []

    def make(index):
        def keep(episode, record):
            expected.append((index, record, episode))

        env = Counter(lengths[index], (index != 1, index > 0), inform=lambda t: {"x": t + 1})
        return CollectDataset(env, None, info_keys=["x"], on_episode=keep)

    def note(episode, record):
        called.append((record, episode))

    makers = [functools.partial(make, index) for index in range(len(lengths))]
    inner = SyncVectorEnv(makers, autoreset_mode=mode)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector_log, "_LOG_ROWS", log_rows)
        patch.setattr(vector_cut, "CUT_BYTES", log_rows * 50)
        options = {**options, "info_keys": ["x"], "on_episode": note if call else None}
        with CollectVectorDataset(inner, path, "parquet", **options) as envs:
            envs.reset(seed=0)
            for single in inner.envs:
                single.annotate(value=0)  # So that its callback waits for later annotations.
            for number, (operation, bits) in enumerate(script, 1):
                values = number * 10 + np.arange(len(lengths))
                mask = (bits >> np.arange(len(lengths))) % 2 == 1
                if operation == "step":
                    advance(envs, values % 100)
                elif operation == "reset" and mask.any():
                    envs.reset(seed=number, options={"reset_mask": mask})
                elif operation in ("flush", "partial"):
                    envs.flush(partial=operation == "partial")
                elif operation == "tag":
                    envs.tag(mask, **{f"t{bits}": number})
                    for index in np.flatnonzero(mask):
                        inner.envs[index].tag(**{f"t{bits}": number})
                elif operation.startswith("annotate"):
                    name = "value" if operation == "annotate" else "log_prob"
                    getattr(envs, operation)(**{name: values})
                    for single, value in zip(inner.envs, values, strict=True):
                        getattr(single, operation)(**{name: value})
                for single in inner.envs:
                    single._buffer._annotated = True
    found = by_env(path)
    for index in range(len(lengths)):
        stored = list(found.get(index, []))
        for _, record, episode in [item for item in expected if item[0] == index]:
            cut = not (record.terminated or record.truncated)
            if cut and not options["keep_partial"]:  # It is there only if a part was stored.
                if not stored or stored[0][0].terminated or stored[0][0].truncated:
                    continue
                if stored[0][1]["action"].tolist() != episode["action"].tolist():
                    continue
            own, rows = stored.pop(0)
            for field in ("steps", "total_reward", "terminated", "truncated", "seed"):
                assert getattr(own, field) == getattr(record, field), field
            assert own.metadata == {"env_index": index, **record.metadata}
            for name in {*rows, *episode}:
                zeros = np.zeros(own.steps + 1)
                assert rows.get(name, zeros).tolist() == episode.get(name, zeros).tolist(), name
        assert not stored
    assert collector.verify(path).ok
    if call:
        everything = {r.id: e["observ"].tolist() for own in found.values() for r, e in own}
        assert len(called) == len(everything)
        assert {record.id: episode["observ"].tolist() for record, episode in called} == everything


def test_episodes_are_stored_in_the_order_in_which_they_end(tmp_path, format):
    with CollectVectorDataset(counters((5, 2, 3), SAME), tmp_path, format) as envs:
        run(envs, 9, seed=0)
    order = [record.metadata["env_index"] for record in Dataset(tmp_path).records]
    assert order[:7] == [1, 2, 1, 0, 1, 2, 1]


def test_the_callback_runs_in_the_step_that_ends_its_episode(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    seen = []
    envs = CollectVectorDataset(counters(mode=mode), None, on_episode=seen.append)
    run(envs, 3)
    assert [episode["observ"].tolist() for episode in seen] == [[0, 1, 2, 3]]
    envs.close()
    assert len(seen) == 2 and not list(tmp_path.iterdir())


def test_the_callback_waits_for_the_last_annotation(tmp_path):
    seen = []
    with CollectVectorDataset(counters(), tmp_path, on_episode=seen.append) as envs:
        envs.annotate(value=envs.reset()[0] + 1)
        for _ in range(4):
            envs.annotate(value=advance(envs)[0] + 1)
        assert [episode["value"].tolist() for episode in seen] == [[1, 2, 3, 4]]
    assert len(list(tmp_path.iterdir())) == len(Dataset(tmp_path)) == 2


def test_a_failing_callback_costs_no_episode(tmp_path):
    def vandal(episode):
        episode["observ"][:] = 9
        raise KeyError("mine")

    envs = CollectVectorDataset(counters((2, 2)), tmp_path, on_episode=vandal)
    with pytest.raises(KeyError):
        run(envs, 2)
    with pytest.raises(KeyError):
        envs.close()
    assert column(tmp_path, "observ") == {0: [[0, 1, 2]], 1: [[0, 1, 2]]}


def test_bad_actions_annotations_and_tags_are_refused(tmp_path):
    with CollectVectorDataset(counters(), tmp_path) as envs:
        for early in (envs.tag, envs.annotate, envs.annotate_action):
            with pytest.raises(UsageError, match="reset"):
                early(a=[1, 2])
        envs.reset()
        for bad in (1, [1], [1.5, 1], [[1, 1], [2, 2]], ["a", "b"]):
            with pytest.raises(SchemaError, match="'action'"):
                envs.step(bad)
        for name, value in [("value", 1.0), ("reward", [1, 2]), ("observ", [1, 2])]:
            with pytest.raises(SchemaError, match=name):
                envs.annotate(**{name: value})
        with pytest.raises(SchemaError, match="env_index"):
            envs.tag(env_index=1)
        for which in (2, {"policy": "random"}):
            with pytest.raises(UsageError, match="2 environments"):
                envs.tag(which)
        envs.tag(1, policy="mine")
        envs.step([1, 2])
    assert column(tmp_path, "action") == {0: [[0, 1]], 1: [[0, 2]]}
    assert [r.metadata.get("policy") for r in Dataset(tmp_path).records] == [None, "mine"]


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_after_a_bad_value_recording_resumes_with_the_next_episodes(tmp_path, mode):
    inner = counters((4, 3), mode, inform=lambda t: {"x": t})
    with CollectVectorDataset(inner, tmp_path, info_keys=["x"], dtypes={"info/x": int}) as envs:
        run(envs, 1)
        inner.envs[0].inform = lambda t: {"x": t + 0.5}
        with pytest.raises(SchemaError, match="'info/x'"):
            advance(envs)
        inner.envs[0].inform = lambda t: {"x": t}
        with pytest.warns(collector.CollectorWarning, match="not recorded"):
            for _ in range(7):
                advance(envs)
    stored = column(tmp_path, "observ")
    assert (stored[0][:2], stored[1][:2]) == ([[0, 1], [0, 1, 2, 3, 4]], [[0, 1], [0, 1, 2, 3]])


def test_another_schema_is_refused_at_the_first_step(tmp_path):
    with CollectVectorDataset(counters(), tmp_path) as envs:
        run(envs, 3)
    with CollectVectorDataset(counters(space=spaces.Box(0, 9, ())), tmp_path) as envs:
        envs.reset()
        with pytest.raises(SchemaError, match="'observ' is float32"):
            advance(envs)
    assert len(Dataset(tmp_path)) == 2


def test_flush_seconds_zero_publishes_before_step_returns(tmp_path, format, mode):
    with CollectVectorDataset(counters(mode=mode), tmp_path, format, flush_seconds=0) as envs:
        run(envs, 2)
        assert not len(Dataset(tmp_path))
        envs.step([1, 1])
        assert column(tmp_path, "observ") == {0: [[0, 1, 2, 3]]}


@pytest.mark.parametrize("loop", ["paused", "dropped", "running"])
def test_episodes_appear_without_a_flush(tmp_path, loop):
    envs = CollectVectorDataset(counters((3, 10**6)), tmp_path, "parquet", flush_seconds=0.1)
    run(envs, 3)
    if loop == "dropped":
        envs = counters()
        gc.collect()
    data, deadline = Dataset(tmp_path), time.monotonic() + 20
    while not len(data) and time.monotonic() < deadline:
        time.sleep(0.05)
        if loop == "running":
            advance(envs)
        data.refresh()
    assert data[0]["observ"].tolist() == [0, 1, 2, 3]
    envs.close()


@pytest.mark.parametrize("limit", [{"part_bytes": 400}, {"buffer_bytes": 800}])
def test_tasks_that_never_end_reach_the_disk_in_parts(tmp_path, format, limit):
    inner = counters((-1, -1))
    with CollectVectorDataset(inner, tmp_path, format, flush_seconds=0, **limit) as envs:
        run(envs, 100)
        data = Dataset(tmp_path)
        assert len(data) == 2 and 110 < data.steps < 200
        envs.flush(partial=True)
        assert (data.refresh(), data.steps, data[0]["is_last"].any()) == (0, 200, False)
    data.refresh()
    for record, episode in zip(data.records, data, strict=True):
        assert episode["observ"].tolist() == list(range(101))
        assert episode["is_last"].nonzero()[0].tolist() == [100]
        assert record.total_reward == 10 * sum(range(101))


def test_a_vanished_folder_raises_and_loses_nothing(tmp_path, format):
    path = tmp_path / "run"
    with CollectVectorDataset(counters((2, 3)), path, format, flush_seconds=0) as envs:
        run(envs, 1)
        shutil.rmtree(path)
        with pytest.raises(collector.StorageError, match="run"):
            advance(envs)
        envs.flush()
        advance(envs)
    assert column(path, "observ") == {0: [[0, 1, 2]], 1: [[0, 1, 2, 3]]}


def test_a_pickled_copy_stores_only_what_it_adds(tmp_path, format):
    with CollectVectorDataset(counters((2, 5)), tmp_path, format, flush_seconds=60) as envs:
        run(envs, 4)
        pickle.loads(pickle.dumps(envs)).close()
        with pickle.loads(pickle.dumps(envs)) as copy, warnings.catch_warnings():
            warnings.simplefilter("error")
            advance(copy)
    stored = {env: sorted(own) for env, own in column(tmp_path, "observ").items()}
    assert stored == {0: [[0, 1], [0, 1, 2], [0, 1, 2]], 1: [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5]]}


def test_tensors_are_recorded(tmp_path):
    torch = pytest.importorskip("torch")
    inner = collector.envs.TorchEnv(counters(mode=SAME))
    with CollectVectorDataset(inner, tmp_path) as envs:
        envs.reset()
        for _ in range(3):
            envs.annotate_action(log_prob=torch.ones(2, requires_grad=True) * 2)
            envs.step(torch.tensor([1, 2]))
    assert column(tmp_path, "observ") == {0: [[0, 1, 2, 3]], 1: [[0, 1, 2, 3]]}
    assert column(tmp_path, "log_prob")[0] == [[0, 2, 2, 2]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reward", [1e39, -1e300])
def test_a_reward_that_overflows_is_refused(reward):
    inner = gymnasium.wrappers.vector.TransformReward(counters(), np.copy)
    with CollectVectorDataset(inner, None) as envs:
        run(envs, 1)
        inner.func = lambda _: np.array([1, reward])
        with pytest.raises(SchemaError, match="'reward'"):
            advance(envs)
