"""Recording through adapters, promises and a real learner."""

import functools

import gymnasium
import numpy as np
import pytest
from toys import Counter, assert_same

import collector
from collector import CollectDataset, Dataset, envs


def as_episode(rows):
    observations, actions, rewards = zip(*rows, strict=True)
    if not isinstance(observations[0], dict):
        observations = [{"observ": observation} for observation in observations]
    columns = {key: np.array([row[key] for row in observations]) for key in observations[0]}
    return {**columns, "action": np.array(actions), "reward": np.float32(rewards)}


def replay(env, seed, actions):
    env.reset(seed=seed)
    for action in actions[1:]:
        env.step(action)


def test_old_gym_is_stored_as_its_own_loop_sees_it(tmp_path, format, monkeypatch):
    monkeypatch.setattr(np, "bool8", np.bool_, raising=False)
    gym = pytest.importorskip("gym")

    def make():
        return gym.wrappers.TimeLimit(gym.make("CartPole-v1").unwrapped, 15)

    plain, expected, endings = make(), [], []
    for seed, policy in enumerate([lambda t: 1, lambda t: t % 2]):
        rows, done = [(plain.reset(seed=seed), 0, 0)], False
        while not done:
            action = policy(len(rows))
            observation, reward, done, info = plain.step(action)
            rows.append((observation, action, reward))
        expected.append(as_episode(rows))
        endings.append(info.get("TimeLimit.truncated", False))
    with CollectDataset(envs.OldGymWrapper(make()), tmp_path, format) as env:
        for seed, episode in enumerate(expected):
            replay(env, seed, episode["action"])
    data = Dataset(tmp_path)
    assert endings == [False, True]
    assert [(r.terminated, r.truncated) for r in data.records] == [(True, False), (False, True)]
    for stored, episode in zip(data, expected, strict=True):
        assert_same(stored, episode)


@pytest.mark.parametrize(("discount", "ending"), [(0.0, (True, False)), (1.0, (False, True))])
def test_a_dm_env_ends_as_its_discount_says(tmp_path, format, discount, ending):
    dm_env = pytest.importorskip("dm_env")

    class Count(dm_env.Environment):
        def observation_spec(self):
            return dm_env.specs.Array((), np.int64)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(9)

        def reset(self):
            self.t = 0
            return dm_env.restart(np.int64(0))

        def step(self, action):
            self.t += 1
            if self.t < 3:
                return dm_env.transition(10.0 * self.t, np.int64(self.t))
            return dm_env.truncation(30.0, np.int64(3), discount)

    with CollectDataset(envs.DmEnvWrapper(Count()), tmp_path, format, info_keys="discount") as env:
        replay(env, None, range(4))
    data, rows = Dataset(tmp_path), np.arange(4)
    expected = {"observ": rows, "action": rows, "reward": np.float32(10 * rows)}
    assert_same(data[0], {**expected, "info/discount": np.array([1, 1, 1, discount])})
    assert (data.records[0].terminated, data.records[0].truncated) == ending


def test_dm_control_is_stored_as_its_own_loop_sees_it(tmp_path):
    pytest.importorskip("dm_control")
    envs.make("dmc:cartpole-swingup", pixels=False).close()  # This settles the renderer.
    from dm_control import suite

    plain = suite.load("cartpole", "swingup", {"random": 3})
    actions = np.random.default_rng(0).uniform(-1, 1, (30, 1))
    rows = [(plain.reset().observation, np.zeros(1), 0)]
    for action in actions:
        step = plain.step(action)
        rows.append((step.observation, action, step.reward))
    expected = as_episode(rows)
    with CollectDataset(envs.DmEnvWrapper(suite.load("cartpole", "swingup")), tmp_path) as env:
        replay(env, 3, expected["action"])
    assert_same(Dataset(tmp_path)[0], expected)


@pytest.mark.parametrize("strategy", ["thread", "process"])
@pytest.mark.parametrize("waiting", [0, 1, 2], ids=["never", "once", "twice"])
def test_promises_are_recorded_once(tmp_path, strategy, waiting):
    make = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
    actions = np.random.default_rng(0).uniform(-2, 2, (6, 1)).astype(np.float32)
    with CollectDataset(make(), tmp_path / "plain") as env:
        for seed in (0, 1):
            replay(env, seed, actions)
    pool = [CollectDataset(envs.Async(make, strategy), tmp_path / "async") for _ in range(2)]
    reused = np.zeros(1, np.float32)
    for t, action in enumerate(actions):
        reused[:] = action
        promises = [
            env.step(reused, blocking=False) if t else env.reset(seed=seed, blocking=False)
            for seed, env in enumerate(pool)
        ]
        reused[:] = 9
        for promise in promises * waiting:
            promise()
    for env in pool:
        env.close()
    data = Dataset(tmp_path / "async")
    assert [record.seed for record in data.records] == [0, 1]
    for stored, expected in zip(data, Dataset(tmp_path / "plain"), strict=True):
        assert_same(stored, expected)


def test_a_workers_failure_keeps_the_rows_before_it(tmp_path):
    def make():
        return Counter(9, observe=lambda t: np.int64(t + 0 // (3 - t)))

    with CollectDataset(envs.Async(make, "thread"), tmp_path) as env:
        replay(env, 0, range(3))
        with pytest.raises(collector.WorkerError, match="ZeroDivisionError"):
            env.step(3, blocking=False)()
    assert Dataset(tmp_path)[0]["observ"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start_method", [None, "forkserver"], ids=["dummy", "subprocess"])
def test_ppo_leaves_the_returns_of_its_own_monitor(tmp_path, start_method):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common import env_util, monitor, vec_env

    kind = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": start_method}}
    training = env_util.make_vec_env(
        "Pendulum-v1",
        2,
        seed=0,
        monitor_dir=str(tmp_path / "monitor"),
        env_kwargs={"max_episode_steps": 23},
        wrapper_class=CollectDataset,
        wrapper_kwargs={"path": tmp_path / "run", "format": "parquet"},
        **(kind if start_method else {}),
    )
    sb3.PPO("MlpPolicy", training, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(256)
    training.close()
    logged, data = monitor.load_results(str(tmp_path / "monitor")), Dataset(tmp_path / "run")
    finished = [record for record in data.records if record.truncated]
    assert data.steps == 256 and len(finished) == 10
    assert [record.steps for record in finished] == list(logged["l"])
    # Rewards are stored as float32, and the monitor rounds its sums to six places.
    returns = sorted(record.total_reward for record in finished)
    assert returns == pytest.approx(sorted(logged["r"]), rel=1e-6)
    for record, episode in zip(data.records, data, strict=True):
        if record.seed is not None:
            with CollectDataset(gymnasium.make("Pendulum-v1"), tmp_path / str(record.seed)) as env:
                replay(env, record.seed, episode["action"])
            assert_same(Dataset(tmp_path / str(record.seed))[0], episode)
    assert {record.seed for record in data.records} == {0, 1, None}
