import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from collector.errors import SchemaError, UsageError
from collector.transforms import (
    ChannelsFirst,
    FrameStack,
    Normalize,
    OneHotActions,
    PreprocessImages,
    ShiftActions,
    Transitions,
)


def episode(number, steps, terminal=False, has_final=True):
    """An episode whose values name their episode and row: 100 * number + row."""
    row = np.arange(steps + 1)
    code = 100 * number + row
    return {
        "observ": code.astype(np.float32),
        "action": np.where(row > 0, code, 0),
        "reward": np.where(row > 0, code / 8, 0).astype(np.float32),
        "is_first": row == 0,
        "is_last": row == steps,
        "is_terminal": (row == steps) & terminal,
        "has_observation": (row < steps) | has_final,
        "mask": np.ones(steps + 1, bool),
    }


def padding(rows):
    return {name: np.zeros(rows, values.dtype) for name, values in episode(0, 0).items()}


def windows(pieces, length, starts=(0,)):
    """Lay the pieces end to end and cut a read-only batch out of them."""
    batch = {}
    for name in pieces[0]:
        stream = np.concatenate([piece[name] for piece in pieces])
        batch[name] = np.stack([stream[start : start + length] for start in starts])
        batch[name].flags.writeable = False
    return batch


@st.composite
def streams(draw):
    """Episodes by number, and all windows of 6 rows over them, padded on both sides."""
    specs = draw(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.booleans()), min_size=1))
    episodes = {number: episode(number, *spec) for number, spec in enumerate(specs[:5], 1)}
    pieces = [padding(3), *episodes.values(), padding(3)]
    rows = sum(len(piece["mask"]) for piece in pieces)
    return episodes, windows(pieces, 6, range(rows - 5))


def real_rows(episodes, batch):
    """Yield each real row's place in the batch, its episode and its row in that episode."""
    for window, row in zip(*np.nonzero(batch["mask"]), strict=True):
        number, step = divmod(int(batch["observ"][window, row]), 100)
        yield window, row, episodes[number], step


def statistics(values):
    values = np.asarray(values, np.float64)
    return SimpleNamespace(
        mean=values.mean(0), std=values.std(0), min=values.min(0), max=values.max(0)
    )


# Images


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("noise", [True, False])
def test_every_pixel_stays_in_its_bin_and_comes_back(bits, noise):
    pixels = np.tile(np.arange(256, dtype=np.uint8), 1100)[:-1]  # Several chunks and an odd rest.
    transform = PreprocessImages(bits=bits, noise=noise)
    result = transform({"image": pixels}, np.random.default_rng(0))
    assert result["image"].dtype == np.float32
    within = (result["image"] + 0.5) * 2**bits - pixels // 2 ** (8 - bits)
    assert within.min() >= 0 and within.max() < 1
    assert noise or (within == 0.5).all()
    expected = pixels >> (8 - bits) << (8 - bits)
    assert_array_equal(transform.inverse(result)["image"], expected, strict=True)


