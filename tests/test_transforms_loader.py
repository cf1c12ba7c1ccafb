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


@pytest.mark.parametrize(
    "options",
    [
        {"pad": True, "length": 15},
        {"pad": "both"},
        {"sampler": "stream", "length": 30},
        {"sampler": "prioritized"},
    ],
    ids=str,
)
def test_stacked_transitions_are_right_under_padding_streams_and_priorities(cartpole, options):
    data, steps = cartpole
    chain = [transforms.FrameStack("observ", frames=2), transforms.Transitions()]
    batch = sample(data, chain, indices=True, **options)
    episodes = {record.id: episode for record, episode in zip(data.records, data, strict=True)}
    assert len(batch["step"]) > len(steps)
    for index, (name, step) in enumerate(zip(batch["episode_id"], batch["step"], strict=True)):
        episode = episodes[name]
        assert_array_equal(batch["observation"][index], episode["observ"][[max(step - 1, 0), step]])
        assert_array_equal(batch["next_observation"][index], episode["observ"][step : step + 2])
        assert batch["action"][index] == episode["action"][step + 1]
        assert batch["terminal"][index] == episode["is_terminal"][step + 1]


def test_an_overlapping_stream_with_trimmed_shifts_loses_no_row_and_no_action(cartpole):
    data, steps = cartpole
    sampler, shift = collector.samplers.Stream(overlap=1), transforms.ShiftActions(trim=True)
    with collector.SequenceLoader(data, 1, 6, sampler=sampler, transform=shift, seed=0) as loader:
        batches = [next(loader) for _ in range(40)]
    rows = {name: np.concatenate([batch[name][0] for batch in batches]) for name in batches[0]}
    assert_array_equal(rows["has_action"], ~rows["is_last"])
    for row in np.flatnonzero(rows["has_action"][:-1]):
        action, following, _ = steps[rows["observ"][row].tobytes()]
        assert rows["action"][row] == action
        assert_array_equal(rows["observ"][row + 1], following)
