"""Sources that are read in a stated or a corrected way, beside other sources and earlier copies."""

import foreign_data as sources
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from foreign_data import libero, minari, rlds_episode

import collector
from collector import ConversionError, UsageError
from collector.exchange import destination
from collector.importers import Episode


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """Converts with the ids from before they followed the content."""

    def convert(source, finished=True, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Episode, "identify", lambda self, *_: setattr(self, "id", self.former_id))
            if not finished:
                patch.setattr(destination.Destination, "finish", lambda self: None)
            collector.convert(source, tmp_path / "old", "parquet", **options)
        return tmp_path / "old"

    return convert


@pytest.mark.parametrize("scale", [1, 2])
def test_libero_is_not_added_to_a_copy_whose_actions_are_late(tmp_path, earlier, scale):
    before = files(old := earlier(libero(tmp_path), alignment="from"))
    with pytest.raises(ConversionError, match="earlier release.*new folder.*a row late"):
        collector.convert(libero(tmp_path, "other.hdf5", scale), old, append=True)
    assert files(old) == before


def test_rlds_is_not_added_again_for_its_last_steps(earlier):
    episodes = [rlds_episode(0, 0), rlds_episode(4, 1, start=10)]
    old = earlier(episodes, alignment="from-final")
    with pytest.raises(ConversionError, match="store it twice.*--alignment from-final"):
        collector.convert(episodes, old, append=True)
    assert collector.convert(episodes, old, append=True, alignment="from-final").present == 2


def test_a_copy_that_has_the_last_steps_is_recognised(earlier):
    episodes = [rlds_episode(4, 1), rlds_episode(4, 1, start=10)]
    old = earlier(episodes, alignment="from")
    assert collector.convert(episodes, old, append=True).present == 2


def test_a_file_that_was_read_as_a_table_is_not_resumed_as_d4rl(tmp_path, earlier, monkeypatch):
    arrays = {**sources.FLAT, "terminals": sources.LAST, "infos/action_log_probs": np.arange(5.0)}
    source = sources.save_h5(tmp_path / "d.h5", arrays)
    with monkeypatch.context() as patch:
        patch.setattr("collector.exchange.opening._is_table", lambda *_: True)
        before = files(old := earlier(source, finished=False, alignment="from"))
    with pytest.raises(ConversionError, match="Delete that unfinished copy"):
        collector.convert(source, old, alignment="from")
    assert files(old) == before
    (old / "UNFINISHED-CONVERSION.json").unlink()
    with pytest.raises(ConversionError, match="--from table"):
        collector.convert(source, old, append=True, alignment="from")
    stated = {"alignment": "from", "source_format": "table"}
    assert collector.convert(source, old, append=True, **stated).present == 2


def test_what_is_said_of_a_table_does_not_silently_change_another_source(tmp_path):
    arrays = {"obs": sources.BEFORE + 1, "action": sources.FLAT["actions"], "done": sources.LAST}
    table = sources.save_npz(tmp_path / "log.npz", arrays)
    (tmp_path / "minari").mkdir()
    both = [minari(tmp_path / "minari"), table]
    with pytest.raises(UsageError, match="also change how .*minari is read.*--append"):
        collector.convert(both, tmp_path / "out", alignment="into-no-reset")
    assert collector.convert(both, tmp_path / "out", alignment="from").steps == 10


def test_episodes_with_and_without_a_last_step_share_shards_and_exports(tmp_path):
    episodes = [rlds_episode(0, number % 2, start=number) for number in range(12)]
    collector.convert(episodes, tmp_path / "out", "parquet")
    assert len(list((tmp_path / "out").glob("*.parquet"))) <= 2
    data = collector.Dataset(tmp_path / "out")
    assert [bool(episode["has_observation"][-1]) for episode in data] == [True, False] * 6
    collector.convert(episodes, tmp_path / "minari", "minari")
    with h5py.File(tmp_path / "minari/data/main_data.hdf5") as file:
        assert file["episode_1/infos/has_observation"][()].tolist() == [True] * 4 + [False]


def test_long_text_is_converted_in_parts_of_the_stated_size(tmp_path):
    rows, text = 4000, "Pick up the red cube. " * 150  # 53 MB, as numpy holds it
    with collector.Writer(tmp_path / "in", "hdf5") as writer:
        writer.write({"said": [text] * rows, "action": np.arange(rows), "reward": np.zeros(rows)})
    collector.convert(tmp_path / "in", tmp_path / "out", "npz", part_bytes=8 << 20)
    assert len(list((tmp_path / "out").glob("*.npz"))) == 7
    assert collector.Dataset(tmp_path / "out")[0]["said"].tolist() == [text] * rows


@pytest.mark.parametrize("format", ["lerobot", "d4rl"])
def test_an_export_has_no_step_from_a_made_up_first_observation(tmp_path, format):
    report = collector.convert(libero(tmp_path), tmp_path / "out", format)
    assert "Not carried: the first step" in str(report)
    if format == "d4rl":
        with h5py.File(tmp_path / "out/dataset.hdf5") as file:
            seen, actions = file["observations"][()], file["actions"][()]
    else:
        table = pq.read_table(tmp_path / "out/data")
        seen, actions = (table[key].to_pylist() for key in ("observation.ee_pos", "action"))
    positions = [np.cumsum(own) for own in sources.ACT]
    assert np.ravel(seen).tolist() == [x for own in positions for x in own[:-1]]
    assert np.ravel(actions).tolist() == [x for own in sources.ACT for x in own[1:]]


@pytest.mark.parametrize("format", ["planet", "dreamer", "dreamerv3", "minari"])
def test_an_export_that_keeps_a_made_up_first_observation_says_so(tmp_path, format):
    report = collector.convert(libero(tmp_path), tmp_path / "out", format)
    assert "The first observation only repeats the next" in str(report)


@pytest.mark.parametrize("alignment", ["from", "into-no-reset"])
def test_the_made_up_row_of_a_tables_info_is_in_no_statistic(tmp_path, alignment):
    (tmp_path / "log.csv").write_text("episode,obs,action,heat\n0,1,1,20\n0,2,1,22\n")
    collector.convert(tmp_path / "log.csv", tmp_path / "out", alignment=alignment)
    assert collector.Dataset(tmp_path / "out").statistics(["info/heat"])["info/heat"].mean == 21