@pytest.mark.parametrize("generator", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_noise_is_uniform_independent_and_follows_the_generator(generator):
    def noise(seed):
        batch = {"image": np.zeros(2**18, np.uint8)}
        return (PreprocessImages()(batch, np.random.Generator(generator(seed)))["image"] + 0.5) * 32

    values = noise(0)
    counts = np.histogram(values, 32, (0, 1))[0]
    assert ((counts - 2**13) ** 2 / 2**13).sum() < 70  # Chi-squared, 31 degrees: p = 0.0001.
    for lag in (1, 4, 2**17):
        assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.015
    assert_array_equal(values, noise(0))
    assert (values != noise(1)).mean() > 0.99


def test_inverse_clips_predictions_and_skips_absent_columns():
    predicted = np.array([-np.inf, -0.7, -1e-9, 0, 0.5, 9], np.float32)
    result = PreprocessImages(["image", "wrist"]).inverse({"image": predicted})
    assert result["image"].tolist() == [0, 0, 120, 128, 248, 248]


def test_padded_images_stay_zero():
    batch = {"image": np.full((1, 2, 2, 2, 3), 255, np.uint8), "mask": np.array([[True, False]])}
    result = PreprocessImages()(batch)
    for images in (result["image"], PreprocessImages().inverse(result)["image"]):
        assert images[0, 0].all() and not images[0, 1].any()


@pytest.mark.parametrize("copy", [True, False])
def test_channels_first_takes_colour_grey_and_stacked_images(copy):
    rng = np.random.default_rng(0)
    shapes = {"cam/rgb": (2, 3, 4, 5, 3), "cam/grey": (2, 3, 4, 5), "cam/stack": (2, 3, 6, 4, 5, 3)}
    batch = {name: rng.integers(0, 256, shape, np.uint8) for name, shape in shapes.items()}
    result = ChannelsFirst("cam", copy=copy)(batch)
    assert_array_equal(result["cam/rgb"], batch["cam/rgb"].transpose(0, 1, 4, 2, 3), strict=True)
    assert_array_equal(result["cam/grey"], batch["cam/grey"][:, :, None], strict=True)
    assert_array_equal(result["cam/stack"], batch["cam/stack"].transpose(0, 1, 2, 5, 3, 4))
    assert result["cam/rgb"].flags.c_contiguous == copy
    assert np.shares_memory(result["cam/rgb"], batch["cam/rgb"]) != copy


# One-hot actions


def test_one_hot_tells_action_zero_from_filler_and_padding():
    batch = {
        "action": np.array([[0, 0, 2, 0, 1, 0]]),
        "is_first": np.array([[1, 0, 0, 1, 0, 0]], bool),
        "mask": np.array([[1, 1, 1, 1, 1, 0]], bool),
    }
    expected = [[[0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]]]
    assert_array_equal(OneHotActions(3)(batch)["action"], np.float32(expected), strict=True)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=1),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 3], start=[5, -1]),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
    ],
    ids=str,
)
def test_one_hot_agrees_with_gymnasium(space):
    space.seed(0)
    actions = np.array([space.sample() * (row > 0) for row in range(30)])
    batch = {"action": actions[None], "is_first": np.arange(30)[None] == 0}
    (vectors,) = OneHotActions(space)(batch)["action"]
    assert not vectors[0].any()
    assert_array_equal(vectors[1:], [spaces.flatten(space, action) for action in actions[1:]])


def test_one_hot_encodes_the_discrete_parts_of_a_nested_space():
    space = spaces.Dict(aim=spaces.Box(-1, 1), keys=spaces.Tuple([spaces.Discrete(2)]))
    batch = {
        "action/aim": np.ones((1, 2, 1), np.float32),
        "action/keys/0": np.array([[0, 1]]),
        "is_first": np.array([[True, False]]),
    }
    result = OneHotActions(space)(batch)
    assert result["action/aim"] is batch["action/aim"]
    assert result["action/keys/0"].tolist() == [[[0, 0], [0, 1]]]


def test_one_hot_of_a_batch_with_no_action_at_all():
    assert OneHotActions(2)(windows([episode(1, 0)], 1))["action"].tolist() == [[[0, 0]]]


# Shifted actions


@given(streams())
def test_shifted_action_is_the_one_chosen_from_the_row(stream):
    episodes, batch = stream
    result = ShiftActions()(batch)
    expected = np.zeros_like(batch["action"])
    for window, row, source, step in real_rows(episodes, batch):
        if row < 5 and not source["is_last"][step]:
            expected[window, row] = source["action"][step + 1]
    assert_array_equal(result["action"], expected, strict=True)
    assert_array_equal(result["has_action"], expected != 0)
    assert result["reward"] is batch["reward"]
    for name, values in ShiftActions(trim=True)(batch).items():
        assert_array_equal(values, result[name][:, :-1])


