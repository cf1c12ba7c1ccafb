"""The index and the one read path, against plain lists."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import episode, fill
from toys import marks

import collector
from collector.dataset.dataset import view_of
from collector.read.read import ReadResources, Run, Runs, read
from collector.storage import codecs

SIZES = [30, 9, 41, 17]


@pytest.fixture(scope="module", params=[2**26, 5000], ids=["whole", "in parts"])
def view(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("read")
    fill(folder, SIZES, pixels=True, part_bytes=request.param, block_rows=4, shard_bytes=30_000)
    return view_of(collector.Dataset(folder))


@given(st.data())
def test_each_column_gets_its_own_runs(view, data):
    runs = {}
    for name in ("image", "observ"):
        count, step = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
        chosen = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=5))
        starts = [data.draw(st.integers(0, SIZES[e] - 1 - (count - 1) * step)) for e in chosen]
        runs[name] = Runs(np.array(chosen), np.array(starts), count, step)
    cached = ReadResources(view.catalog.cache, resident=view.resident)
    found = read(
        view.index,
        runs,
        view.columns(runs),
        cached if data.draw(st.booleans()) else ReadResources(),
    )
    for name, (chosen, starts, count, step, _) in runs.items():
        for values, e, start in zip(found[name], chosen, starts, strict=True):
            expected = episode(SIZES[e], e, pixels=True)[name][start::step][:count]
            np.testing.assert_array_equal(values, expected, strict=True)
            single = read(view.index, Run(e, start, count, step), view.columns(name))
            np.testing.assert_array_equal(single[name], expected, strict=True)


def test_a_block_is_decoded_once_and_only_up_to_its_last_wanted_row(tmp_path, monkeypatch):
    view = view_of(collector.Dataset(fill(tmp_path, [30], pixels=True, block_rows=30)))
    decoded, real = [], codecs.decode_into

    def counting(codec, data, size, skip, out):
        decoded.append(skip + len(out))
        real(codec, data, size, skip, out)

    monkeypatch.setattr(codecs, "decode_into", counting)
    read(view.index, Runs(np.zeros(3, int), np.array([4, 0, 2]), 3, 2), view.columns("image"))
    assert decoded == [9 * 20 * 20 * 3]


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_refreshes_agree_with_opening_afresh(tmp_path, format):
    rng, data = np.random.default_rng(0), collector.Dataset(tmp_path)
    for turn in range(12):
        before, ids = view_of(data).index, [record.id for record in data.records]
        fill(tmp_path, [5] * 20, 20 * turn, format=format, part_bytes=rng.choice([60, 10**6]))
        collector.prune(tmp_path, ids=[key for key in ids if rng.random() < 0.3])
        if format == "parquet" and turn % 3 == 0:
            collector.compact(tmp_path)
        assert data.refresh() == 20
        fresh = collector.Dataset(tmp_path)
        assert data.records == fresh.records and marks(data) == marks(fresh)
        assert before.ids.tolist() == ids


def test_a_sampler_of_the_users_own_gets_every_hook(tmp_path):
    class Favourite:
        def __init__(self):
            self.episode = 0

        def sample(self, windows, count, rng, state):
            extras = {"priority_key": np.arange(count)}
            return collector.samplers.Draw([self.episode] * count, [0] * count, extras)

        def for_dataset(self):
            return Favourite()

        def count_batches(self, windows, count):
            return len(windows)

        def set_priorities(self, keys, priorities):
            self.episode = int(keys[priorities.argmax()])

        def save_priorities(self):
            return self.episode

        def load_priorities(self, state):
            self.episode = state

    sampler, folder = Favourite(), fill(tmp_path, SIZES)
    one, other = (collector.SequenceLoader(folder, 3, 2, sampler=sampler) for _ in range(2))
    one.update_priorities(next(one), [0, 0, 1])
    assert (len(one), next(one)["observ"][0, 0, 0], next(other)["observ"][0, 0, 0]) == (4, 2, 0)
    other.load_state_dict(one.state_dict())
    assert next(other)["observ"][0, 0, 0] == 2
