"""offsets, frame_skip, goals and metadata, against loops over plain lists."""

import json
import pickle
import tempfile
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import SAMPLERS, assert_distribution, assert_same_batches, fill, take

import collector
from collector import Dataset, SchemaError, SequenceLoader, UsageError
from collector.samplers import Draw, Epoch, Goals, Stream

pytestmark = pytest.mark.filterwarnings("ignore:Skipping")
IN_ORDER = Epoch(shuffle=False)


def store(folder, specs, first=0, **options):
    """Each value is 100 * episode + row. `specs` has the rows, and whether the last is observed."""
    episodes = []
    with collector.Writer(folder, "parquet", **options) as writer:
        for mark, (rows, seen) in enumerate(specs, first):
            code = 100 * mark + np.arange(rows)
            episode = {
                "observ": code,
                "camera/top": code.astype(np.int16)[:, None].repeat(512, 1),
                "action": code * (code % 100 > 0),
                "reward": (code * (code % 100 > 0)).astype(np.float32),
            }
            if not seen:
                episode["has_observation"] = np.arange(rows) < rows - 1
            writer.write(episode, id=f"e{mark}", metadata={"task": f"t{mark}", "mark": mark})
            episodes.append(episode)
    return episodes


def real_rows(episode, name, first):
    rows = range(first, len(episode["observ"]))
    if name in ("action", "reward"):
        return [row for row in rows if row > 0]
    return [row for row in rows if "has_observation" not in episode or row < rows[-1]]


def firsts(episodes, capacity):
    """The first usable row of each episode, or None."""
    found, left = [], 10**9 if capacity is None else capacity
    for episode in episodes[::-1]:
        steps = len(episode["observ"]) - 1
        found.append(steps - min(steps, left) if left else None)
        left -= min(steps, left)
    return found[::-1]


def all_windows(folder, expected, *arguments, **options):
    if not expected:
        with pytest.raises(UsageError, match="long enough"):
            SequenceLoader(folder, 7, *arguments, **options)
        return
    batches = list(SequenceLoader(folder, 7, *arguments, sampler=IN_ORDER, **options))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    for name in expected[0]:
        np.testing.assert_array_equal(found[name], [window[name] for window in expected], name)


SPECS = st.lists(st.tuples(st.integers(2, 12), st.booleans()), min_size=1, max_size=4)
PARTS = st.sampled_from([{}, {"part_bytes": 3500}])
CAPACITY = st.none() | st.integers(1, 25)
OFFSETS = st.dictionaries(
    st.sampled_from(["observ", "camera", "action", "reward"]),
    st.lists(st.integers(-6, 6), min_size=1, max_size=3),
    min_size=1,
)


@settings(max_examples=80)
@given(SPECS, PARTS, CAPACITY, st.integers(1, 3), OFFSETS, st.sampled_from([False, "edge"]))
def test_offsets_equal_a_plain_loop(specs, parts, capacity, length, offsets, pad):
    columns = ["observ", "camera/top", "action", "reward"]
    with tempfile.TemporaryDirectory() as folder:
        episodes, expected = store(folder, specs, **parts), []
        for episode, first in zip(episodes, firsts(episodes, capacity), strict=True):
            rows = len(episode["observ"])
            for start in range(rows if first is None else first, rows - length + 1):
                window = {}
                for name in columns:
                    own = offsets.get(name.partition("/")[0])
                    wanted = [start + offset for offset in own or range(length)]
                    if own and pad:
                        real = real_rows(episode, name, first)
                        if not set(wanted) & set(real):
                            break
                        window[f"mask/{name}"] = [row in real for row in wanted]
                        wanted = [min(max(row, real[0]), real[-1]) for row in wanted]
                    elif min(wanted) < first or max(wanted) >= rows:
                        break
                    window[name] = episode[name][wanted]
                else:
                    expected.append(window)
        options = {"offsets": offsets, "pad": pad, "capacity": capacity, "columns": columns}
        all_windows(folder, expected, length, **options)