@given(streams())
def test_shifting_commutes_with_one_hot_and_normalize(stream):
    _, batch = stream
    shift = ShiftActions()
    for other in (OneHotActions(600), Normalize({"action": statistics([1, 4])}, "action")):
        assert_array_equal(shift(other(batch))["action"], other(shift(batch))["action"])


def test_text_actions_shift_with_empty_filler():
    batch = {"action": np.array([["", "go", "stop"]]), "is_first": np.array([[1, 0, 0]], bool)}
    assert ShiftActions()(batch)["action"].tolist() == [["go", "stop", ""]]


# Frame stacks


@given(streams(), st.integers(1, 6), st.sampled_from(["first", "zeros"]))
def test_stacks_hold_only_their_own_episode(stream, frames, fill):
    episodes, batch = stream
    result = FrameStack("observ", frames=frames, fill=fill)(batch)
    for window, row, source, step in real_rows(episodes, batch):
        assert result["mask"][window, row] == (min(step, frames - 1) <= row)
        stack = result["observ"][window, row]
        assert set(stack) <= {0, *source["observ"]}
        if result["mask"][window, row]:
            before = [source["observ"][0] if fill == "first" else 0] * frames
            assert stack.tolist() == [*before, *source["observ"][: step + 1]][-frames:]
    assert not result["observ"][~batch["mask"]].any()
    assert not result["mask"][~batch["mask"]].any()
    for name, values in FrameStack("observ", frames=frames, fill=fill, trim=True)(batch).items():
        assert_array_equal(values, result[name][:, frames - 1 :])


@pytest.mark.parametrize(("fill", "padding_type"), [("first", "reset"), ("zeros", "zero")])
def test_stacks_are_those_that_gymnasium_shows_the_policy(fill, padding_type):
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4, padding_type=padding_type)
    stacks = []
    for seed in range(3):
        stacks += [env.reset(seed=seed)[0], *(env.step(step % 2)[0] for step in range(5))]
    stacks = np.array(stacks)[None]
    batch = {"observ": stacks[:, :, -1], "is_first": np.arange(18)[None] % 6 == 0}
    result = FrameStack("observ", fill=fill)(batch)
    assert_array_equal(result["observ"], stacks, strict=True)
    assert result["mask"].all()


# Transitions


@settings(max_examples=100)
@given(streams(), st.integers(1, 5))
def test_transitions_match_a_walk_through_the_episodes(stream, n):
    episodes, batch = stream
    expected = []
    for window, row, source, step in real_rows(episodes, batch):
        last = len(source["mask"]) - 1
        usable = source["has_observation"][last] or source["is_terminal"][last]
        end = min(step + n, last if usable else last - 1)
        if end <= step or row + min(n, last - step) > 5:
            continue
        terminal = source["is_terminal"][end]
        expected.append(
            {
                "observation": source["observ"][step],
                "action": source["action"][step + 1],
                "reward": sum(r / 2**k for k, r in enumerate(source["reward"][step + 1 : end + 1])),
                "next_observation": source["observ"][end],
                "terminal": terminal,
                "discount": 0 if terminal else 0.5 ** (end - step),
                "steps": end - step,
                "window": window,
            }
        )
    flat = Transitions(n=n, discount=0.5)(batch)
    fixed = Transitions(n=n, discount=0.5, flatten=False)(batch)
    assert len(flat) == 8 and fixed["mask"].shape == (len(batch["mask"]), 5)
    for name, values in flat.items():
        assert values.tolist() == [transition[name] for transition in expected], name
        assert_array_equal(fixed[name][fixed["mask"]], values, strict=True)
        assert name == "window" or not fixed[name][~fixed["mask"]].any()


def test_the_last_steps_of_an_episode_start_transitions_too():
    result = Transitions(n=3)(windows([episode(1, 5, terminal=True)], 4, range(3)))
    assert result["observation"].tolist() == [100, 101, 102, 103, 104]
    assert result["steps"].tolist() == [3, 3, 3, 2, 1]
    assert result["terminal"].tolist() == [False, False, True, True, True]


