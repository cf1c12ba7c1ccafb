"""The index's keys are the same in every process, and episodes that share one stay apart."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import xxhash
from toys import assert_same, make_episode, marks

import collector
from collector import Dataset, SequenceLoader, Writer
from collector.dataset.dataset import view_of
from collector.index.keys import keyed, match

_PRINT_KEYS_AND_BATCH = """
import sys, collector
from collector.dataset.dataset import view_of
data = collector.Dataset(sys.argv[1])
batch = next(collector.SequenceLoader(data, 8, 2, seed=0, sampler="online"))
print([array.tolist() for array in view_of(data).index.table], batch["reward"].tolist())
"""


def write(path, numbers, **options):
    with Writer(path, "parquet", **options) as writer:
        return [writer.write(make_episode(4, number), seed=number).id for number in numbers]


@pytest.fixture(params=[1, 3])
def few_keys(request, monkeypatch):
    """All handles share this many keys."""
    digest = xxhash.xxh3_64_intdigest
    monkeypatch.setattr(
        xxhash, "xxh3_64_digest", lambda text: (digest(text) % request.param).to_bytes(8, "little")
    )


def test_processes_with_other_hash_seeds_have_the_same_index(tmp_path):
    write(tmp_path, range(40))
    write(tmp_path, range(40, 43))
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", _PRINT_KEYS_AND_BATCH, tmp_path],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    }
    assert len(printed) == 1
    keys = view_of(Dataset(tmp_path)).index.table.key.tolist()
    assert len(set(keys)) == 43 and str(keys).encode() in printed.pop()


def test_texts_decide_between_equal_keys(few_keys):
    held, wanted = keyed(["a", "bb", "c", "é"]), keyed(["c", "x", "é", "a", "c", "b", "\ud800"])
    assert len(set(held.keys.tolist())) < 4
    assert match(held, wanted).tolist() == [2, -1, 3, 0, 2, -1, -1]


def test_episodes_that_share_a_key_keep_their_rows_tags_and_layers(tmp_path, few_keys):
    ids = write(tmp_path, range(90))
    data = Dataset(tmp_path)
    ids += write(tmp_path, range(90, 95))
    assert data.refresh() == 5 and marks(data) == list(range(95))
    index = view_of(data).index
    assert index.find([*ids[::-1], "absent"]).tolist() == [*range(94, -1, -1), -1]

    collector.tag(tmp_path, [ids[7], ids[93]], bad=True)
    bad = Dataset(tmp_path).filter(lambda record: record.metadata.get("bad"))
    assert marks(bad) == marks(pickle.loads(pickle.dumps(bad))) == [7, 93]

    collector.add_layer(tmp_path, "twice", lambda episode: {"twice": 2 * episode["observ"]})
    ids += write(tmp_path, [95])
    collector.prune(tmp_path, ids=[ids[3]])
    collector.compact(tmp_path)
    left = [number for number in range(96) if number != 3]
    assert data.refresh() == 1 and marks(data) == left
    with pytest.warns(collector.CollectorWarning, match="1 of 95"):
        layered = Dataset(tmp_path, layers=["twice"])
    assert [episode["twice"][0, 0] // 2 for episode in layered] == left[:-1]


def test_a_chosen_id_is_new_although_its_key_is_not(tmp_path, few_keys):
    for number in range(5):
        with Writer(tmp_path, "parquet") as writer:
            writer.write(make_episode(4, number), id=f"episode-{number}")
    assert marks(Dataset(tmp_path)) == list(range(5))
    assert_same(Dataset(tmp_path)[4], make_episode(4, 4))


def test_parts_join_only_with_those_of_their_own_episode(tmp_path, few_keys):
    in_parts = {"part_bytes": 7000, "shard_bytes": 1}
    write(tmp_path, [0], **in_parts)
    data = Dataset(tmp_path)
    for number in (1, 2, 3):
        write(tmp_path, [number], **in_parts)
        assert data.refresh() == 1
    for number in range(4):
        assert_same(data[number], make_episode(4, number))
    index = view_of(data).index
    for position in range(4):
        shards = {run.shard for run in index.shard_runs(position)}
        assert len(shards) > 1 and set(index.subset(np.array([position])).shards()) == shards


def test_the_online_queue_serves_new_episodes_whose_keys_are_old(tmp_path, few_keys):
    ids = write(tmp_path, range(4))
    with SequenceLoader(tmp_path, 4, 4, sampler="online", seed=0, prefetch=0) as loader:
        next(loader)
        collector.prune(tmp_path, ids=ids[:2])
        write(tmp_path, [4, 5])
        loader.refresh()
        assert next(loader)["observ"][:2, 0, 0].tolist() == [4, 5]