@settings(max_examples=40)
@given(
    SPECS,
    PARTS,
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([False, "before", "after", "both"]),
)
def test_frame_skip_equals_a_plain_loop(specs, parts, length, skip, pad):
    with tempfile.TemporaryDirectory() as folder:
        expected = []
        for episode in store(folder, specs, **parts):
            size = len(episode["observ"])
            for start in range(-20, size):
                rows = [start + skip * at for at in range(length)]
                real = [0 <= row < size for row in rows]
                if not any(real) or (start < 0 and pad not in ("before", "both")):
                    continue
                if rows[-1] >= size and pad not in ("after", "both"):
                    continue
                steps = [
                    [
                        episode["action"][max(at, 0)] if r else 0
                        for at in range(row - skip + 1, row + 1)
                    ]
                    for row, r in zip(rows, real, strict=True)
                ]
                seen = [episode["observ"][row] if 0 <= row < size else 0 for row in rows]
                window = {"action": steps, "reward": list(map(sum, steps)), "observ": seen}
                window["camera/top"] = np.array(seen)[:, None].repeat(512, 1)
                window["step"] = np.where(real, rows, -1)
                expected.append(window | ({"mask": real} if pad else {}))
        all_windows(folder, expected, length, frame_skip=skip, pad=pad, indices=True)


