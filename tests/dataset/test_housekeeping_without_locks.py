"""Two runs of housekeeping at once, on a store that has no locks."""

import fsspec
import pytest

import collector
from collector.write.draft import Draft


def test_a_compact_does_not_bring_back_what_was_pruned_meanwhile(tmp_path, monkeypatch):
    url, finish = f"memory://{tmp_path.name}", Draft.finish
    for number in range(3):
        with collector.Writer(url, "parquet") as writer:
            writer.write({"observ": [number, 1], "action": [0, 1], "reward": [0.0, 1.0]})
    pruned, *kept = (record.id for record in collector.Dataset(url).records)

    def finish_after_a_prune(*args):
        collector.prune(url, ids=[pruned])
        return finish(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Draft, "finish", finish_after_a_prune)
        with pytest.raises(collector.NotFoundError, match="run this one again"):
            collector.compact(url)
    assert collector.compact(url).shards_after == 1
    assert [record.id for record in collector.Dataset(url).records] == kept
    fsspec.filesystem("memory").rm(url, recursive=True)
