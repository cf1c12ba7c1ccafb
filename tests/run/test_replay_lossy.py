"""Replaying frames that were stored with a lossy codec."""

import gymnasium
import numpy as np
import pytest

import collector


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, frame):
        self.frame = frame

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        return self.frame, 0.0, True, False, {}


def test_a_frame_with_nan_differs_from_the_stored_one(tmp_path):
    pytest.importorskip("simplejpeg")
    frame = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    with collector.CollectDataset(Camera(frame), tmp_path, codecs={"observ": "jpeg"}) as env:
        env.reset(seed=0)
        env.step(0)
    assert collector.replay(tmp_path, lambda: Camera(frame)).ok
    broken = frame.astype(np.float32)
    broken[0, 0] = np.nan
    report = collector.replay(tmp_path, lambda: Camera(broken))
    assert not report.ok and "its PSNR is nan" in str(report)