def test_a_stream_skips_frames_across_batches(tmp_path):
    store(tmp_path, [(11, True), (2, True), (9, True)])
    loader = SequenceLoader(tmp_path, 3, 4, frame_skip=3, sampler=Stream(overlap=1), seed=0)
    batches = take(loader, 9)
    codes, first = (
        np.concatenate([batches[0][name]] + [b[name][:, 1:] for b in batches[1:]], 1)
        for name in ("observ", "is_first")
    )
    ends = codes[:, :-1] % 100 + 3 >= np.array([11, 2, 9])[codes[:, :-1] // 100]
    assert (first[:, 1:] == ends).all() and (codes[:, 1:][ends] % 100 == 0).all()
    assert (np.diff(codes)[~ends] == 3).all()
    assert all(
        (b["action"][..., -1] == b["observ"] * (b["observ"] % 100 > 0)).all() for b in batches
    )


@pytest.mark.parametrize("discount, anchor", [(0.7, 0), (None, 0), (0.5, -1)])
def test_goals_have_the_stated_distribution(tmp_path, discount, anchor):
    store(tmp_path, [(6, True), (5, False), (3, True)], part_bytes=3500)
    rule = Goals(["observ"], current=0.2, future=0.5, random=0.3, discount=discount, anchor=anchor)
    options = {"goals": {"goal": rule}, "columns": ["action"], "indices": True, "seed": 0}
    batch = next(SequenceLoader(tmp_path, 60_000, 2, **options))
    assert "observ" not in batch
    seen = [[0, 1, 2, 3, 4, 5], [100, 101, 102, 103], [200, 201, 202]]
    weights = Counter()
    for codes, rows in zip(seen, (6, 5, 3), strict=True):
        for start in range(codes[0], codes[0] + rows - 1):
            here = start - anchor
            later = [code for code in codes if code > here] or [here]
            weights[here, here, 0] += 0.2
            for at, goal in enumerate(later):
                share = 1 / len(later)
                if discount:
                    share = discount**at * (1 if goal == later[-1] else 1 - discount)
                weights[here, goal, goal - here] += 0.5 * share
            for goal in sum(seen, []):
                weights[here, goal, -1] += 0.3 / 13
    marks = np.char.lstrip(batch["episode_id"][:, anchor], "e").astype(int)
    drawn = [100 * marks + batch["step"][:, anchor], batch["goal/observ"], batch["goal/distance"]]
    assert_distribution(list(map(tuple, np.transpose(drawn).tolist())), weights)


GOALS = {"near": Goals("observ", discount=0.5), "far": Goals(["camera", "observ"], random=0.5)}
LAYOUTS = {
    "offsets": {"offsets": {"camera": [-1, 0], "action": range(1, 5)}, "pad": "edge"},
    "frame_skip": {"frame_skip": 2},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    one, other = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("other")
    store(one, [(30, True), (25, False), (40, True)], part_bytes=9000)
    store(other, [(35, True), (20, True)], first=3)
    return [one, other]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sampler", [*SAMPLERS, "around", "online"])
def test_every_sampler_mixes_prefetches_and_resumes(folders, sampler, layout):
    options = {"sampler": sampler, "goals": GOALS, "metadata": ["task", "mark"], **LAYOUTS[layout]}
    options |= {"weights": None if sampler == "epoch" else [2, 1], "capacity": 80, "seed": 0}
    options |= {"rank": 1, "world_size": 2}
    if (sampler, layout) == ("stream", "offsets"):
        with pytest.raises(UsageError, match="no meaning"):
            SequenceLoader(folders, 6, 2, **options)
        return

    def run(loader, count):
        batches = []
        for _ in range(count):
            batches.append(next(loader))
            if sampler == "prioritized":
                loader.update_priorities(batches[-1], batches[-1]["observ"][:, 0] % 7)
        return batches

    expected = run(SequenceLoader(folders, 6, 2, prefetch=0, **options), 5)
    loader, resumed = (SequenceLoader(folders, 6, 2, prefetch=2, **options) for _ in range(2))
    found = run(loader, 2)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    found += run(resumed, 1)
    assert_same_batches(found + run(pickle.loads(pickle.dumps(resumed)), 2), expected)
    for batch in expected:
        here = batch["observ"][:, 0]
        assert (batch["near/observ"] == here + batch["near/distance"]).all()
        assert (batch["far/camera/top"][:, 0] == batch["far/observ"]).all()
        assert (batch["metadata/mark"] == here // 100).all()
        assert batch["metadata/task"].tolist() == [f"t{code // 100}" for code in here]


def test_goals_follow_new_priorities_and_change_no_window(folders):
    runs = []
    for options in ({"prefetch": 0}, {"prefetch": 2}, {"goals": None}):
        options = {"goals": GOALS, "sampler": "prioritized", "seed": 0} | options
        loader = SequenceLoader(folders[0], 16, 2, **options)
        runs.append([])
        for _ in range(6):
            runs[-1].append(batch := next(loader))
            loader.update_priorities(batch, batch["observ"][:, 0] % 5)
    assert_same_batches(runs[1], runs[0])
    assert_same_batches([{name: b[name] for name in runs[2][0]} for b in runs[0]], runs[2])


def test_a_state_is_refused_by_a_loader_with_other_rows(folders):
    plain, skipping = (SequenceLoader(folders[0], 2, 2, frame_skip=skip) for skip in (None, 2))
    with pytest.raises(UsageError, match="saved with frame_skip=2"):
        plain.load_state_dict(skipping.state_dict())
    with pytest.raises(UsageError, match="saved with frame_skip=None"):
        skipping.load_state_dict(plain.state_dict())


def test_metadata_keeps_its_values(tmp_path):
    values = [{"a": 1, "b": [1, 2], "c": "x", "d": True}, {"a": 0.5, "b": [3, 4], "c": 7, "d": 1}]
    episode = {"observ": np.arange(2), "action": np.arange(2), "reward": np.zeros(2)}
    for folder, metadata in zip("xy", values, strict=True):
        with collector.Writer(tmp_path / folder) as writer:
            writer.write(episode, metadata=metadata)
    for options in ({"sampler": IN_ORDER}, {"weights": [1, 1]}):
        loader = SequenceLoader(
            [tmp_path / "x", tmp_path / "y"], 2, 2, metadata=[*"abcd"], **options
        )
        batch = next(loader)
        assert (batch["metadata/a"].dtype, batch["metadata/b"].dtype) == (np.float64, np.int64)
        for key in "abcd":
            assert batch[f"metadata/{key}"].tolist() == [own[key] for own in values]
    with pytest.raises(SchemaError, match=r"no 'task'.*\['a', 'b', 'c', 'd'\]"):
        SequenceLoader(tmp_path / "x", 2, 2, metadata="task")


class Last:
    def sample(self, windows, count, rng, state):
        return Draw(np.zeros(count, int), np.full(count, windows.rows[0] - 1))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"length": None}, "Give length"),
        ({"offsets": [0, 1]}, "must be a dict"),
        ({"offsets": {"action": []}}, "1 to 65,536"),
        ({"offsets": {"action": range(10**15)}}, "1 to 65,536"),
        ({"offsets": {"action": [-0.1, 0]}}, "not seconds"),
        ({"offsets": {"actoin": [1]}}, "names 'actoin'"),
        ({"offsets": {"action": [1]}, "columns": ["observ"]}, "columns="),
        ({"offsets": {"action": [99]}}, 'or pad="edge"'),
        ({"offsets": {"action": [1]}, "pad": True}, "cannot go with"),
        ({"offsets": {"action": [1]}, "frame_skip": 2}, "cannot go with"),
        ({"offsets": {"action": [1]}, "sampler": Last()}, "begin at 0 to 28"),
        ({"pad": "edge"}, "offsets="),
        ({"frame_skip": 0}, "frame_skip"),
        ({"frame_skip": 10**9}, "a batch may have"),
        ({"goals": {"goal": ["observ"]}}, "samplers.Goals"),
        ({"goals": {"goal": Goals("observ", anchor=1)}}, "anchor"),
        ({"goals": {"goal": Goals("obs")}}, "no column 'obs'"),
        ({"goals": {"camera": Goals("top")}}, "no column 'top'"),
        ({"threads": 10**6}, "at most 1,024"),
        ({"prefetch": 10**9}, "at most 1,024"),
    ],
)
def test_what_has_no_meaning_is_refused(folders, options, message):
    with pytest.raises((UsageError, SchemaError), match=message):
        next(SequenceLoader(folders[0], 2, **{"length": 1} | options))


