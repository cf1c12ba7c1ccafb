"""Converting a LeRobot dataset together with a sidecar, or with other sources."""

import numpy as np
import pyarrow as pa
import pytest
from robot_data import CAMERA, STATE, dataset, edit_info, shown, videos

import collector
from collector import CollectorError, CollectorWarning, ConversionError, Dataset, UsageError
from collector.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::collector.CollectorWarning")


@pytest.fixture(params=[2, 3])
def partial(request, tmp_path):
    """Of four episodes, the second is tagged and the last has lost its video."""
    source = dataset(tmp_path / "in", request.param, (7, 5, 6, 4), per_file=1)
    sidecar = tmp_path / "sidecar"
    collector.tag(source, [Dataset(source).records[1].id], bad=True, sidecar=sidecar)

    def twice(rows):
        return {"twice": 2 * rows[STATE]}

    collector.add_layer(source, "twice", twice, reads=[STATE], sidecar=sidecar)
    videos(source)[-1].unlink()
    return source, sidecar


def numbers(data):
    return [record.metadata["episode_index"] for record in data.records]


def test_partial_works_beside_a_sidecar_a_layer_and_where(partial, tmp_path, capsys):
    source, sidecar = map(str, partial)
    command = ["convert", source, str(tmp_path / "out"), "--sidecar", sidecar]
    command += ["--layer", "twice", "--where", "bad!=true"]
    assert main(command) != 0 and "3 whole episodes with --partial" in capsys.readouterr().err
    assert main([*command, "--partial"]) == 0
    assert "Not carried: 1 episode whose files are not all there" in capsys.readouterr().out
    copy = Dataset(tmp_path / "out")
    assert numbers(copy) == [0, 2] and shown(copy[1][CAMERA])[0] == 12
    np.testing.assert_array_equal(copy[1]["twice"], 2 * copy[1][STATE])


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("without", [{"videos": False}, {"columns": ["*.state"]}])
def test_no_video_is_needed_beside_a_sidecar_if_none_is_wanted(partial, tmp_path, without, workers):
    (source, sidecar), target = partial, tmp_path / "out"
    report = collector.convert(source, target, sidecar=sidecar, workers=workers, **without)
    copy = Dataset(target)
    assert ["bad" in record.metadata for record in copy.records] == [0, 1, 0, 0]
    assert CAMERA not in copy.schema and CAMERA in str(report)


def test_partial_works_beside_where_alone(partial, tmp_path):
    collector.convert(partial[0], tmp_path / "out", partial=True, where=["episode_index!=0"])
    assert numbers(Dataset(tmp_path / "out")) == [1, 2]


def test_an_open_dataset_takes_the_same_options(partial, tmp_path):
    with pytest.warns(CollectorWarning, match="only in part"):
        data = Dataset(partial[0])
    collector.convert(data, tmp_path / "out", partial=True, videos=False)
    copy = Dataset(tmp_path / "out")
    assert numbers(copy) == [0, 1, 2] and CAMERA not in copy.schema
    with pytest.raises(UsageError, match="--partial .* does not apply"):
        collector.convert(tmp_path / "out", tmp_path / "again", partial=True, sidecar=partial[1])


def test_a_renamed_camera_that_is_not_wanted_needs_no_video(partial):
    data = Dataset(partial[0], rename={CAMERA: "top", STATE: "state"}, columns=["state"])
    assert len(data) == 4


def test_groups_are_the_same_without_the_videos(tmp_path):
    source = dataset(tmp_path / "in", change=lambda n, rows: rows.update(state=rows.pop(STATE)))
    collector.convert(source, tmp_path / "out", videos=False)
    own, copied = ([r.group for r in Dataset(path).records] for path in (source, tmp_path / "out"))
    assert own == copied


def test_a_faulty_column_is_passed_over_beside_ids_of_the_first_release(tmp_path):
    def change(number, rows):
        rows["more"] = [[1.0] * (row + 1) for row in range(len(rows[STATE]))]

    source = dataset(tmp_path / "in", encoding=None, change=change, per_file=3)
    edit_info(source, lambda info: info["features"].update(more={"dtype": "float64", "shape": [1]}))
    ids = [Dataset(source).records[2].id, "57ec7d2ef594e0d01cf0afaf17c8716d"]
    assert collector.convert(source, tmp_path / "out", ids=ids, columns=[STATE]).episodes == 1
    with pytest.raises(ConversionError, match="'more' of .*file-000.parquet"):
        collector.convert(source, tmp_path / "whole", ids=ids)


@pytest.mark.parametrize("name", ["meta/episodes.jsonl", "data/chunk-000/episode_000001.parquet"])
def test_a_git_lfs_pointer_is_called_one(tmp_path, name):
    source = dataset(tmp_path / "in", 2, encoding=None)
    (source / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    for read in (lambda: list(Dataset(source)), lambda: collector.convert(source, tmp_path / "o")):
        with pytest.raises(CollectorError, match=f"{name} is only a Git LFS pointer"):
            read()


def test_depths_in_unlike_units_are_not_mixed(tmp_path):
    depth = "observation.depth"

    def make(unit, lengths):
        def change(number, rows):
            rows[depth] = pa.array([[[1.0] * 2] * 2] * len(rows[STATE]))

        feature = {"dtype": "float64", "shape": [2, 2]}
        feature["info"] = {"is_depth_map": True, "depth_unit": unit}
        source = dataset(tmp_path / unit, 2, lengths, encoding=None, change=change)
        edit_info(source, lambda info: info["features"].update({depth: feature}))
        return source

    sources = [make("m", [3]), make("mm", [4])]
    for mix in (Dataset, lambda own, **more: collector.convert(own, tmp_path / "out", **more)):
        with pytest.raises(collector.SchemaError, match=f"'{depth}' in mm, but .* in m\\."):
            mix(sources)
        assert mix(sources, columns=[STATE]).steps == 7
