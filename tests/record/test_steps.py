"""StepWriter against a plain loop."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import assert_same

import collector
from collector import Dataset, SchemaError, StepWriter, UsageError
from collector.record import step_writer
from collector.record.vector import cut, log

ALIGNMENTS = ["from", "from-final", "into", "into-no-reset", "mixed"]


def rollout(times, streams, seed, alignment, finals=True, chance=0.25):
    rng, shape = np.random.default_rng(seed), (times, streams)
    ending = rng.choice(4, shape, p=[1 - chance, *[chance / 3] * 3])
    terminated, truncated = ending % 2 == 1, ending > 1
    rows = {
        "observ": rng.normal(size=(*shape, 3)).astype(np.float32),
        "say": rng.choice(["", "a", "long one"], shape),
        "action": rng.integers(1, 9, (*shape, 2)),
        "reward": rng.integers(1, 99, shape) / 8,
        "log_prob": rng.normal(size=shape),
        "info/x": rng.integers(1, 9, shape),
        "is_first": rng.random(shape) < chance / 4,
    }
    if alignment not in ("from", "into-no-reset"):
        return rows | {"is_last": ending > 0, "is_terminal": terminated}
    if alignment == "from" and finals:
        rows |= {"next/observ": -rows["observ"], "next/say": np.full(shape, "end")}
    return rows | {"terminated": terminated, "truncated": truncated}


def plain_loop(rows, stream, alignment):
    """Yield each episode of a stream with its ending, made one row at a time."""
    steps = [{n: a[t, stream] for n, a in rows.items()} for t in range(len(rows["reward"]))]
    runs = [[]]
    for step in steps:
        if step["is_first"]:
            runs.append([])
        runs[-1].append(step)
        if step.get("is_last") or step.get("terminated") or step.get("truncated"):
            runs.append([])
    for run in filter(None, runs):
        last = run[-1]
        terminated = bool(last.get("terminated", last.get("is_terminal")))
        truncated = bool(last.get("truncated", last.get("is_last") and not terminated))
        episode = {name: [step[name] for step in run] for name in rows if "next" not in name}
        real = [True] * len(run)
        if alignment == "from":
            final = (terminated or truncated) and "next/observ" in rows
            for name in ("observ", "say"):
                episode[name].append(last[f"next/{name}" if final else name])
            episode["info/x"].append(0)
            real.append(final)
        elif alignment == "into-no-reset":
            episode["info/x"].insert(0, 0)
            real.insert(0, False)
            for name in ("observ", "say"):
                episode[name].insert(0, run[0][name])
        for name in ("action", "log_prob", "reward"):
            late = alignment == "into" or (alignment, name) == ("mixed", "reward")
            episode[name] = [0 * last[name], *episode[name][late:]][: len(real)]
        if len(real) > 1:
            names = "observ", "say", "action", "reward", "log_prob", "info/x"
            arrays = {name: np.array(episode[name]) for name in names}
            arrays["reward"] = np.float32(arrays["reward"])
            arrays["log_prob"][0] = 0
            yield arrays, real, (terminated, truncated)


def assert_stores(data, rows, alignment, keep_partial=True):
    for stream in range(rows["reward"].shape[1]):
        own = data.filter(lambda record, stream=stream: record.metadata["env_index"] == stream)
        expected = [e for e in plain_loop(rows, stream, alignment) if keep_partial or any(e[2])]
        for found, record, (arrays, real, ending) in zip(own, own.records, expected, strict=True):
            assert found.pop("has_observation", np.ones(len(real), bool)).tolist() == real
            assert found.pop("say").tolist() == arrays.pop("say").tolist()
            assert_same(found, arrays)
            assert (record.terminated, record.truncated) == ending
            assert record.total_reward == arrays["reward"].sum(dtype=float)


def feed(writer, rows, low, high, how):
    """Give a copy of some rows in one of four ways, and overwrite it."""
    some = {name: array[low:high].copy() for name, array in rows.items()}
    if how == 0:
        writer.extend(some)
    for stream in range(writer.streams) if how == 1 else ():
        writer.extend({name: array[:, stream] for name, array in some.items()}, stream=stream)
    for t in range(len(some["reward"])) if how > 1 else ():
        if how == 2:
            writer.add({name: array[t] for name, array in some.items()})
        for stream in range(writer.streams) if how == 3 else ():
            writer.add({name: array[t, stream] for name, array in some.items()}, stream=stream)
    for array in some.values():
        array[...] = 1


@pytest.mark.filterwarnings("ignore:.*is not zero in an episode's first row")
@pytest.mark.parametrize("alignment", ALIGNMENTS)
@settings(max_examples=15)
@given(
    streams=st.integers(1, 3),
    seed=st.integers(0, 99),
    finals=st.booleans(),
    calls=st.lists(st.tuples(*[st.integers(0, n) for n in (9, 3, 5)]), min_size=2, max_size=6),
    small=st.booleans(),
    watch=st.booleans(),
    buffer_bytes=st.sampled_from([1000, 2**20]),
)
def test_any_cut_into_calls_stores_what_a_plain_loop_does(
    tmp_path_factory, alignment, streams, seed, finals, calls, small, watch, buffer_bytes
):
    path, low = tmp_path_factory.mktemp("steps"), 0
    rows = rollout(sum(call[0] for call in calls), streams, seed, alignment, finals)
    options = {"streams": streams, "buffer_bytes": buffer_bytes, "with_action": ["log_prob"]}
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(step_writer, "_COPIED_BYTES"), (step_writer, "CUT_BYTES")] * small:
            patch.setattr(module, name, 300)
            patch.setattr(cut, "CUT_BYTES", 1000)
            patch.setattr(log, "_LOG_ROWS", 4)
        with StepWriter(path, "parquet", alignment=alignment, **options) as writer:
            for times, how, flush in calls:
                feed(writer, rows, low, low + times, how if streams > 1 or how != 2 else 3)
                low += times
                if watch:
                    live = writer.dataset
                    shown = [episode["observ"].tolist() for episode in live]
                if flush > 3:
                    writer.flush(partial=flush == 5)
                if watch and flush == 5:
                    assert sorted(shown) == sorted(e["observ"].tolist() for e in Dataset(path))
    assert_stores(Dataset(path), rows, alignment)
    if watch:
        assert_stores(live, rows, alignment)
    assert not len(Dataset(path)) or collector.verify(path).ok


def test_a_large_rollout_is_cut_in_every_format(tmp_path, format):
    rows = rollout(40, 20, 0, "from", chance=0.02)
    options = {"streams": 20, "with_action": ["log_prob"], "keep_partial": False}
    with StepWriter(tmp_path, format, alignment="from", **options) as writer:
        feed(writer, rows, 0, 20, 0)
        feed(writer, rows, 20, 40, 0)
    assert_stores(Dataset(tmp_path), rows, "from", keep_partial=False)


def step(t, **more):
    return {"observ": t, "action": t + 1, "reward": 1.0, "terminated": t == 2, **more}


def test_a_refused_call_changes_nothing(tmp_path):
    with StepWriter(tmp_path, alignment="from") as writer:
        bad = [
            ({"observ": 0, "action": 0, "reward": 0.0, "done": False}, "but no 'terminated'"),
            ({"observ": 0, "actions": 0, "reward": 0.0, "terminated": False}, "'action'"),
            (step(0, step=1), "reserved"),
            (step(0, terminated=0.5), "true and false"),
            (step(0, is_last=False, terminated=True), "not 'is_last'"),
            (step(0, **{"next/other": 1}), "'next/other'"),
        ]
        later = [(step(1, value=1), "only some calls"), (step(1, observ=[1, 2]), "shape")]
        for t in range(3):
            for row, message in [] if t == 2 else later if t else bad:
                with pytest.raises(SchemaError, match=message):
                    writer.add(row)
            writer.add(step(t, next={"observ": 3}))
        with pytest.raises(SchemaError, match=r"must begin with \(2, 1\)"):
            writer.extend({name: [value] * 2 for name, value in step(0).items()})
        with pytest.raises(UsageError, match="stream"):
            writer.add(step(0), stream=1)
    with pytest.raises(UsageError, match="closed"):
        writer.add(step(0))
    with pytest.raises(UsageError, match="from-final"):
        StepWriter(tmp_path, alignment="next")
    with pytest.raises(UsageError, match="at most"):
        StepWriter(tmp_path, alignment="from", streams=10**12)
    (episode,) = Dataset(tmp_path)
    assert episode["observ"].tolist() == episode["action"].tolist() == [0, 1, 2, 3]


def test_what_is_dropped_or_made_up_gets_a_warning(tmp_path):
    shifted = StepWriter(tmp_path / "a", alignment="into")
    with shifted, pytest.warns(collector.CollectorWarning, match="not zero.*another alignment"):
        shifted.add(step(0))
    writer = StepWriter(tmp_path / "b", alignment="from")
    with writer, pytest.warns(collector.CollectorWarning, match="'next/value'.*optional="):
        writer.add(step(2, value=5, next={"observ": 3}))
    (episode,) = Dataset(tmp_path / "b")
    assert episode["observ"].tolist() == [2, 3] and episode["value"].tolist() == [5, 5]
    assert episode["has_observation"].tolist() == [True, False]


def test_endings_come_from_whichever_flags_there_are(tmp_path):
    with StepWriter(tmp_path / "unknown", alignment="mixed") as writer:
        writer.extend({"o": [0, 1], "action": [1, 0], "reward": [0, 1], "is_last": [0, 1]}, 0)
    with StepWriter(tmp_path / "early", alignment="from-final") as writer:
        writer.add(step(2, is_last=False))
        writer.add(step(3, is_last=True))
        writer.tag(policy="mine")
    assert [r.terminated for r in Dataset(tmp_path / "unknown").records] == [None]
    (record,) = Dataset(tmp_path / "early").records
    assert (record.terminated, record.truncated, record.metadata["policy"]) == (True, False, "mine")


def test_tensors_and_narrow_floats_are_taken(tmp_path):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    rows = {
        "observ": torch.arange(4.0, requires_grad=True).reshape(2, 2).T.bfloat16(),
        "action": np.full((2, 2, 1), 0.5, jnp.bfloat16),
        "reward": torch.ones(2, 2),
        "terminated": torch.tensor([[0.0, 0], [1, 1]])[..., None],
        "next/observ": torch.full((2, 2), 9.0),
    }
    with StepWriter(tmp_path, alignment="from", streams=2) as writer:
        writer.extend(rows)
    assert [e["observ"].tolist() for e in Dataset(tmp_path)] == [[0, 1, 9], [2, 3, 9]]
    assert Dataset(tmp_path)[0]["action"].tobytes() == np.float32([0, 0.5, 0.5]).tobytes()


def test_a_pickled_copy_stores_only_what_it_adds(tmp_path):
    with StepWriter(tmp_path, alignment="from", streams=2) as writer, warnings.catch_warnings():
        warnings.simplefilter("error")
        writer.add(step(0), stream=0)
        writer.add(step(1), stream=0)
        writer.add(step(5), stream=1)
        with pickle.loads(pickle.dumps(writer)) as copy:
            copy.add(step(2), stream=0)
    found = sorted(episode["action"].tolist() for episode in Dataset(tmp_path))
    assert found == [[0, 1, 2], [0, 1, 2, 3], [0, 6]]
