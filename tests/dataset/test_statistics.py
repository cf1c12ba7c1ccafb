import numpy as np
import pytest

import collector
from collector import transforms
from collector.dataset.quantiles import Sketch

LEVELS = [0, 0.01, 0.25, 0.5, 0.99, 1]


def stored(folder, columns, episodes=1):
    with collector.Writer(folder) as writer:
        pieces = {name: np.array_split(values, episodes) for name, values in columns.items()}
        for at in range(episodes):
            own = {name: values[at] for name, values in pieces.items()}
            zeros = np.zeros(len(own["observ"]), np.float32)
            writer.write({"action": zeros, "reward": zeros} | own)
    return collector.Dataset(folder)


def assert_ranks(values, found, level):
    assert ((values < found).mean(0) <= level + 0.005).all()
    assert ((values <= found).mean(0) >= level - 0.005).all()


def test_quantiles_are_within_half_a_percent_in_rank(tmp_path):
    rng, rows = np.random.default_rng(0), 200_000
    ramp = np.arange(rows, dtype=float)
    features = [ramp, -ramp, rng.standard_cauchy(rows), rng.random(rows) < 0.3, ramp % 2048]
    values = np.stack(features, 1)
    found = stored(tmp_path, {"observ": values}, 77).statistics(quantiles=LEVELS)["observ"]
    for level in LEVELS:
        assert_ranks(values, found.quantiles[level], level)
    np.testing.assert_array_equal(found.quantiles[1], values.max(0))


def test_a_sketch_stays_within_its_stated_memory():
    sketch, rng = Sketch(), np.random.default_rng(0)
    for _ in range(1000):
        sketch.add(rng.random((1, 999)))
    held = sum(piece.nbytes for level in sketch._levels for piece in level)
    assert held <= Sketch.peak_bytes(999_000, 1, 8) < 200_000


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("axis", [1, 3])
def test_images_have_quantiles_for_each_channel(tmp_path, dtype, axis):
    pixels = np.random.default_rng(0).integers(5, [20, 90, 256], (30, 12, 12, 3)).astype(dtype)
    data = stored(tmp_path, {"observ": np.moveaxis(pixels, 3, axis)}, 3)
    found = data.statistics(["observ"], quantiles=LEVELS)["observ"]
    for level in LEVELS:
        assert found.quantiles[level].shape == found.mean.shape
        assert_ranks(pixels.reshape(-1, 3), found.quantiles[level].ravel(), level)


def test_normalize_maps_the_outer_quantiles_to_one(tmp_path):
    values = np.r_[0.0, np.arange(1, 100), 1e9]
    data = stored(tmp_path, {"observ": values, "action": values})
    statistics = data.statistics(["action"], quantiles=[0.99, 0.5, 0.01])
    assert statistics["action"].quantiles == {0.01: 1, 0.5: 50, 0.99: 99}
    normalize = transforms.Normalize(statistics, mode="quantile")
    scaled = normalize({"action": np.array([[1.0, 50, 99]])})
    assert scaled["action"].tolist() == [[-1, 0, 1]]
    assert normalize.inverse(scaled)["action"].tolist() == [[1, 50, 99]]
    with pytest.raises(collector.UsageError, match="two quantiles"):
        transforms.Normalize(data.statistics(), mode="quantile")
    with pytest.raises(collector.UsageError, match="quantiles must be a number from 0 to 1"):
        data.statistics(quantiles=[1, 99])


@pytest.mark.parametrize(
    "value, cause", [(np.nan, "episode 2"), (-np.inf, "episode 2"), (1e200, "overflow")]
)
def test_a_statistic_that_is_not_finite_is_reported(tmp_path, value, cause):
    values = np.ones((12, 2))
    values[7, 1] = value
    with pytest.warns(collector.CollectorWarning, match=f"'observ'.*{cause}"):
        found = stored(tmp_path, {"observ": values}, 4).statistics(quantiles=[0.5])
    assert found["observ"].mean[0] == found["observ"].quantiles[0.5][0] == 1
    with pytest.raises(collector.UsageError, match="not finite"):
        transforms.Normalize(found)


def test_quantiles_past_the_memory_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("collector.dataset.statistics.MAX_QUANTILE_BYTES", 1000)
    with pytest.raises(collector.UsageError, match="'observ'.*columns="):
        stored(tmp_path, {"observ": np.ones((20, 50))}).statistics(quantiles=[0.5])