def test_transitions_carry_several_observations_annotations_and_vector_rewards():
    batch = windows([episode(1, 2)], 3)
    code = batch.pop("observ")
    batch.update({"arm/joints": code, "goal": -code, "value": code, "log_prob": code})
    batch["reward"] = np.float32([[[0, 0], [1, 10], [2, 20]]])
    result = Transitions(["arm", "goal"], n=2, discount=0.5, actions=["action", "log_prob"])(batch)
    assert result["observation/arm/joints"].tolist() == [100, 101]
    assert result["next_observation/goal"].tolist() == [-102, -102]
    assert result["value"].tolist() == [100, 101]
    assert result["log_prob"].tolist() == [101, 102]
    assert_array_equal(result["reward"], np.float32([[2, 20], [2, 20]]), strict=True)
    assert Transitions("arm")(batch)["next_observation/joints"].tolist() == [101, 102]


def test_transitions_skip_rows_whose_stack_is_incomplete():
    batch = FrameStack("observ", frames=3)(windows([episode(1, 9)], 4, [0, 4]))
    result = Transitions()(batch)
    expected = [[100, 100, 100], [100, 100, 101], [100, 101, 102], [104, 105, 106]]
    assert result["observation"].tolist() == expected
    assert result["next_observation"][-1].tolist() == [105, 106, 107]


# Normalisation


def test_normalize_standardises_and_inverts_without_losing_precision():
    values = np.random.default_rng(0).normal([1e9, -3, 0.1], [1, 5, 0], (60, 3))
    transform = Normalize({"observ": statistics(values)})
    result = transform({"observ": values.reshape(6, 10, 3)})
    assert result["observ"].dtype == np.float32
    assert_allclose(result["observ"].mean((0, 1)), 0, atol=1e-5)
    assert_allclose(result["observ"].std((0, 1)), [1, 1, 0], atol=1e-5)
    assert_allclose(transform.inverse(result)["observ"].reshape(60, 3), values, 1e-6, 1e-5)


def test_normalize_to_a_range_with_clipping():
    transform = Normalize({"image": statistics([[10], [30]])}, mode="range", clip=2)
    result = transform({"image": np.uint8([[[0], [10], [25], [30], [255]]])})
    assert result["image"].ravel().tolist() == [-2, -1, 0.5, 1, 2]


def test_normalize_leaves_filler_padding_flags_and_discrete_actions():
    batch = windows([episode(1, 1), episode(2, 1), padding(1)], 5)
    transform = Normalize({name: statistics([1, 3]) for name in [*batch, "not_loaded"]})
    result = transform(batch)
    assert result["observ"].tolist() == [[98, 99, 198, 199, 0]]
    assert result["reward"].tolist() == [[0, 101 / 8 - 2, 0, 201 / 8 - 2, 0]]
    assert all(result[name] is batch[name] for name in batch.keys() - {"observ", "reward"})
    for name, values in transform.inverse(result).items():
        assert_array_equal(values, batch[name], strict=True)


def test_normalize_keeps_the_reward_where_a_stream_begins_in_mid_episode():
    transform = Normalize({"reward": statistics([1, 3])})
    batch = {"reward": np.float32([[0], [5], [0]]), "is_first": np.ones((3, 1), bool)}
    assert transform(batch)["reward"][:2].tolist() == [[0], [3]]
    batch["step"] = np.array([[0], [7], [9]])
    assert transform(batch)["reward"].tolist() == [[0], [3], [-2]]


# What holds for all of them


