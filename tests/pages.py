"""Reading the page in tests."""

import numpy as np
import pytest

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=30_000)

PIXELS = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"


def panel(page, name):
    return page.locator(f'[data-column="{name}"]')


def cells(page, column):
    return page.locator(f"#rows > div > :nth-child({column + 1})")


def frame(page, name, row, shape):
    expect(panel(page, name)).to_have_attribute("data-row", str(row))
    values = panel(page, name).locator("canvas").evaluate(PIXELS)
    return np.array(values, np.uint8).reshape(*shape, 4)[..., :3]


def state_only(rewards):
    rewards = np.r_[0, rewards]
    return {
        "observ": np.arange(len(rewards)),
        "action": np.zeros(len(rewards), int),
        "reward": rewards,
    }
