"""What the loader's tests share. `observ` holds `(mark, row)`, so a batch names its own rows."""

import itertools
import os

import numpy as np
from toys import make_episode

import collector

SAMPLERS = ["uniform", "episodes", "recent", "prioritized", "epoch", "stream"]


def episode(rows, mark, pixels=False):
    made = make_episode(rows, mark, side=20 if pixels else 1)
    return made if pixels else {name: made[name] for name in ("observ", "action", "reward")}


def fill(folder, sizes, first=0, pixels=False, format="parquet", apart=False, **options):
    """Write episodes of these rows, with the marks from `first` on and the ids e0, e1 and so on."""
    options = {"flush_seconds": 0 if apart else 60, **options}
    with collector.Writer(folder, format, **options) as writer:
        for mark, rows in enumerate(sizes, first):
            writer.write(episode(rows, mark, pixels), id=f"e{mark}", terminated=True)
    return folder


def take(loader, count):
    return list(itertools.islice(loader, count))


def starts(batches):
    """The `(mark, first row)` of every window."""
    return [tuple(pair) for batch in batches for pair in batch["observ"][:, 0].tolist()]


def marks(batches):
    return {mark for batch in batches for mark in batch["observ"][..., 0].ravel().tolist()}


def assert_same_batches(found, expected):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert list(one) == list(other)
        for name in other:
            np.testing.assert_array_equal(np.asarray(one[name]), other[name], name, strict=True)


def assert_as_written(batches, sizes):
    """Every row of every column is the one that its `observ` names."""
    written = [episode(rows, mark, pixels=True) for mark, rows in enumerate(sizes)]
    for batch in batches:
        mark, row = np.asarray(batch["observ"]).reshape(-1, 2).T
        for name in batch.keys() & written[0].keys():
            expected = np.stack([written[m][name][r] for m, r in zip(mark, row, strict=True)])
            np.testing.assert_array_equal(np.asarray(batch[name]).reshape(expected.shape), expected)


def assert_distribution(drawn, weights):
    """Everything expected occurs, nothing else does, and chi-squared is within 4 deviations."""
    keys = list(weights)
    assert set(drawn) == set(keys)
    index = {key: at for at, key in enumerate(keys)}
    counts = np.bincount([index[key] for key in drawn])
    expected = np.array([weights[key] for key in keys]) / sum(weights.values()) * len(drawn)
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(keys) - 1
    # The cube root of chi-squared is close to normal.
    variance = 2 / (9 * freedom)
    assert ((statistic / freedom) ** (1 / 3) - 1 + variance) / variance**0.5 < 4, counts / expected


def send_batches(loader, count, queue, share=None):
    """The target of a worker process."""
    if share:
        loader = loader.for_worker(*share)
    queue.put((share or os.getpid(), take(loader, count)))


def write_slowly(folder, count):
    for mark in range(count):
        fill(folder, [8], first=mark)