@pytest.mark.parametrize(
    "transform",
    [
        PreprocessImages(noise=False),
        ChannelsFirst(),
        OneHotActions(300),
        Normalize({"observ": statistics([1, 2])}),
        ShiftActions(trim=True),
        FrameStack(frames=2, trim=True),
        Transitions("image"),
        Transitions("image", flatten=False),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_transforms_pickle_and_leave_their_input_and_extras_alone(transform):
    batch = windows([episode(1, 3), episode(2, 2), padding(2)], 4, [0, 2, 4, 5])
    batch["image"] = np.broadcast_to(np.uint8(200), (4, 4, 2, 2, 3))
    extras = {"weight": np.arange(4.0), "ids": list("abcd"), "index": 7, "pair": np.ones((4, 2))}
    batch.update(extras)
    before = dict(batch)
    result = transform(batch)
    assert batch.keys() == before.keys() and all(batch[name] is before[name] for name in batch)
    assert all(result[name] is value for name, value in extras.items())
    for name, values in pickle.loads(pickle.dumps(transform))(batch).items():
        assert_array_equal(values, result[name], strict=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PreprocessImages(bits=9), "bits"),
        (lambda: PreprocessImages(bits=0), "bits"),
        (lambda: PreprocessImages(5), "columns"),
        (lambda: ChannelsFirst([]), "columns"),
        (lambda: OneHotActions(spaces.Box(0, 1)), "Discrete"),
        (lambda: OneHotActions(2.5), "space"),
        (lambda: FrameStack(frames=0), "frames"),
        (lambda: FrameStack(fill="edge"), "fill"),
        (lambda: Transitions(n=0), "n must"),
        (lambda: Transitions(discount=1.5), "discount"),
        (lambda: Normalize({}), "statistics"),
        (lambda: Normalize({"a": statistics([1])}, "b"), "no statistics for 'b'"),
        (lambda: Normalize({"a": statistics([np.nan])}), "'a' are not finite"),
        (lambda: Normalize({"a": statistics([1])}, mode="unit"), "mode"),
        (lambda: Normalize({"a": statistics([1])}, clip=0), "clip"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def without(name):
    return lambda batch: {key: value for key, value in batch.items() if key != name}


def adding(name, value):
    return lambda batch: {**batch, name: value}


@pytest.mark.parametrize(
    ("chain", "error", "message"),
    [
        ([PreprocessImages()], SchemaError, "'image'.*'observ'"),
        ([PreprocessImages("observ")], SchemaError, "uint8.*float32"),
        ([PreprocessImages("action").inverse], SchemaError, "int64"),
        ([adding("image", [np.nan]), PreprocessImages().inverse], SchemaError, "NaN"),
        ([ChannelsFirst("observ")], SchemaError, r"shape \(1, 4\)"),
        ([OneHotActions(102)], SchemaError, "holds 102, outside 0 to 101"),
        ([OneHotActions(200), OneHotActions(200)], SchemaError, "once"),
        ([adding("action/x", np.zeros((1, 4))), OneHotActions(200)], SchemaError, "nested"),
        ([without("is_first"), OneHotActions(200)], SchemaError, "'is_first'.*columns="),
        ([adding("is_first", np.ones(4, bool)), ShiftActions()], SchemaError, "one episode"),
        ([adding("weight", np.ones(1)), FrameStack("weight")], SchemaError, "every row"),
        ([ShiftActions(), ShiftActions()], UsageError, "already"),
        ([ShiftActions(), Transitions()], UsageError, "already"),
        ([Transitions(), ChannelsFirst("observation")], UsageError, "before Transitions"),
        ([Transitions(n=4)], UsageError, "at least 5 rows"),
        ([FrameStack("observ", frames=5, trim=True)], UsageError, "at least 5 rows"),
        ([adding("discount", np.ones((1, 4))), Transitions()], SchemaError, "'discount'"),
        ([Normalize({"observ": statistics([[1, 2]])})], SchemaError, "move axes"),
        ([Normalize({"other": statistics([1])})], SchemaError, "'other'"),
    ],
)
def test_batches_that_do_not_fit_are_refused(chain, error, message):
    batch = windows([episode(1, 3)], 4)
    for transform in chain[:-1]:
        batch = transform(batch)
    with pytest.raises(error, match=message):
        chain[-1](batch)
