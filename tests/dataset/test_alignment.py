import gymnasium as gym
import numpy as np
import pytest

import collector
from collector.check.alignment.by_statistics import check_alignment, check_dataset_alignment
from collector.errors import SchemaError, UsageError


def play(env_id, steps, policy=None, **kwargs):
    env = gym.make(env_id, **kwargs)
    env.action_space.seed(0)
    env.reset(seed=0)
    episodes = []
    while steps > 0:
        observation, done = env.reset()[0], False
        rows = [(observation, np.zeros_like(env.action_space.sample()), 0.0)]
        while not done:
            action = policy(observation) if policy else env.action_space.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward))
            done, steps = terminated or truncated, steps - 1
        columns = map(np.array, zip(*rows, strict=True))
        episodes.append(dict(zip(("observ", "action", "reward"), columns, strict=True)))
    return episodes


def shifted(episodes, shift):
    for episode in episodes:
        action = np.roll(episode["action"], shift, axis=0)
        action[: max(shift, 0)] = 0
        action[len(action) + min(shift, 0) :] = 0
        yield {**episode, "action": action}


def balance(state):
    return int(state[2] + 0.5 * state[3] + 0.05 * state[1] > 0)


@pytest.fixture(scope="module")
def pendulum():
    return play("Pendulum-v1", 800)


@pytest.mark.parametrize(
    "env_id, policy, kwargs",
    [
        ("CartPole-v1", None, {}),
        ("CartPole-v1", balance, {}),
        ("Pendulum-v1", None, {}),
        ("FrozenLake-v1", None, {"is_slippery": False}),
    ],
)
def test_finds_the_shift_in_real_environments(env_id, policy, kwargs):
    episodes = play(env_id, 1500, policy, **kwargs)
    for shift, verdict in {0: "aligned", -1: "shifted", 1: "shifted"}.items():
        result = check_alignment(shifted(episodes, shift))
        assert (result.verdict, result.shift) == (verdict, shift), result
        assert max(result.scores, key=result.scores.get) == shift
        assert result.columns == ("observ",)


@pytest.mark.parametrize("folder", ["walker", "cheetah"])
def test_finds_the_shift_in_control_suite_episodes(shared, folder):
    episodes = []
    for path in sorted((shared / "corpus" / folder).glob("*.npz")):
        with np.load(path) as file:
            episodes.append({name: file[name] for name in file if name != "image"})
    assert [check_alignment(shifted(episodes, s)).shift for s in (-1, 0, 1)] == [-1, 0, 1]


def test_deterministic_controller_in_a_noisy_system_is_not_called_shifted():
    # Here the next action predicts the change of state far better than the right one does.
    rng = np.random.default_rng(0)
    state, action = np.zeros((1000, 2)), np.zeros((1000, 2))
    for t in range(1, 1000):
        action[t] = -state[t - 1] @ [[1.0, 0.5], [-0.5, 1.0]]
        state[t] = state[t - 1] + 0.3 * action[t] + rng.normal(size=2)
    result = check_alignment([{"observ": state, "action": action}])
    assert (result.verdict, result.shift) == ("cannot tell", None)


def test_policy_that_answers_random_cues_is_not_called_shifted():
    rng = np.random.default_rng(0)
    cue = rng.normal(size=(1000, 3))
    action = np.roll(cue, 1, axis=0) + rng.normal(size=(1000, 3))
    assert check_alignment([{"observ": cue, "action": action}]).verdict == "cannot tell"


def test_unrelated_actions_cannot_tell(pendulum):
    swapped = [{**a, "action": b["action"]} for a, b in zip(pendulum, pendulum[::-1], strict=True)]
    assert check_alignment(swapped).verdict == "cannot tell"


@pytest.mark.parametrize("shift", [-2, 2])
def test_larger_shift_is_not_reported_as_a_smaller_one(pendulum, shift):
    result = check_alignment(shifted(pendulum, shift))
    assert result.shift is None and f"{shift:+d}" in result.reason


def test_partly_shifted_data_is_not_called_aligned(pendulum):
    assert check_alignment([*pendulum[:3], *shifted(pendulum[3:], -1)]).verdict == "cannot tell"


