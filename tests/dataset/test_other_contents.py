"""A folder without shards opens as an empty dataset, and says so if it holds something else."""

import numpy as np
import pytest

import collector
from collector import CollectorWarning, Dataset, UsageError

pytestmark = pytest.mark.filterwarnings("error::collector.CollectorWarning")
pytest_plugins = ["s3_fixtures"]
EPISODE = {"observ": np.zeros(2), "action": np.zeros(2), "reward": np.zeros(2)}


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("1")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("steps.csv", "steps.txt", "steps.jsonl.gz"),
        *("data/other.hdf5", "a-train.tfrecord-00000-of-00001"),
        *("data-00000-of-00001.arrow", "buffer.pkl", "clip.avi", "arm/meta/info.json", "a.npz/b"),
    ],
)
def test_other_data_is_named(tmp_path, name):
    with pytest.warns(CollectorWarning, match=f"holds no shard, but {name.split('/')[0]}\\. Sub"):
        data = Dataset(fill(tmp_path, name, "README.md"))
    assert data.refresh() == 0 and not len(data)


def test_no_sample_of_another_format_opens_as_empty_without_a_word(shared):
    folders = [p for own in ("samples", "more-samples") for p in (shared / own).glob("*/")]
    for folder in folders:
        if folder.is_dir() and folder.name != "licenses":
            try:
                assert len(Dataset(folder)), folder
            except (collector.CollectorError, CollectorWarning) as error:
                assert str(folder) in str(error)


def test_a_folder_that_awaits_its_first_shard_opens_quietly(tmp_path):
    assert not len(Dataset(tmp_path))
    fill(tmp_path, "README.md", ".gitattributes", "train.log", "config.yaml")
    with collector.Writer(tmp_path) as writer:
        data = Dataset(tmp_path)
        writer.write(EPISODE)
    assert data.refresh() == 1 and len(Dataset(fill(tmp_path, "steps.csv"))) == 1


def test_a_writer_says_nothing_of_what_else_its_folder_holds(tmp_path):
    with collector.Writer(fill(tmp_path, "checkpoints/0.pt")) as writer:
        data = writer.dataset
        writer.write(EPISODE)
    data.refresh()
    assert len(data) == 1


@pytest.mark.parametrize(("place", "said"), [("", "but train"), ("/train/a.csv", "is no shard")])
def test_the_warning_costs_no_request(s3, s3_url, s3_proxy, place, said):
    s3.put(f"{s3_url}/train/a.csv", b"")
    with pytest.warns(CollectorWarning, match=said):
        Dataset(s3_url + place, storage_options=s3_proxy.options)
    assert ["list-type" in request.target for request in s3_proxy.requests] == [True, True]


def test_other_data_does_not_convert_as_nothing_beside_a_sidecar(tmp_path):
    (tmp_path / "sidecar").mkdir()
    source = fill(tmp_path / "in", "steps.csv")
    with pytest.raises(UsageError, match="steps.csv.*without --sidecar"):
        collector.convert(source, tmp_path / "out", sidecar=tmp_path / "sidecar")
