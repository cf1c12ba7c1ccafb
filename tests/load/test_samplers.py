import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import (
    assert_as_written,
    assert_distribution,
    assert_same_batches,
    fill,
    marks,
    starts,
    take,
)

import collector
from collector import CollectorWarning, SequenceLoader, UsageError
from collector.load.samplers.epoch import _shuffled
from collector.samplers import Draw, Episodes, Epoch, Prioritized, Recent, Stream, Uniform


def drawn(folder, length=4, **options):
    return starts(take(SequenceLoader(folder, 100, length, seed=0, **options), 200))


def every_window(sizes, length, stride=1):
    return [(m, s) for m, rows in enumerate(sizes) for s in range(0, rows - length + 1, stride)]


def test_uniform_gives_every_window_the_same_chance(tmp_path, format):
    windows = every_window([5, 12], 4)
    assert len(windows) == 11
    assert_distribution(drawn(fill(tmp_path, [5, 12], format=format)), dict.fromkeys(windows, 1))


def test_uniform_over_episodes_of_one_length(tmp_path):
    windows = every_window([7, 7, 7], 4)
    assert_distribution(drawn(fill(tmp_path, [7, 7, 7])), dict.fromkeys(windows, 1))


def test_the_statistical_check_notices_a_small_bias(tmp_path):
    weights = dict.fromkeys(every_window([5, 12], 4), 1) | {(1, 8): 1.25}
    with pytest.raises(AssertionError):
        assert_distribution(drawn(fill(tmp_path, [5, 12])), weights)


def test_episodes_gives_every_episode_the_same_chance(tmp_path):
    weights = {(m, s): 1 / (2, 9)[m] for m, s in every_window([5, 12], 4)}
    assert_distribution(drawn(fill(tmp_path, [5, 12]), sampler="episodes"), weights)


def test_end_weight_counts_the_last_window_several_times(tmp_path):
    fill(tmp_path, [5, 12])
    weights = dict.fromkeys(every_window([5, 12], 4), 1) | {(0, 1): 5, (1, 8): 5}
    assert_distribution(drawn(tmp_path, sampler=Uniform(end_weight=5)), weights)
    weights = {(m, s): weight / (6, 13)[m] for (m, s), weight in weights.items()}
    assert_distribution(drawn(tmp_path, sampler=Episodes(end_weight=5)), weights)


def test_recent_gives_each_age_group_its_share(tmp_path):
    sizes = [5, 6, 4, 4, 5, 5, 4, 5, 6]
    each = [0.1 / 5] * 2 + [0.1 / 2] * 2 + [0.1 / 4] * 2 + [0.7 / 6] * 3
    weights = {(m, s): each[m] for m, s in every_window(sizes, 4)}
    assert_distribution(drawn(fill(tmp_path, sizes), sampler="recent"), weights)


def test_recent_with_few_episodes_uses_the_last_shares(tmp_path):
    fill(tmp_path, [4, 4])
    assert_distribution(drawn(tmp_path, sampler=Recent([5, 1, 3])), {(0, 0): 1, (1, 0): 3})
    assert set(drawn(tmp_path, sampler=Recent([0, 1]))) == {(1, 0)}
    assert set(drawn(tmp_path, sampler=Recent([1, 0, 0]))) == {(0, 0), (1, 0)}


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_capacity_keeps_exactly_the_newest_steps(tmp_path, sampler):
    fill(tmp_path, [9, 11, 6])
    windows = [(1, 4), (1, 5), (1, 6), (1, 7), (2, 0), (2, 1), (2, 2)]
    assert_distribution(drawn(tmp_path, capacity=11, sampler=sampler), dict.fromkeys(windows, 1))