def test_observation_that_repeats_the_action_does_not_hide_a_shift(pendulum):
    episodes = [{**episode, "previous": episode["action"]} for episode in pendulum]
    assert [check_alignment(shifted(episodes, s)).shift for s in (0, -1)] == [0, -1]


def test_skips_missing_values_and_uses_nested_actions(pendulum):
    episodes = []
    for episode in pendulum:
        state, seen = episode["observ"].copy(), np.arange(201) != 200
        state[50], state[90], state[200] = np.nan, np.inf, 1e30
        action = {"action/torque": episode["action"], "action/say": np.full(201, "go")}
        episodes.append({"observ": state, "has_observation": seen, **action})
    result = check_alignment(episodes)
    assert result.verdict == "aligned" and result.steps == 4 * (198 - 4)


def test_takes_no_more_rows_than_asked_and_no_pixels(pendulum):
    taken = []

    def endless():
        while True:
            taken.append(pendulum[len(taken) % 4])
            yield {**taken[-1], "image": np.broadcast_to(np.uint8(0), (201, 10**4, 10**4, 3))}

    result = check_alignment(endless(), max_rows=700)
    assert len(taken) == 4 and 600 < result.steps < 700
    assert result.verdict == "aligned" and result.columns == ("observ",)


def test_says_why_it_cannot_tell(pendulum):
    first = pendulum[0]
    cases = {
        "no episodes": [],
        "no state column": [{"image": np.zeros((201, 8, 8), np.uint8), "action": first["action"]}],
        "no numeric action": [{"observ": first["observ"]}],
        "only 0 steps": [{name: column[:2] for name, column in first.items()}] * 300,
        "actions never change": [{**e, "action": e["action"] * 0} for e in pendulum],
        "states never change": [{**e, "observ": e["observ"] * 0} for e in pendulum],
    }
    for reason, episodes in cases.items():
        assert str(check_alignment(episodes)).startswith("cannot tell: ")
        assert reason in check_alignment(episodes).reason


def test_bad_arguments_are_named(pendulum):
    with pytest.raises(SchemaError, match="'velocity'"):
        check_alignment(pendulum, columns=["velocity"])
    with pytest.raises(SchemaError, match="'action' has shape"):
        check_alignment([{**pendulum[0], "action": pendulum[0]["action"][1:]}])
    with pytest.raises(UsageError, match="max_rows"):
        check_alignment(pendulum, max_rows=0)


def test_dataset_is_sampled_all_over_without_pixels_or_annotations(tmp_path, format, monkeypatch):
    env = gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1", max_episode_steps=600),
        lambda state: {"state": state, "image": np.zeros((4, 4, 3), np.uint8)},
        gym.spaces.Dict(
            state=gym.spaces.Box(-8, 8, (3,)), image=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)
        ),
    )
    env.action_space.seed(0)
    with collector.CollectDataset(env, tmp_path, format=format) as env:
        for seed in range(4):
            env.reset(seed=seed)
            for _ in range(600):
                action = env.action_space.sample()
                env.annotate(plan=np.tanh(action))
                env.step(action)
    data, reads, read = collector.Dataset(tmp_path), [], collector.Dataset.read
    monkeypatch.setattr(collector.Dataset, "read", lambda *a: reads.append(a[1:]) or read(*a))
    result = check_dataset_alignment(data, max_rows=1200)
    assert result.verdict == "aligned" and result.columns == ("state",)
    assert {name for *_, names in reads for name in names} == {"state", "action"}
    assert sum(stop - start for _, start, stop, _ in reads) < 1200 + 250
    assert len({index for index, *_ in reads}) > 2


def test_dataset_without_states_cannot_tell(shared):
    result = check_dataset_alignment(collector.Dataset(shared / "corpus/pong"))
    assert str(result) == "cannot tell: there is no state column"


def test_slippery_discrete_world_is_decided_by_many_steps():
    episodes = play("FrozenLake-v1", 6000)
    assert [check_alignment(shifted(episodes, s)).shift for s in (-1, 0, 1)] == [-1, 0, 1]


def test_smooth_deterministic_policy_is_decided():
    episodes = play("Pendulum-v1", 1000, lambda s: np.float32([2 * np.sin(s[2] + 3 * s[1])]))
    assert [check_alignment(shifted(episodes, s)).shift for s in (-1, 0, 1)] == [-1, 0, 1]


