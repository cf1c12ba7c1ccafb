"""Each row of the manual's table of agents, against the rule that the agent's own code follows."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from loading import assert_distribution, fill, starts, take

from collector import SequenceLoader, samplers

MANUAL = (Path(__file__).parents[2] / "docs/reference/samplers.md").read_text()
SIZES = [70, 66, 90, 75, 80]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("recipes"), SIZES)


def draw(folder, agent, windows=20_000, columns=("observ", "is_first"), **names):
    """Batches with the arguments that the manual gives, but larger ones."""
    (arguments,) = re.findall(rf"^\| {re.escape(agent)} \| `\w+, (.*?)`", MANUAL, re.MULTILINE)
    names |= vars(samplers) | {"SequenceLoader": SequenceLoader, "data": folder, "columns": columns}
    return take(
        eval(f"SequenceLoader(data, {windows}, {arguments}, columns=columns, seed=0)", names), 1
    )


@pytest.mark.parametrize("agent, length", [("PlaNet, Dreamer", 50), ("TD-MPC2", 4)])
def test_an_episode_and_then_a_start(folder, agent, length):
    counts = [rows - length + 1 for rows in SIZES]
    rule = {(mark, at): 1 / count for mark, count in enumerate(counts) for at in range(count)}
    assert_distribution(starts(draw(folder, agent)), rule)


def test_dreamer_v2(folder):
    rule = Counter()
    for mark, rows in enumerate(SIZES):
        for start in range(rows - 50 + 50 + 1):
            rule[mark, min(start, rows - 50)] += 1 / (rows + 1)
    assert_distribution(starts(draw(folder, "DreamerV2 with `prioritize_ends`")), rule)


@pytest.mark.parametrize("agent", ["dreamerv3-torch", "DreamerV3"])
def test_windows_that_cross_episodes(folder, agent):
    (batch,) = draw(folder, agent, 8000)
    mark, row = np.moveaxis(batch["observ"], 2, 0)
    ended = row[:, :-1] == np.take(SIZES, mark[:, :-1]) - 1
    assert batch["is_first"][:, 0].all() and (batch["is_first"][:, 1:] == ended).all()
    assert (row[:, 1:] == np.where(ended, 0, row[:, :-1] + 1)).all()
    drawn = starts([batch])
    every = {(mark, at): 1 for mark, rows in enumerate(SIZES) for at in range(rows)}
    if agent == "DreamerV3":
        assert drawn[:7] == [(0, 0), (0, 65), (1, 0), (1, 65), (2, 0), (2, 65), (3, 0)]
    assert_distribution(drawn[10:], every)


@pytest.mark.parametrize("beyond", [False, True])
@pytest.mark.parametrize("shares", [None, (0.1, 0.1, 0.1, 0.7)])
def test_diamond(folder, beyond, shares):
    """Its row t has our observation t, and the action and the reward of our row t + 1."""
    length, rule = 19, Counter()
    chances = [0.1, 0.1, 0.1, 0.35, 0.35] if shares else [rows - 1 for rows in SIZES]
    for mark, rows in enumerate(SIZES):
        for t in range(steps := rows - 1):
            for j in range(length):
                start = t - j if beyond else min(steps, t + 1 + j) - length
                rule[mark, start] += chances[mark] / steps
    agent = "DIAMOND with `can_sample_beyond_end`" if beyond else "DIAMOND"
    (batch,) = draw(folder, agent, 120_000, seq_length=length, sample_weights=shares)
    at = batch["mask"].argmax(1)
    mark, row = batch["observ"][np.arange(len(at)), at].T
    assert_distribution(list(zip(mark.tolist(), (row - at).tolist(), strict=True)), rule)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("frames"), [25, 30], pixels=True)


def test_diffusion_policy(frames):
    """One window for each step, with the ends repeated."""
    (batch,) = draw(frames, "Diffusion Policy, ACT", 2000, None)
    now = batch["observ"][:, 1]
    rule = {(mark, at): 1 for mark, rows in enumerate([25, 30]) for at in range(rows - 1)}
    assert_distribution(list(map(tuple, now.tolist())), rule)
    assert (batch["observ"][:, 0, 1] == np.maximum(now[:, 1] - 1, 0)).all()
    wanted, last = now[:, 1:] + np.arange(1, 17), np.take([24, 29], now[:, :1])
    assert (batch["action"][..., 0] == np.minimum(wanted, last)).all()
    assert (batch["mask/action"] == (wanted <= last)).all()


def test_dino_wm(frames):
    """Every clip of 4 frames, 5 apart, with the 5 actions taken from each on."""
    (batch,) = draw(frames, "DINO-WM, stable-worldmodel", 1000, None)
    rule = {(mark, at): 1 for mark, rows in enumerate([25, 30]) for at in range(rows - 20)}
    assert_distribution(starts([batch]), rule)
    rows = batch["observ"][..., 1]
    assert (np.diff(rows) == 5).all() and batch["image"].shape[:2] == (1000, 4)
    assert (batch["action"][..., 0].reshape(-1, 4, 5) == rows[..., None] + np.arange(1, 6)).all()


def test_ogbench(folder):
    (batch,) = draw(folder, "OGBench", 100_000)
    assert_distribution(
        starts([batch]),
        {(mark, at): 1 for mark, rows in enumerate(SIZES) for at in range(rows - 1)},
    )
    here = (batch["observ"][:, 0] == [0, 59]).all(1) | (batch["observ"][:, 0] == [1, 55]).all(1)
    value = {-1: 0.3, 0: 0.2, 10: 0.5 * 0.99**9}
    near = sum(0.5 * 0.01 * 0.99**at for at in range(9))
    drawn = [at if at in value else "near" for at in batch["value/distance"][here].tolist()]
    assert_distribution(drawn, value | {"near": near})
    assert_distribution(batch["actor/distance"][here].tolist(), dict.fromkeys(range(1, 11), 1))