def test_weights_share_out_each_batch(tmp_path):
    folders = [fill(tmp_path / "a", [30], pixels=True), fill(tmp_path / "b", [5], 1, pixels=True)]
    members = [collector.Dataset(folders[0]), folders[1]]
    batches = take(SequenceLoader(members, 64, 4, weights=[1, 3], indices=True, seed=0), 3)
    assert_as_written(batches, [30, 5])
    for batch in batches:
        assert (
            batch["dataset_index"].tolist()
            == batch["observ"][:, 0, 0].tolist()
            == [0] * 16 + [1] * 48
        )
    small = SequenceLoader(members, 2, 4, weights=[1, 9], seed=0, columns=["observ"])
    assert_distribution([mark for mark, _ in starts(take(small, 2000))], {0: 1, 1: 9})
    assert marks(take(SequenceLoader(members, 8, 4, weights=[0, 1]), 5)) == {1}


def test_mixed_datasets_must_agree_in_the_columns_read(tmp_path):
    folders = [fill(tmp_path / "a", [9], pixels=True), fill(tmp_path / "b", [9], 1)]
    with pytest.raises(collector.SchemaError, match="no column 'image'"):
        SequenceLoader(folders, 4, 4, weights=[1, 1])
    assert marks([next(SequenceLoader(folders, 4, 4, weights=[1, 1], columns="observ"))]) == {0, 1}


def test_short_episodes_are_skipped_visibly(tmp_path, format):
    fill(tmp_path, [5, 50, 80], format=format)
    with pytest.warns(CollectorWarning, match="Skipping 1 of 3 episodes"):
        loader = SequenceLoader(tmp_path, 100, 50, seed=0)
    assert loader.skipped == ["e0"]
    assert marks(take(loader, 5)) == {1, 2}
    with pytest.raises(UsageError, match="81 rows.*longest has 80"):
        SequenceLoader(tmp_path, 4, 81)


def test_short_episodes_are_padded_or_stitched(tmp_path, format):
    fill(tmp_path, [4, 4, 4], pixels=True, format=format)
    batch = next(SequenceLoader(tmp_path, 6, 10, pad=True, indices=True))
    assert {values.shape[:2] for values in batch.values()} == {(6, 10)}
    assert batch["mask"].tolist() == [[True] * 4 + [False] * 6] * 6
    assert batch["step"].tolist() == [[0, 1, 2, 3] + [-1] * 6] * 6
    assert (batch["episode_id"][:, 4:] == "").all()
    assert not any(batch[name][:, 4:].any() for name in ("image", "observ", "is_first", "is_last"))
    assert_as_written([{name: values[:, :4] for name, values in batch.items()}], [4, 4, 4])

    batch = next(SequenceLoader(tmp_path, 6, 10, sampler="stream"))
    assert {values.shape[:2] for values in batch.values()} == {(6, 10)}
    np.testing.assert_array_equal(batch["is_first"][:, 1:], batch["observ"][:, 1:, 1] == 0)
    assert batch["is_first"][:, 0].all()
    assert_as_written([batch], [4, 4, 4])


@pytest.mark.parametrize(
    ("pad", "firsts"),
    [(True, range(3)), ("before", range(-2, 3)), ("after", range(5)), ("both", range(-2, 5))],
)
def test_windows_overhang_the_side_that_pad_names(tmp_path, pad, firsts):
    fill(tmp_path, [5])
    batches = take(SequenceLoader(tmp_path, 500, 3, pad=pad, indices=True, seed=0), 10)
    expected = [tuple(r if 0 <= r < 5 else -1 for r in range(s, s + 3)) for s in firsts]
    found = [tuple(rows) for batch in batches for rows in batch["step"].tolist()]
    assert_distribution(found, dict.fromkeys(expected, 1))
    np.testing.assert_array_equal(batches[0]["mask"], batches[0]["step"] >= 0)
    np.testing.assert_array_equal(batches[0]["observ"][..., 1], batches[0]["step"].clip(0))