def test_positions_without_velocities_raise_no_false_alarm():
    pytest.importorskip("mujoco")
    episodes = [{**e, "observ": e["observ"][:, :5]} for e in play("Hopper-v5", 2000)]
    result = check_alignment(episodes)
    assert result.verdict == "cannot tell" and "lack velocities" in result.reason


@pytest.mark.parametrize("lag", [0.1, 0.5])
def test_arm_that_follows_smooth_commands_is_not_called_shifted(lag):
    rng = np.random.default_rng(0)
    action = np.cumsum(np.cumsum(rng.normal(size=(2000, 3)), 0) * 0.01, 0)
    action, state = np.sin(action), np.zeros((2000, 3))
    for t in range(1, 2000):
        state[t] = state[t - 1] + lag * (action[t] - state[t - 1])
    assert check_alignment([{"observ": state.round(3), "action": action}]).shift in (0, None)


def test_controller_with_a_delayed_actuator_is_not_called_early():
    rng = np.random.default_rng(0)
    state, action = np.zeros((1500, 3)), np.zeros((1500, 1))
    for t in range(1, 1500):
        action[t] = state[t - 1, 1] + 0.3 * rng.normal()
        state[t] = 0.5 * state[t - 1] + [action[t - 1, 0], 0, 0] + [0.1, 1, 1] * rng.normal(size=3)
    result = check_alignment([{"observ": state, "action": action}])
    assert result.shift is None and "a row later" in result.reason


def found_shifts(episodes):
    return [check_alignment(shifted(episodes, shift)).shift for shift in (-1, 0, 1)]


def test_greedy_policy_on_noisy_sensors_is_decided():
    rng = np.random.default_rng(0)
    state, action = np.zeros((1000, 6)), np.zeros((1000, 1))
    hidden = np.zeros(6)
    for t in range(1, 1000):
        action[t] = -np.tanh(state[t - 1].sum() / 3)
        hidden = 0.9 * hidden + 0.05 * action[t] + 0.2 * rng.normal(size=6)
        state[t] = hidden + 0.3 * rng.normal(size=6)
    assert found_shifts([{"observ": state, "action": action}]) == [-1, 0, 1]


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("sensor", ["accelerometer", "servo"])
def test_action_that_can_be_read_from_its_effect_is_not_called_early(sensor, noise):
    rng = np.random.default_rng(0)
    state, action = np.zeros((1000, 6)), rng.normal(size=(1000, 2))
    position = velocity = np.zeros(2)
    for t in range(1, 1000):
        if sensor == "servo":
            velocity, third = 0.5 * (action[t] - position), rng.normal(size=2)
        else:
            third = action[t] @ [[1, 0.7], [-0.7, 1]] - position - velocity
            velocity = velocity + 0.3 * third
        position = position + velocity
        state[t] = np.hstack([position, velocity, third]) + noise * rng.normal(size=6)
    assert check_alignment([{"observ": state, "action": action}]).shift in (0, None)


def test_held_actions_in_a_slippery_world_are_decided():
    rng, held = np.random.default_rng(0), [0]

    def policy(state):
        held[0] = rng.integers(4) if rng.random() < 0.1 else held[0]
        return held[0]

    assert found_shifts(play("FrozenLake-v1", 2000, policy)) == [-1, 0, 1]


def test_greedy_table_shows_only_late_actions():
    table = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    assert found_shifts(play("FrozenLake-v1", 1000, table.__getitem__)) == [None, None, 1]


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_discrete_state_that_records_the_action_is_not_called_early(dtype):
    action = np.random.default_rng(0).integers(3, size=1000)
    state = np.cumsum(action - 1) % 5 * 3 + action
    assert check_alignment([{"observ": state.astype(dtype), "action": action}]).shift is None


def test_partly_shifted_table_is_not_called_aligned():
    episodes = play("FrozenLake-v1", 4000)
    cut = len(episodes) * 3 // 4
    assert check_alignment([*episodes[:cut], *shifted(episodes[cut:], -1)]).shift is None


def test_position_that_moves_only_by_the_action_is_decided():
    rng = np.random.default_rng(0)
    action = rng.normal(size=(2000, 2))
    moves = action * (rng.random((2000, 1)) < 0.5)
    assert found_shifts([{"observ": np.cumsum(moves, 0), "action": action}]) == [-1, 0, 1]
