import importlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import collector

torch = pytest.importorskip("torch")
pytest.importorskip("dm_control")
pytest.importorskip("matplotlib")


@pytest.fixture
def notebook(monkeypatch):
    """The modules in notebooks/, on one thread and with a fixed seed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "notebooks")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield SimpleNamespace(
        loop=importlib.import_module("planet"),
        model=importlib.import_module("planet_model"),
        proof=importlib.import_module("planet_proof"),
    )
    torch.set_num_threads(threads)


def test_divergence_is_that_of_two_gaussians(notebook):
    states = [
        notebook.model.State(None, None, torch.randn(4, 3), torch.rand(4, 3) + 0.1) for _ in "ab"
    ]
    normals = [torch.distributions.Normal(state.mean, state.std) for state in states]
    expected = torch.distributions.kl_divergence(*normals).sum(-1)
    torch.testing.assert_close(notebook.model.divergence(*states), expected)


def test_planner_finds_the_best_actions_of_a_known_model(notebook):
    def imagine(state, actions):
        positions = state.memory[:, None] + actions.cumsum(1)
        return [notebook.model.State(x, x, x, x) for x in positions.unbind(1)]

    model = SimpleNamespace(
        rssm=SimpleNamespace(imagine=imagine), reward=lambda x: -((x[..., :1] - 1.5) ** 2)
    )
    start = notebook.model.State(*torch.zeros(4, 1, 1))
    actions = notebook.model.plan(model, start, torch.zeros(3, 1), candidates=300, iterations=10)
    np.testing.assert_allclose(actions[:, 0], [1, 0.5, 0], atol=0.05)


def test_a_prediction_depends_on_earlier_actions_only(notebook):
    model = notebook.model.WorldModel(torch.zeros(4), actions=1, size=16, latent=4).eval()
    context, actions = torch.randn(1, 2, 4), torch.zeros(1, 6, 1)
    before = model.predict(context, actions)
    actions[0, 4] = 1
    changed = (model.predict(context, actions) != before).any(-1)
    assert changed.tolist() == [[False, False, True, True]]


def test_from_state_the_loop_learns_from_its_own_episodes(notebook, tmp_path):
    settings = replace(notebook.loop.STATE, rounds=3, updates=100, candidates=64, iterations=2)
    _, history = notebook.loop.train(settings, tmp_path)

    assert [summary["episodes"] for summary in history] == [5, 6, 7]
    assert history[-1]["observation"] < history[0]["observation"] / 5
    records = collector.Dataset(tmp_path).records
    assert [record.metadata["policy"] for record in records] == ["random"] * 5 + ["planner"] * 3
    returns = [record.total_reward for record in records]
    assert returns[5:] == pytest.approx([summary["return"] for summary in history], rel=1e-5)
    assert np.mean(returns[5:]) > 1.5 * np.mean(returns[:5])


def test_from_pixels_the_loop_runs_and_predicts_held_out_frames(notebook, tmp_path):
    settings = replace(
        notebook.loop.PIXELS, max_steps=19, seed_episodes=2, rounds=2, updates=15, batch_size=2
    )
    agent, history = notebook.loop.train(settings, tmp_path / "train")
    assert history[-1]["observation"] < history[0]["observation"]

    with notebook.loop.make_env(settings, tmp_path / "held-out") as env:
        notebook.loop.play(env, seed=99)
    frames = notebook.proof.open_loop(agent, tmp_path / "held-out")
    errors = notebook.proof.errors(frames)
    pixels = (collector.Dataset(tmp_path / "held-out")[0]["image"] >> 3) / 32
    repeated = np.square(pixels[5:] - pixels[4]).mean((1, 2, 3))
    np.testing.assert_allclose(errors["last frame"], [repeated], rtol=1e-4)
    assert np.isfinite(errors["model"]).all()
    assert (errors["model"] != errors["shuffled actions"]).any()
    notebook.proof.draw_predictions(frames, windows=1).savefig(tmp_path / "predictions.png")


def test_an_untrained_model_fails_the_proofs(notebook, tmp_path):
    short = {"max_steps": 19, "seed_episodes": 1, "rounds": 1, "updates": 1, "iterations": 1}
    pixels, state = replace(notebook.loop.PIXELS, **short), replace(notebook.loop.STATE, **short)
    assert not notebook.proof.prove_pixels(tmp_path, pixels, episodes=1)
    assert not notebook.proof.prove_state(tmp_path, state, episodes=2)
    assert not notebook.proof.prove_video(tmp_path / "video", pixels, episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["prove_pixels", "prove_state", "prove_video"])
def test_the_proofs_hold(notebook, tmp_path, proof):
    assert getattr(notebook.proof, proof)(tmp_path)
