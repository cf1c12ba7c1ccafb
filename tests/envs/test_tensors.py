import gymnasium
import numpy as np
import pytest

from collector.envs import PixelObservations, ProcessObservation, TorchEnv, make, make_vector
from collector.errors import UsageError

torch = pytest.importorskip("torch")


def test_images_are_channels_first_in_minus_one_to_one():
    image = np.arange(8 * 32 * 3).reshape(8, 32, 3).astype(np.uint8)
    parts = {"rgb": image, "grey": image[..., 0], "stack": np.stack([image, image])}
    boxes = {key: gymnasium.spaces.Box(0, 255, v.shape, np.uint8) for key, v in parts.items()}
    env = ProcessObservation(make("CartPole-v1"), lambda _: parts, gymnasium.spaces.Dict(boxes))
    env = TorchEnv(env)
    observation, _ = env.reset()
    expected = torch.tensor(image).permute(2, 0, 1) / 127.5 - 1
    torch.testing.assert_close(observation["rgb"], expected)
    torch.testing.assert_close(observation["grey"], expected[:1])
    torch.testing.assert_close(observation["stack"][1], expected)
    assert (observation["rgb"].min(), observation["rgb"].max()) == (-1, 1)
    assert {key: value.numpy() for key, value in observation.items()} in env.observation_space
    assert isinstance(env, gymnasium.Wrapper) and env.step(torch.tensor(1))[1] == torch.tensor(1.0)


def counters(Counter, mode):
    lengths = iter([2, 5])

    def wrap(_):
        return PixelObservations(Counter(next(lengths)), (6, 8))

    return make_vector("CartPole-v1", 2, autoreset_mode=mode, wrap=wrap)


def test_final_observations_are_converted_too(Counter):
    envs = TorchEnv(counters(Counter, "same_step"))
    envs.reset()
    envs.step(torch.tensor([1, 2]))
    observation, reward, terminated, _, info = envs.step(torch.tensor([1, 2]))
    assert (reward.dtype, terminated.dtype) == (torch.float32, torch.bool)
    assert observation["t"].tolist() == [[0], [2]] and observation["t"].dtype == torch.float32
    final = info["final_obs"]
    assert final["t"].tolist() == [[2], [0]] and info["_final_obs"].tolist() == [True, False]
    assert torch.equal(final["image"][0], observation["image"][1]) and not final["image"][1].any()
    assert final["image"].shape == envs.observation_space["image"].shape == (2, 3, 6, 8)


def test_masks_and_actions_with_gradients_are_taken_as_tensors(Counter):
    envs = TorchEnv(counters(Counter, "disabled"))
    envs.reset()
    for _ in range(2):
        terminated = envs.step(torch.ones(2, requires_grad=True))[2]
    assert envs.reset(options={"reset_mask": terminated})[0]["t"].tolist() == [[0], [2]]
    with pytest.raises(UsageError, match="whole numbers"):
        envs.step(torch.tensor([0.5, 1]))
    with pytest.raises(UsageError, match="shape"):
        envs.step(torch.ones(2, 2))


def test_tensors_land_on_the_device(Counter):
    observation, _ = TorchEnv(counters(Counter, "next_step"), "meta").reset()
    assert {value.device.type for value in observation.values()} == {"meta"}
    with pytest.raises(UsageError, match="device 'abacus'"):
        TorchEnv(Counter(), "abacus")
