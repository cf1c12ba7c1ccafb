"""Housekeeping on shards with an instruction in each row, which compresses to almost nothing."""

import h5py
import numpy as np
import pytest
from memory import peak_of

import collector
from collector.check.quarantine import quarantine_shard
from collector.storage import cache
from collector.storage.locate import locate
from collector.write import rewriting

EPISODES, ROWS = 40, 100
#: 32 MB in all, as numpy holds it.
TEXT = "Pick up the red cube. " * 90


def write(folder, format, texts):
    with collector.Writer(folder, format) as writer:
        for text in texts:
            rows = len(text)
            writer.write({"said": text, "action": np.arange(rows), "reward": np.zeros(rows)})
            writer.flush()


def said(folder):
    return [episode["said"].tolist() for episode in collector.Dataset(folder)]


@pytest.mark.parametrize("format", ["hdf5", "parquet"])
def test_rewriting_holds_little_of_the_text_at_once(tmp_path, monkeypatch, format):
    monkeypatch.setattr(rewriting, "_RUN_BYTES", 1 << 20)
    small = cache.BlockCache(1 << 20, sequential=True)
    monkeypatch.setattr(cache, "BlockCache", lambda *args, **options: small)
    texts = [[f"{TEXT}{number}"] * ROWS for number in range(EPISODES)]
    write(tmp_path, format, texts)
    first = collector.Dataset(tmp_path).records[0].id
    assert peak_of(lambda: collector.compact(tmp_path)) < 20 << 20
    assert peak_of(lambda: collector.prune(tmp_path, ids=[first])) < 20 << 20
    (shard,) = tmp_path.glob("2*")
    assert peak_of(lambda: quarantine_shard(locate(tmp_path, None), shard.name)) < 20 << 20
    assert said(tmp_path) == texts[1:]


def test_one_long_text_does_not_make_a_joined_shard_outgrow_its_size(tmp_path):
    texts = [["x" * 100_000, "y"], *[[TEXT] * ROWS] * 20]
    write(tmp_path, "hdf5", texts)
    assert collector.compact(tmp_path, shard_bytes=1 << 20).shards_after < 8
    assert max(shard.stat().st_size for shard in tmp_path.glob("2*")) < 1 << 20
    assert said(tmp_path) == texts and collector.verify(tmp_path).ok


def test_joined_texts_of_unequal_widths_are_what_h5py_reads(tmp_path):
    texts = [[["", ""]] * 2, [["é", "日本語"]] * 3, [["a", "b" * 700]] * 150]
    write(tmp_path, "hdf5", texts)
    collector.compact(tmp_path)
    with h5py.File(next(tmp_path.glob("2*"))) as file:
        assert file["said"].asstr()[()].tolist() == [row for text in texts for row in text]
    assert said(tmp_path) == texts
