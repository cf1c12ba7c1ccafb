"""The transforms behind a real loader, on recorded episodes."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import collector
from collector import transforms


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """A dataset, and what the environment did from each observation."""
    folder, steps = tmp_path_factory.mktemp("cartpole"), {}
    with collector.CollectDataset(gym.make("CartPole-v1", max_episode_steps=18), folder) as env:
        env.action_space.seed(0)
        for seed in range(8):
            observation, done = env.reset(seed=seed)[0], False
            while not done:
                action = env.action_space.sample()
                following, _, terminated, truncated, _ = env.step(action)
                steps[observation.tobytes()] = (action, following, terminated)
                observation, done = following, terminated or truncated
    return collector.Dataset(folder), steps


def sample(data, transform, **options):
    options = {"batch_size": 512, "length": 4, "seed": 0, **options}
    with collector.SequenceLoader(data, transform=transform, **options) as loader:
        return next(loader)


def test_transitions_are_the_steps_that_the_environment_took(cartpole):
    data, steps = cartpole
    batch = sample(data, transforms.Transitions(n=3, discount=0.5), batch_size=2048)
    assert {start.tobytes() for start in batch["observation"]} == steps.keys()
    assert batch["terminal"].any() and not batch["terminal"][batch["steps"] < 3].all()
    for index, observation in enumerate(batch["observation"]):
        assert batch["action"][index] == steps[observation.tobytes()][0]
        for _ in range(batch["steps"][index]):
            _, observation, terminated = steps[observation.tobytes()]
        assert_array_equal(batch["next_observation"][index], observation)
        assert batch["terminal"][index] == terminated
    assert_array_equal(batch["reward"], 2 - 2 * 0.5 ** batch["steps"])


def test_shifted_one_hot_actions_are_those_chosen_from_each_observation(cartpole):
    data, steps = cartpole
    batch = sample(data, [transforms.OneHotActions(2), transforms.ShiftActions()])
    acted = batch["has_action"]
    chosen = [steps[observation.tobytes()][0] for observation in batch["observ"][acted]]
    assert_array_equal(batch["action"][acted], np.eye(2)[chosen])
    assert acted[:, :-1].all() and not batch["action"][~acted].any()


def test_the_statistics_of_a_dataset_standardise_it(cartpole):
    data, _ = cartpole
    normalize = transforms.Normalize(data.statistics())
    rows = np.concatenate([normalize(episode)["observ"] for episode in data])
    assert_allclose(rows.mean(0), 0, atol=1e-5)
    assert_allclose(rows.std(0), 1, atol=1e-5)
    assert sample(data, normalize)["action"].dtype == np.int64


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 16, 16), (16, 16)])
def test_images_are_normalised_by_channel_and_noised_by_the_seed(tmp_path, shape):
    images = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8)
    with collector.Writer(tmp_path) as writer:
        writer.write({"image": images, "action": np.zeros(6, int), "reward": np.zeros(6)})
    data = collector.Dataset(tmp_path)
    whole = {"batch_size": 1, "length": 6}

    normalised = sample(data, transforms.Normalize(data.statistics(["image"])), **whole)["image"]
    assert_allclose([normalised.mean(), normalised.std()], [0, 1], atol=1e-4)

    first, same, other = (
        sample(data, transforms.PreprocessImages(), **whole, **options)["image"]
        for options in ({}, {"prefetch": 0}, {"seed": 1})
    )
    assert_array_equal(first, same)
    assert (first != other).mean() > 0.99
