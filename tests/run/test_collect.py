import os
import signal

import gymnasium
import numpy as np
import pytest
from collecting import WALK, Walk, assert_replays, contents, homeward
from gymnasium import spaces
from toys import Counter

import collector
from collector import Dataset, UsageError, collect


def test_seed_and_stored_actions_determine_each_episode(tmp_path, format):
    done = collect("CartPole-v1", tmp_path, format, episodes=5, seed=0, envs=2)
    data = Dataset(tmp_path)
    assert (done.episodes, done.steps, done.running) == (5, data.steps, False)
    assert done.mean_return == pytest.approx(np.mean([r.total_reward for r in data.records]))
    assert len(contents(tmp_path)) == 5
    assert_replays(tmp_path, gymnasium.make("CartPole-v1"))


def test_float64_actions_are_rounded_before_they_are_taken(tmp_path):
    collect(WALK, tmp_path, episodes=4, policy=homeward)
    assert_replays(tmp_path, Walk())


@pytest.mark.parametrize(
    ("package", "descriptor"), [("dm_control", "dmc:cartpole-swingup"), ("ale_py", "atari:Pong")]
)
def test_simulators_replay_from_a_fresh_start(tmp_path, package, descriptor):
    pytest.importorskip(package)
    collect(descriptor, tmp_path, episodes=3, envs=2, seed=0, env_options={"max_steps": 6})
    with collector.envs.make(descriptor, max_steps=6) as env:
        assert_replays(tmp_path, env)


def test_a_second_run_goes_on_where_the_first_ended(tmp_path, format):
    collect(WALK, tmp_path / "twice", format, episodes=3, seed=1)
    assert collect(WALK, tmp_path / "twice", episodes=4, seed=1).episodes == 4
    collect(WALK, tmp_path / "once", episodes=7, seed=1)
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")
    assert len({file.suffix for file in (tmp_path / "twice").iterdir()}) == 1


def test_runs_with_other_seeds_or_none_share_no_episode(tmp_path):
    runs = [
        collect(WALK, tmp_path / str(i), episodes=9, seed=s) for i, s in enumerate([0, 1, None])
    ]
    assert len({seed for i in "012" for seed in contents(tmp_path / i)}) == 27
    collect(WALK, tmp_path / "again", episodes=9, seed=runs[2].seed)
    assert contents(tmp_path / "again") == contents(tmp_path / "2")


@pytest.mark.parametrize("policy", [None, homeward])
def test_episodes_do_not_depend_on_envs_or_batching(tmp_path, policy):
    options = {"episodes": 7, "seed": 3, "policy": policy, "noise": 0.2}
    collect(WALK, tmp_path / "one", **options)
    collect(WALK, tmp_path / "three", envs=3, **options)
    collect(WALK, tmp_path / "batched", envs=9, batched=True, **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "three")
    assert contents(tmp_path / "one") == contents(tmp_path / "batched")


@pytest.mark.parametrize(("envs", "lengths"), [(1, [10, 10, 3]), (2, [10, 10, 2, 1])])
def test_steps_are_exact_and_cut_the_last_episodes_short(tmp_path, envs, lengths):
    done = collect(WALK, tmp_path, steps=23, envs=envs, env_options={"length": 10})
    records = sorted(Dataset(tmp_path).records, key=lambda record: -record.steps)
    assert [record.steps for record in records] == lengths
    assert [record.terminated for record in records] == [n == 10 for n in lengths]
    assert (done.episodes, done.steps) == (2, 23)


@pytest.mark.parametrize(("episodes", "steps", "stored"), [(2, 99, 20), (9, 25, 25)])
def test_the_first_limit_to_be_reached_counts(tmp_path, episodes, steps, stored):
    collect(WALK, tmp_path, episodes=episodes, steps=steps, env_options={"length": 10})
    assert Dataset(tmp_path).steps == stored


def test_noise_is_gaussian_and_clipped(tmp_path):
    options = {"policy": lambda _: [0.0, 0.9], "noise": 0.2, "env_options": {"length": 2000}}
    collect(WALK, tmp_path, episodes=1, seed=0, **options)
    actions = Dataset(tmp_path)[0]["action"][1:]
    assert actions[:, 0].std() == pytest.approx(0.2, rel=0.1)
    assert actions[:, 1].max() == 1
    assert Dataset(tmp_path).records[0].metadata["noise"] == 0.2


def test_noise_is_the_chance_of_a_random_discrete_action(tmp_path):
    collect(lambda: Counter(2000), tmp_path, episodes=1, seed=0, policy=lambda _: 7, noise=0.25)
    assert (Dataset(tmp_path)[0]["action"][1:] != 7).mean() == pytest.approx(0.25, abs=0.04)


