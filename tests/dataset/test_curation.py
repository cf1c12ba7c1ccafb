"""Tags, the card and `freeze`."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import gymnasium
import numpy as np
import pytest
from tampering import block_offset, flip
from toys import make_episode, marks

import collector
from collector.cli.main import main


def write(folder, numbers=range(4), format="parquet", episode=make_episode, **options):
    with collector.Writer(folder, format, flush_seconds=0, **options) as writer:
        for mark in numbers:
            record = {"created": datetime(2026, 1, 1 + mark), "metadata": {"task": "ab"[mark % 2]}}
            writer.write(episode(6, mark), id=f"e{mark}", **record)
    return str(folder)


def metadata(folder):
    return {record.id: record.metadata for record in collector.Dataset(folder).records}


def test_tags_show_wherever_metadata_does(tmp_path, format, capsys):
    collector.tag(write(tmp_path, format=format), ["e0", "e3"], bad=True, task=None, path="x")
    data = collector.Dataset(tmp_path)
    assert [r.metadata for r in data.records[:2]] == [{"bad": True, "path": "x"}, {"task": "b"}]
    assert json.loads(data.to_arrow()["metadata"][3].as_py()) == {"bad": True, "path": "x"}
    assert marks(data.filter(lambda record: record.metadata.get("bad"))) == [0, 3]
    assert pickle.loads(pickle.dumps(data)).records == data.records
    assert main(["tag", str(tmp_path), "e1", "e2", "bad=False"]) == 0
    data.refresh()
    assert sorted(r.metadata["bad"] for r in data.split(count=1, by="bad")[1].records) == [0, 1]
    batch = next(collector.SequenceLoader(data, 16, 2, metadata=["bad"], seed=0))
    np.testing.assert_array_equal(batch["metadata/bad"], batch["observ"][:, 0, 0] % 3 == 0)
    capsys.readouterr()
    assert main(["info", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tags"]["bad"] == {"true": 2, "false": 2}


def test_a_filter_follows_the_tags_at_each_refresh(tmp_path):
    good = collector.Dataset(write(tmp_path)).filter(lambda record: "bad" not in record.metadata)
    collector.tag(tmp_path, "e1", bad=True)
    assert (good.refresh(), marks(good)) == (0, [0, 2, 3])
    collector.tag(tmp_path, "e1", bad=None)
    assert (good.refresh(), marks(good)) == (1, [0, 2, 3, 1])


@pytest.mark.parametrize("unknown", ["e9", "task", "a"])
def test_an_unknown_id_tags_nothing(tmp_path, unknown):
    with pytest.raises(collector.NotFoundError, match=f"no episode '{unknown}'"):
        collector.tag(write(tmp_path), ["e0", unknown], bad=True)
    assert metadata(tmp_path)["e0"] == {"task": "a"}


def test_tags_from_many_writers_survive_joining_and_the_latest_holds(tmp_path, monkeypatch):
    data = collector.Dataset(write(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(collector.tag, tmp_path, "e0", **{f"k{n}": n}) for n in range(20)]
        while not all(job.done() for job in jobs):
            collector.compact(tmp_path)
            data.refresh()
    monkeypatch.setattr("collector.schema.records.now", lambda: 5)  # A clock that is far behind.
    collector.tag(tmp_path, "e0", k3="late", task=None)
    collector.compact(tmp_path)
    assert len(list((tmp_path / "_tags").iterdir())) == 1
    assert metadata(tmp_path)["e0"] == {f"k{n}": n for n in range(20)} | {"k3": "late"}


def test_convert_and_prune_select_by_tags(tmp_path):
    a, b = write(tmp_path / "a"), str(tmp_path / "b")
    collector.tag(a, ["e1", "e2"], bad=True)
    collector.tag(a, ["e0", "e2"], bad=0)
    assert main(["convert", a, b, "--where", "bad!=TRUE", "--where", "task=a"]) == 0
    assert metadata(b) == {key: {"task": "a", "bad": 0} for key in ("e0", "e2")}
    collector.tag(a, "e0", bad=None)
    collector.convert(a, b, append=True)
    assert metadata(b) == metadata(a)
    with pytest.raises(collector.UsageError, match="has the key 'god'"):
        collector.prune(a, where="god!=true")
    assert main(["prune", a, "--where", "bad=true", "--yes"]) == 0
    assert marks(collector.Dataset(a)) == [0, 2, 3]
    assert metadata(write(a, [1]))["e1"] == {"task": "b"}


@pytest.mark.parametrize("name", ["_tags/1.json", "_card.json"])
@pytest.mark.parametrize("content", ["{", "[]", '{"changes": [{"ids": 1}], "fps": "fast"}'])
def test_a_damaged_file_is_named_and_can_be_skipped(tmp_path, name, content):
    collector.tag(write(tmp_path, [0]), "e0", bad=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(collector.CorruptShardError, match=f"{name} is not valid"):
        collector.Dataset(tmp_path)
    with pytest.warns(collector.CollectorWarning, match=name):
        assert collector.Dataset(tmp_path, on_error="skip").records[0].metadata["bad"]
    assert name in str(collector.verify(tmp_path).problems)


def test_the_card_is_stored_updated_and_carried(tmp_path):
    a, b = write(tmp_path / "a"), tmp_path / "b"
    collector.describe(a, license="MIT", fps=50, names={"observ": ["mark", "row"]}, lab={"room": 2})
    assert main(["describe", a, "lab=null", "--names", "action=x,y", "--citation", "2026"]) == 0
    names = {"observ": ["mark", "row"], "action": ["x", "y"]}
    card = {"license": "MIT", "fps": 50, "citation": "2026", "names": names}
    assert collector.Dataset(a).card == card
    assert collector.Dataset(a, widen={"action": 3}).card["names"]["action"] == ["x", "y", ""]

    collector.convert(a, b, rename={"observ": "state"}, min_return=0, where={"task": "a"})
    carried = collector.Dataset(b).card
    selection = {"min_return": 0, "where": ['task="a"'], "rename": {"observ": "state"}}
    source = {"path": "a", "format": "parquet", "selection": selection, "card": card}
    assert carried == card | {
        "names": {"state": names["observ"], "action": ["x", "y"]},
        "sources": [source],
    }


def test_a_description_that_was_overwritten_is_written_again(tmp_path, monkeypatch):
    def other_process(seconds):
        if not pauses:
            (tmp_path / "_card.json").write_text('{"license": "MIT"}')
        pauses.append(seconds)

    pauses = []
    write(tmp_path, [0])
    monkeypatch.setattr("collector.index.additions.card.time.sleep", other_process)
    assert collector.describe(tmp_path, fps=5) == {"license": "MIT", "fps": 5}
    assert collector.Dataset(tmp_path).card == {"license": "MIT", "fps": 5}


def test_merged_sources_keep_their_own_licences(tmp_path):
    for mark, license in enumerate(("MIT", "CC-BY-NC-4.0")):
        collector.describe(write(tmp_path / license, [mark]), license=license, fps=10)
        collector.convert(tmp_path / license, tmp_path / "appended", append=True)
    collector.convert([tmp_path / "MIT", tmp_path / "CC-BY-NC-4.0"], tmp_path / "merged")
    for name in ("merged", "appended"):
        card = collector.Dataset(tmp_path / name).card
        assert card["fps"] == 10 and "license" not in card
        assert [own["card"]["license"] for own in card["sources"]] == ["MIT", "CC-BY-NC-4.0"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fps": 0}, "positive"),
        ({"license": 4}, "text"),
        ({"names": {"action": ["x"]}}, "1 names for column 'action'"),
        ({"names": {"acton": ["x", "y"]}}, "no column 'acton'"),
        ({"notes": {1, 2}}, "JSON"),
    ],
)
def test_a_wrong_field_is_refused(tmp_path, fields, message):
    with pytest.raises(collector.CollectorError, match=message):
        collector.describe(write(tmp_path, [0]), **fields)
    assert not (tmp_path / "_card.json").exists()


def test_recorders_note_versions_and_rate_and_a_copy_still_replays(tmp_path):
    collector.collect(
        "Pendulum-v1", tmp_path / "a", episodes=1, seed=0, env_options={"action_repeat": 2}
    )
    data = collector.Dataset(tmp_path / "a")
    assert data.card["fps"] == 10
    assert (
        data.card["versions"].items()
        >= {"collector": collector.__version__, "gymnasium": gymnasium.__version__}.items()
    )
    with collector.Writer(tmp_path / "b", environment=data) as writer:
        writer.write(data[0], seed=data.records[0].seed, truncated=True)
    assert (
        collector.replay(tmp_path / "b").ok and collector.Dataset(tmp_path / "b").card == data.card
    )


def test_the_fingerprint_depends_on_content_alone(tmp_path):
    def with_info(rows, mark):
        return make_episode(rows, mark) | (
            {"info/cost": np.arange(rows) / mark} if mark % 2 else {}
        )

    def other(rows, mark):
        return with_info(rows, mark) | {"observ": make_episode(rows, mark)["observ"] + (mark == 2)}

    first = collector.freeze(write(tmp_path / "a", episode=with_info))
    again = write(tmp_path / "b", [3, 1, 2, 0], "npz", with_info, part_bytes=7000)
    collector.convert(again, tmp_path / "c", "hdf5")
    collector.describe(tmp_path / "c", license="MIT")
    assert first == collector.freeze(again) == collector.freeze(tmp_path / "c")
    collector.tag(again, "e0", bad=True)
    changed = [
        again,
        write(tmp_path / "d", episode=other),
        write(tmp_path / "e", range(3), episode=with_info),
    ]
    assert len({first, *map(collector.freeze, changed)}) == 4


def test_verify_names_what_differs_from_the_frozen_dataset(tmp_path, capsys):
    assert main(["freeze", write(tmp_path, range(5), "npz")]) == 0
    fingerprint = capsys.readouterr().out.strip()
    write(
        tmp_path, [5], "npz", lambda rows, mark: make_episode(rows, mark) | {"info/x": [1] * rows}
    )
    report = collector.verify(tmp_path)
    assert report.ok and (report.fingerprint, report.new) == (fingerprint, ["e5"])
    assert "1 new episode since: e5" in str(report)

    files = {file.name.split("-")[1]: file for file in tmp_path.glob("*.npz")}
    os.remove(files["e0"])
    os.remove(files["e1"])
    write(tmp_path, [1], "npz", lambda rows, mark: make_episode(rows, 7))
    collector.tag(tmp_path, "e2", bad=True)
    flip(files["e3"], block_offset(files["e3"], "image") + 5)
    found = [
        problem.message.split(" since")[0] for problem in collector.verify(tmp_path).problems[1:]
    ]
    whats = ["is missing"] * 2 + ["has changed in its values", "has changed in its record or tags"]
    assert found == [
        f"Episode e{n} of {tmp_path} {what}" for n, what in zip((0, 3, 1, 2), whats, strict=True)
    ]


def test_frozen_video_is_compared_by_its_packets_and_fingerprinted_by_its_pixels(
    tmp_path, monkeypatch
):
    pytest.importorskip("av")
    fingerprint = collector.freeze(write(tmp_path / "a", [0], codecs={"image": "h264"}))
    collector.convert(tmp_path / "a", tmp_path / "b", codecs={"image": "lossless"})
    assert collector.freeze(tmp_path / "b") == fingerprint
    # Another machine's decoder, which rounds differently.
    monkeypatch.setattr(
        "collector.formats.frames.decode._store", lambda frame, out: np.copyto(out, frame | 1)
    )
    assert collector.verify(tmp_path / "a").ok
