"""Writers take episodes without actions or rewards, and StepWriter ends and discards them."""

import numpy as np
import pytest
from loading import fill

import collector
from collector import Dataset, SequenceLoader, Share, StepWriter


def observed(data):
    return [episode["observ"].tolist() for episode in data]


def test_an_episode_of_observations_alone_is_stored_converted_and_mixed(tmp_path, format):
    with collector.Writer(tmp_path / "plain", format) as writer:
        writer.write({"observ": np.full((5, 2), 7)})
    collector.convert(tmp_path / "plain", tmp_path / "copy", "parquet")
    data = Dataset(tmp_path / "copy")
    assert "action" not in data.schema and data[0]["reward"].tolist() == [0] * 5
    assert collector.verify(tmp_path / "plain").ok
    shares = [Share(data), Share(fill(tmp_path / "acted", [5]))]
    batch = next(SequenceLoader(shares, 16, 2, missing="zeros"))
    np.testing.assert_array_equal(batch["present/action"], batch["observ"][:, 0, 0] != 7)


@pytest.mark.parametrize("name", ["actions", "Rewards", "done"])
def test_another_librarys_name_does_not_pass_for_an_observation(tmp_path, name):
    rows = {"observ": np.zeros(3), name: np.zeros(3)}
    with pytest.raises(collector.SchemaError, match=f"There is a column '{name}', but no"):
        StepWriter(tmp_path, alignment="into").extend(rows, 0)
    if name != "done":
        with pytest.raises(collector.SchemaError, match=f"There is a column '{name}', but no"):
            collector.Writer(tmp_path).write(rows)


@pytest.mark.parametrize("keep_partial", [True, False])
def test_end_closes_one_streams_episode_with_its_last_step(tmp_path, keep_partial):
    options = {"alignment": "from", "streams": 2, "keep_partial": keep_partial}
    with StepWriter(tmp_path, **options) as writer:
        for t in range(1, 6):
            writer.add({"observ": [t, 10 + t], "action": [t, t]})
            if t == 2:
                writer.end(0)
                writer.end(0)
                writer.tag(0, success=True)
        writer.end()
    data = Dataset(tmp_path)
    assert sorted(observed(data)) == [[1, 2, 2], [3, 4, 5, 5], [11, 12, 13, 14, 15, 15]]
    first = data[observed(data).index([1, 2, 2])]
    assert first["action"].tolist() == [0, 1, 2] and first["has_observation"].tolist() == [1, 1, 0]
    assert [r.steps for r in data.records if r.metadata.get("success")] == [2]


@pytest.mark.parametrize("stored", [True, False])
def test_discard_removes_an_episode_from_the_folder_and_from_a_loader(tmp_path, format, stored):
    with StepWriter(tmp_path, format, alignment="into", streams=2) as writer:
        loader = SequenceLoader(writer, 64, 2)
        for t in range(8):
            writer.add({"observ": [t, 10 + t]})
            if t == 2 and stored:
                writer.flush(partial=True)
            if t == 4:
                assert next(loader)["observ"].max() > 10
                writer.discard(1)
                assert next(loader)["observ"].max() < 10
        assert set(next(loader)["observ"].ravel()) - set(range(8)) == {15, 16, 17}
    assert sorted(observed(Dataset(tmp_path))) == [list(range(8)), [15, 16, 17]]
    assert collector.verify(tmp_path).ok