class Nested(Counter):
    def __init__(self):
        super().__init__()
        pair = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), press=pair)


def test_nested_actions_may_be_batched_and_get_noise(tmp_path):
    def policy(batch):
        count = len(batch)
        return {"move": np.zeros((count, 2)), "press": ([2] * count, np.ones((count, 2), bool))}

    collect(Nested, tmp_path, episodes=3, envs=2, seed=0, policy=policy, batched=True, noise=1e-4)
    for episode in Dataset(tmp_path):
        assert episode["action/press/0"].tolist() == [0, 2, 2, 2]
        assert 0 < abs(episode["action/move"]).max() < 1e-2


def test_a_policy_gets_what_it_names(tmp_path):
    def single(observation, memory, rng, annotate, action_space):
        memory["t"] = memory.get("t", 0) + 1
        annotate(draw=rng.random())
        return memory["t"] % action_space.n

    def batched(observations, memory, rng, annotate):
        for own in memory:
            own["t"] = own.get("t", 0) + 1
        annotate(draw=np.array([own.random() for own in rng]))
        return np.array([own["t"] for own in memory])

    options = {"episodes": 3, "envs": 2, "seed": 0, "tags": {"run": 4}}
    collect(Counter, tmp_path / "a", policy=single, **options)
    collect(Counter, tmp_path / "b", policy=batched, batched=True, **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    data = Dataset(tmp_path / "a")
    assert [episode["action"].tolist() for episode in data] == [[0, 1, 2, 3]] * 3
    assert len({draw for episode in data for draw in episode["draw"][1:]}) == 9
    assert data.records[0].metadata == {"policy": "single", "policy_version": 0, "run": 4}


def test_a_policy_may_return_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(2, 2).double()
    collect(WALK, tmp_path, episodes=2, policy=lambda x: net(torch.from_numpy(x)).tanh())
    assert_replays(tmp_path, Walk())


@pytest.mark.parametrize(
    ("env", "action"),
    [(Counter, 100), (Counter, 1.5), (Counter, (1, None)), (Walk, [0.0]), (Walk, [0, np.nan])],
)
def test_an_action_outside_the_space_is_refused(tmp_path, env, action):
    with pytest.raises(UsageError, match="must return an action of the space"):
        collect(env, tmp_path, episodes=1, policy=lambda _: action)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": None}, "how much"),
        ({"episodes": 0}, "episodes must be"),
        ({"seed": -1}, "seed must be"),
        ({"workers": 0}, "workers must be"),
        ({"noise": -1}, "noise must be"),
        ({"noise": 2}, "probability"),
        ({"policy": "homeward"}, "module:callable"),
        ({"policy": "no_such_module:act"}, "no module 'no_such_module'"),
        ({"policy": "collecting:nothing"}, "no function or class 'nothing'"),
        ({"policy": lambda observation, weights: 0}, "weights"),
        ({"dtypes": {"action": "int8"}}, "replay"),
        ({"ray_options": {"num_gpus": 1}}, "need a cluster"),
        ({"format": "npz", "compression": "lz4"}, "lz4"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_folder(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        collect("CartPole-v1", tmp_path / "run", **{"episodes": 1, **options})
    assert not (tmp_path / "run").exists()


def test_an_error_keeps_every_finished_episode(tmp_path, format):
    options = {"length": 5, "fail": ("step", 18)}
    with pytest.raises(ZeroDivisionError):
        collect(WALK, tmp_path, format, episodes=9, env_options=options, flush_seconds=600)
    assert [record.steps for record in Dataset(tmp_path).records] == [5, 5, 5]


def test_ctrl_c_lets_the_step_finish_its_episode(tmp_path):
    def policy(observation):
        if observation == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return 1

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            collect(Counter, tmp_path, episodes=9, policy=policy, flush_seconds=600)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert [record.steps for record in Dataset(tmp_path).records] == [3]


def test_a_damaged_shard_does_not_stop_a_run(tmp_path):
    collect(WALK, tmp_path, episodes=1)
    (shard,) = tmp_path.iterdir()
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.warns(collector.CollectorWarning, match=shard.name):
        assert collect(WALK, tmp_path, episodes=2).episodes == 2


def test_a_url_works_and_progress_reaches_its_total(tmp_path):
    url, calls = f"memory://{tmp_path.name}", []
    for _ in range(2):
        collect(WALK, url, episodes=3, seed=0, progress=lambda *counts: calls.append(counts))
    assert (len(contents(url)), calls[-1]) == (6, (3, 3))
    with pytest.raises(UsageError, match="only in this process"):
        collect(WALK, url, episodes=3, workers=2)