@pytest.mark.parametrize(
    "options", [{"current": 0.5, "future": 0.2}, {"random": 2}, {"discount": 1}, {"anchor": 0.5}]
)
def test_goals_check_their_arguments(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Goals(["observ"], **options)


def test_unlike_robots_mix_once_the_advice_is_followed(tmp_path):
    for name, camera, side, joints in (("a", "image", 8, 3), ("b", "top", 4, 2)):
        episode = {camera: np.full((5, side, side, 3), 9, np.uint8), "reward": np.zeros(5)}
        with collector.Writer(tmp_path / name) as writer:
            writer.write(episode | {"action": np.tri(5, 1, -1).repeat(joints, 1)})

    def mix(**options):
        both = [tmp_path / "a", Dataset(tmp_path / "b", **options)]
        offsets, goals = {"action": [1, 2]}, {"goal": Goals("image")}
        return next(SequenceLoader(both, 2, offsets=offsets, goals=goals, weights=[1, 1]))

    options = {}
    for name, value in (
        ("widen", {"action": 3}),
        ("rename", {"top": "image"}),
        ("resize", {"image": (8, 8)}),
    ):
        with pytest.raises(SchemaError, match=f"{name}="):
            mix(**options)
        options[name] = value
    batch = mix(**options)
    assert batch["action"][:, 0].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch["goal/image"].shape == (2, 8, 8, 3) and (batch["goal/image"] == 9).all()


def test_only_the_rows_asked_for_are_read(tmp_path, monkeypatch):
    from collector.read.shard_reads import ShardReads

    data = Dataset(fill(tmp_path, [60], pixels=True), cache_bytes=0)
    rows, real = [], ShardReads.add

    def add(self, spans, readers, column, out):
        rows.append(len(out) * (out.ndim == 4))
        real(self, spans, readers, column, out)

    monkeypatch.setattr(ShardReads, "add", add)
    offsets = {"image": [-1, 0], "action": range(1, 17)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        next(SequenceLoader(data, 5, offsets=offsets, pad="edge", prefetch=0))
        next(SequenceLoader(data, 5, 4, frame_skip=5, prefetch=0))
    assert sum(rows) == 5 * 2 + 5 * 4