@pytest.mark.parametrize("stride", [1, 3, 20])
def test_an_epoch_gives_every_window_once_and_stops(tmp_path, stride):
    sizes = [4, 12, 9, 30, 5, 6, 7, 8]
    windows = every_window(sizes, 4, stride)
    fill(tmp_path, sizes)
    ordered = SequenceLoader(tmp_path, 5, 4, sampler=Epoch(stride, shuffle=False))
    assert starts(ordered) == windows

    loader = SequenceLoader(tmp_path, 5, 4, sampler=Epoch(stride), seed=0, prefetch=2)
    first = list(loader)
    assert len(first) == len(loader) == -(-len(windows) // 5)
    assert next(loader, None) is None
    second = starts(loader)
    assert sorted(starts(first)) == sorted(second) == windows
    assert windows != starts(first) != second


def test_a_shuffled_epoch_begins_with_any_window(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [5, 12]), 1, 4, sampler="epoch", seed=0)
    found = [loader.restart() or starts([next(loader)])[0] for _ in range(1500)]
    assert_distribution(found, dict.fromkeys(every_window([5, 12], 4), 1))


@pytest.mark.parametrize("size", [4097, 16384, 50_001])
def test_a_large_shuffle_is_a_permutation_that_mixes(size):
    order = _shuffled(7, size, 0, size)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    np.testing.assert_array_equal(_shuffled(7, size, 4090, 4097), order[4090:4097])
    cells = {(a, b): 1 for a in range(8) for b in range(8)}
    eighths = (order * 8 // size).tolist()
    assert_distribution(list(zip(eighths, eighths[1:], strict=False)), cells)
    assert_distribution([(at * 8 // size, to) for at, to in enumerate(eighths)], cells)


def test_a_padded_epoch_covers_every_row_once(tmp_path):
    sizes = [2, 4, 5, 8, 11]
    loader = SequenceLoader(fill(tmp_path, sizes), 3, 4, sampler=Epoch(4), pad=True)
    rows = [tuple(row) for batch in loader for row in batch["observ"][batch["mask"]].tolist()]
    assert sorted(rows) == every_window(sizes, 1)


@pytest.mark.parametrize("seeds", [[0, 0, 0], [0, 1, 2], [None] * 3])
def test_ranks_divide_an_epoch(tmp_path, seeds):
    fill(tmp_path, [20, 14, 9])

    def ranks(sampler):
        options = {"sampler": sampler, "world_size": 3}
        return [
            list(SequenceLoader(tmp_path, 4, 4, rank=rank, seed=seed, **options))
            for rank, seed in enumerate(seeds)
        ]

    assert sorted(starts(sum(ranks(Epoch()), []))) == every_window([20, 14, 9], 4)
    even = ranks(Epoch(drop_last=True))
    assert [[len(batch["observ"]) for batch in batches] for batches in even] == [[4, 4]] * 3
    assert len(set(starts(sum(even, [])))) == 24


def test_an_epoch_keeps_to_its_episodes_while_others_come_and_go(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [9, 9, 9]), 4, 4, sampler="epoch", seed=0, prefetch=2)
    before = starts([next(loader)])
    fill(tmp_path, [9], first=3)
    collector.prune(tmp_path, ids=["e0"])
    loader.refresh()
    after = starts(loader)
    assert sorted(w for w in before + after if w[0]) == every_window([0, 9, 9], 4)
    assert all(mark for mark, _ in after)
    assert marks(loader) == {1, 2, 3}


@given(
    length=st.integers(1, 12), overlap=st.integers(0, 11), capacity=st.none() | st.integers(1, 30)
)
def test_stream_rows_go_on_where_they_stopped(stream_data, length, overlap, capacity):
    sizes = [2, 9, 3, 14]
    overlap %= length
    options = {"sampler": Stream(overlap=overlap), "capacity": capacity, "seed": 0}
    batches = take(SequenceLoader(stream_data, 3, length, **options), 12)
    for before, after in zip(batches, batches[1:], strict=False):
        for name in before:
            np.testing.assert_array_equal(
                before[name][:, length - overlap :], after[name][:, :overlap]
            )
    rows, is_first = (
        np.concatenate([batches[0][name], *(b[name][:, overlap:] for b in batches[1:])], 1)
        for name in ("observ", "is_first")
    )
    at_end = rows[:, :-1, 1] == np.take(sizes, rows[:, :-1, 0]) - 1
    assert is_first[:, 0].all()
    np.testing.assert_array_equal(is_first[:, 1:], at_end)
    assert (np.diff(rows, axis=1)[~at_end] == [0, 1]).all()
    steps_to_the_end = np.take([24, 23, 15, 13], rows[..., 0]) - rows[..., 1]
    assert steps_to_the_end.max() <= (capacity or 24)


@pytest.fixture(scope="module")
def stream_data(tmp_path_factory):
    return collector.Dataset(fill(tmp_path_factory.mktemp("stream"), [2, 9, 3, 14]))


@pytest.mark.parametrize("sampler", [Stream(), Stream(restart_every=1)])
def test_a_stream_gives_every_row_the_same_chance(stream_data, sampler):
    batches = take(SequenceLoader(stream_data, 20, 100, sampler=sampler, seed=0), 150)
    rows = dict.fromkeys(every_window([2, 9, 3, 14], 1), 1)
    assert_distribution(starts(batches), rows)


def test_a_stream_restarts_as_often_as_asked(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [5000]), 4, 3, sampler=Stream(restart_every=2), seed=0)
    assert [batch["is_first"].sum() for batch in take(loader, 5)] == [4, 0, 4, 0, 4]


def test_a_stream_whose_episode_is_pruned_jumps_and_says_so(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [900, 900]), 16, 3, sampler="stream", seed=0, prefetch=2)
    before = next(loader)["observ"][:, -1]
    collector.prune(tmp_path, ids=["e0"])
    loader.refresh()
    after, kept = next(loader), before[:, 0] == 1
    assert 0 < kept.sum() < 16
    np.testing.assert_array_equal(after["is_first"][:, 0], ~kept)
    np.testing.assert_array_equal(after["observ"][kept, 0], before[kept] + [0, 1])


def test_mixed_streams_keep_each_row_in_its_dataset(tmp_path):
    folders = [fill(tmp_path / "a", [9]), fill(tmp_path / "b", [9], 1)]
    for batch in take(SequenceLoader(folders, 4, 5, sampler="stream", weights=[1, 2]), 10):
        assert batch["observ"][:, 0, 0].tolist() == [0, 1, 1, 1]
    with pytest.raises(UsageError, match="too few for weights"):
        SequenceLoader(folders, 4, 5, sampler="stream", weights=[1, 99])


def prioritize(loader, priority):
    """Give every window of a small dataset `priority(mark, first row)`."""
    for batch in take(loader, 5):
        loader.update_priorities(batch, [priority(*window) for window in starts([batch])])


def test_prioritized_follows_the_priorities_and_corrects_for_them(tmp_path):
    sizes = [40, 5, 30]
    sampler = Prioritized(alpha=0.5, beta=0.7)
    loader = SequenceLoader(fill(tmp_path, sizes), 400, 4, sampler=sampler, seed=0)
    assert (next(loader)["importance_weight"] == 1).all()
    prioritize(loader, lambda mark, row: 1 + mark + row % 7)
    weights = {(m, s): (1 + m + s % 7) ** 0.5 for m, s in every_window(sizes, 4)}
    batches = take(loader, 100)
    assert_distribution(starts(batches), weights)
    expected = np.array([weights[window] for window in starts(batches[:1])]) ** -0.7
    np.testing.assert_allclose(batches[0]["importance_weight"], expected / expected.max(), 1e-5)
    other = SequenceLoader(tmp_path, 400, 4, sampler=sampler)
    assert (next(other)["importance_weight"] == 1).all()


def test_priorities_stay_with_their_windows_and_new_ones_get_the_highest(tmp_path):
    fill(tmp_path, [80, 6, 6], apart=True)
    loader = SequenceLoader(tmp_path, 500, 4, sampler=Prioritized(alpha=1), seed=0, prefetch=2)
    old = next(loader)
    prioritize(loader, lambda mark, row: [4, 1 + row, 2][mark])
    collector.prune(tmp_path, ids=["e0"])
    fill(tmp_path, [5], first=3)
    loader.refresh()
    next(loader)
    gone = old["observ"][:, 0, 0] == 0
    loader.update_priorities(old["priority_key"][gone], np.zeros(gone.sum()))
    weights = {(1, 0): 1, (1, 1): 2, (1, 2): 3, (2, 0): 2, (2, 1): 2, (2, 2): 2}
    assert_distribution(starts(take(loader, 40)), weights | {(3, 0): 4, (3, 1): 4})


def test_priorities_in_a_deep_tree_and_in_a_mixture(tmp_path):
    folders = [fill(tmp_path / "a", [20_000, 30_000]), fill(tmp_path / "b", [50], 2)]
    sampler = Prioritized(alpha=1, beta=0, anneal_batches=4)
    loader = SequenceLoader(folders, 4000, 1, sampler=sampler, weights=[1, 1], seed=0)
    for batch in take(loader, 20):
        mark, row = batch["observ"][:, 0].T
        loader.update_priorities(batch, np.where(mark == 2, row == 7, mark * 1.0))
    found = collections.Counter(starts([batch := next(loader)]))
    assert found[2, 7] >= 1998
    assert 0.1 < sum(n for (mark, _), n in found.items() if mark == 0) / 2000 < 0.25


def test_few_prefetched_batches_are_made_twice_after_updates(tmp_path):
    made = []
    options = {"sampler": "prioritized", "seed": 0, "transform": lambda b: made.append(0) or b}
    loader = SequenceLoader(fill(tmp_path, [50_000]), 16, 2, prefetch=2, **options)
    rng = np.random.default_rng(0)
    for _ in range(200):
        loader.update_priorities(next(loader), rng.random(16))
    assert 200 <= len(made) < 230


def test_beta_rises_to_one(tmp_path):
    sampler = Prioritized(alpha=1, beta=0.5, anneal_batches=2)
    loader = SequenceLoader(fill(tmp_path, [5]), 100, 4, sampler=sampler, seed=0)
    batch = next(loader)
    loader.update_priorities(batch, 1 + 3 * batch["observ"][:, 0, 1])
    least = [batch["importance_weight"].min() for batch in take(loader, 3)]
    np.testing.assert_allclose(least, [4**-0.75, 0.25, 0.25], 1e-5)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("rows", [30, 3000])
def test_priorities_apply_at_once_whatever_the_prefetch(tmp_path, rows, transform):
    folders = [fill(tmp_path / "a", [rows] * 3), fill(tmp_path / "b", [rows], first=10)]
    options = {"weights": [4, 1], "pad": "both", "indices": True, "transform": transform, "seed": 0}

    def run(prefetch):
        loader = SequenceLoader(folders, 4, 4, sampler="prioritized", prefetch=prefetch, **options)
        for batch in (next(loader) for _ in range(60)):
            loader.update_priorities(batch, batch["reward"].mean(1) % 5)
            yield batch

    assert_same_batches(list(run(3)), list(run(0)))


@pytest.mark.parametrize(
    ("priorities", "message"),
    [
        ([1, np.nan], "finite and not negative"),
        ([1, np.inf], "finite and not negative"),
        ([1, -1], "finite and not negative"),
        (np.ones((2, 4)), "one number for each window"),
        (["a", "b"], "one number for each window"),
    ],
)
def test_bad_priorities_are_refused(stream_data, priorities, message):
    loader = SequenceLoader(stream_data, 2, 2, sampler="prioritized")
    with pytest.raises(UsageError, match=message):
        loader.update_priorities(next(loader), priorities)


class Openings:
    """The first window of each episode in turn, once."""

    def sample(self, windows, count, rng, state):
        done = state or 0
        episode = np.arange(done, min(done + count, len(windows)))
        if len(episode):
            return Draw(episode, windows.starts[episode], {"turn": episode}, done + count)


def test_a_sampler_of_ones_own_prefetches_and_resumes(tmp_path):
    fill(tmp_path, [6] * 5)
    loader = SequenceLoader(tmp_path, 2, 4, sampler=Openings(), prefetch=2)
    assert next(loader)["turn"].tolist() == [0, 1]
    resumed = SequenceLoader(tmp_path, 2, 4, sampler=Openings())
    resumed.load_state_dict(loader.state_dict())
    assert starts(resumed) == starts(loader) == [(2, 0), (3, 0), (4, 0)]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (Draw([0], [3]), "rows 3 to 6 of episode e0, which offers 0 to 5"),
        (Draw([0], [-1]), "rows -1 to 2"),
        (Draw([[0, 0, 0, 1]], [[3, 4, 5, 6]]), "rows 6 to 6 of episode e1"),
        (Draw([2], [0]), "episode 2, but 2 are on offer"),
        (Draw([0], [0.5]), "must be integers"),
        (Draw([0, 0, 0], [0, 0, 0]), r"shape \(2,\)"),
        (Draw([0], [0], {"x": [1, 2]}), "extra 'x'"),
        (([0], [0]), "Return a collector.samplers.Draw"),
    ],
)
def test_a_wrong_draw_is_refused_and_never_read(tmp_path, draw, message):
    sampler = type("Wrong", (), {"sample": lambda *arguments: draw})()
    with pytest.raises(UsageError, match=message):
        next(SequenceLoader(fill(tmp_path, [6, 6]), 2, 4, sampler=sampler))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Uniform(end_weight=0),
        lambda: Recent([0, 0]),
        lambda: Recent([1, -1]),
        lambda: Epoch(0),
        lambda: Stream(overlap=-1),
        lambda: Stream(restart_every=0),
        lambda: Prioritized(beta=2),
        lambda: Prioritized(epsilon=0),
        lambda: Prioritized(alpha=float("nan")),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(UsageError, match="must be"):
        make()


