"""The replay buffer for Stable-Baselines3 gives the transitions that its own buffer would."""

import gymnasium
import numpy as np
import pytest

import collector

sb3 = pytest.importorskip("stable_baselines3")
ReplayBuffer = collector.integrations.sb3.ReplayBuffer


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=7)


def in_a_dict():
    env = gymnasium.make("CartPole-v1", max_episode_steps=12)
    space = gymnasium.spaces.Dict(pole=env.observation_space, side=gymnasium.spaces.Discrete(2))
    return gymnasium.wrappers.TransformObservation(
        env, lambda o: {"pole": o, "side": int(o[0] > 0)}, space
    )


def trainer(name, make, count, path=None, **options):
    envs = sb3.common.vec_env.DummyVecEnv([make] * count)
    if path is not None:
        options |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": path}}
    policy = "MultiInputPolicy" if make is in_a_dict else "MlpPolicy"
    return getattr(sb3, name)(policy, envs, seed=0, policy_kwargs={"net_arch": [8]}, **options)


def transitions(samples):
    parts = [
        v for field in samples[:5] for v in (field.values() if type(field) is dict else [field])
    ]
    rows = np.concatenate([part.numpy().astype(float) for part in parts], 1)
    return {tuple(row) for row in rows.tolist()}, [(part.dtype, part.shape) for part in parts]


@pytest.mark.parametrize(
    ("name", "make", "count"), [("SAC", pendulum, 1), ("TD3", pendulum, 3), ("DQN", in_a_dict, 2)]
)
def test_it_holds_the_transitions_of_the_trainers_own_buffer(tmp_path, name, make, count):
    found = []
    for path in (None, tmp_path):
        model = trainer(name, make, count, path, learning_starts=1000, buffer_size=1000)
        model.learn(48).learn(24)  # The second call resets in the middle of an episode.
        found.append((model.replay_buffer.size(), *transitions(model.replay_buffer.sample(3000))))
    assert found[0] == found[1] and len(found[1][1]) == 72
    model.learning_starts = 0
    model.learn(16)
    model.replay_buffer.close()
    assert collector.Dataset(tmp_path).steps >= 88 and collector.verify(tmp_path).ok


def test_a_new_trainer_goes_on_from_the_folder_or_from_a_saved_buffer(tmp_path):
    first = trainer("SAC", pendulum, 1, tmp_path / "steps", learning_starts=0).learn(10)
    first.save_replay_buffer(tmp_path / "buffer.pkl")
    expected = transitions(first.replay_buffer.sample(500))
    second = trainer("SAC", pendulum, 1, tmp_path / "steps")
    assert transitions(second.replay_buffer.sample(500)) == expected
    third = trainer("SAC", pendulum, 1)
    third.load_replay_buffer(tmp_path / "buffer.pkl")
    assert transitions(third.replay_buffer.sample(500)) == expected
    assert third.learn(3).replay_buffer.size() == 13


def test_it_needs_a_path():
    with pytest.raises(collector.UsageError, match="replay_buffer_kwargs"):
        trainer("SAC", pendulum, 1, replay_buffer_class=ReplayBuffer)