def test_online_serves_each_stretch_once_new_ones_first_and_then_draws_uniformly(tmp_path):
    options = {"sampler": "online", "seed": 0, "prefetch": 2}
    loader = SequenceLoader(fill(tmp_path, [13, 3, 8]), 2, 4, pad=True, **options)
    assert starts(take(loader, 1)) == [(0, 0), (0, 4)]
    fill(tmp_path, [8], first=3)
    loader.refresh()
    resumed = SequenceLoader(tmp_path, 2, 4, pad=True, **options)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    batches = take(loader, 600)
    assert starts(batches)[:7] == [(3, 0), (3, 4), (0, 8), (0, 12), (1, 0), (2, 0), (2, 4)]
    windows = {(mark, at): 1 for mark, count in enumerate([10, 1, 5, 5]) for at in range(count)}
    assert_distribution(starts(batches)[7:], windows)
    assert_same_batches(take(resumed, 9), batches[:9])


def test_online_gives_each_stretch_within_capacity_to_one_rank(tmp_path):
    fill(tmp_path, [50, 25, 25])
    options = {"sampler": "online", "capacity": 48 + 27, "frame_skip": 2, "world_size": 3}
    served = [starts(take(SequenceLoader(tmp_path, 1, 2, rank=r, **options), 6)) for r in range(3)]
    expected = [(0, at) for at in range(24, 48, 4)] + [
        (m, at) for m in (1, 2) for at in range(0, 24, 4)
    ]
    assert sorted(sum(served, [])) == expected
