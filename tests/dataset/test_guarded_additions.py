"""Tags, layers, the card and the frozen list are guarded as rows are."""

import json

import numpy as np
import pytest

import collector
from collector import Dataset, SchemaError, UsageError
from collector.cli.main import main


def write(folder, numbers=range(4), **metadata):
    with collector.Writer(folder, "parquet") as writer:
        for number in numbers:
            rows = np.arange(5.0)
            episode = {"observ": rows + 10 * number, "action": rows, "reward": rows}
            writer.write(episode, id=f"e{number}", metadata=metadata)
    return folder


def ids(data):
    return [record.id for record in (data if isinstance(data, Dataset) else Dataset(data)).records]


def tags(data, key="bad", **options):
    return [record.metadata.get(key) for record in Dataset(data, **options).records]


def times(factor):
    return lambda rows: {"f": rows["observ"] * factor}


def test_the_newer_tag_wins_in_every_copy(tmp_path):
    a, b = write(tmp_path / "a"), tmp_path / "b"
    collector.tag(a, ids(a), bad=False)
    collector.convert(a, b, "parquet")
    collector.tag(b, ["e0", "e1"], bad=True)
    collector.tag(b, "e2", bad=None)
    collector.tag(a, "e1", bad="later")
    collector.compact(b)
    newest = [True, "later", None, False]
    assert tags([a, b]) == tags([b, a]) == newest
    collector.convert([b, a], tmp_path / "merged")
    collector.convert(a, b, append=True)
    assert tags(b) == tags(tmp_path / "merged") == newest


def test_a_sidecar_or_a_list_of_shards_hides_nothing(tmp_path):
    a, side = write(tmp_path / "a"), tmp_path / "side"
    collector.tag(a, ["e0", "e1"], bad=True)
    collector.describe(a, license="CC-BY-NC-4.0")
    collector.add_layer(a, "own", times(2))
    collector.tag(a, "e1", bad=False, sidecar=side)
    assert collector.describe(a, fps=5, sidecar=side) == {"license": "CC-BY-NC-4.0", "fps": 5}
    assert tags(a, sidecar=side, layers=["own"]) == [True, False, None, None]
    assert collector.add_layer(a, "own", times(2), sidecar=side).present == 4
    assert collector.list_layers(a, sidecar=side) == ["own"]
    collector.convert(list(a.glob("*.parquet")), tmp_path / "b", where="bad!=true")
    copy = Dataset(tmp_path / "b", layers=["own"])
    assert ids(copy) == ["e2", "e3"] and copy.card["license"] == "CC-BY-NC-4.0"


@pytest.mark.parametrize("pattern", ["_tags/*", "_card.json", "_frozen.json"])
def test_no_flipped_bit_changes_what_an_added_file_says_unnoticed(tmp_path, pattern):
    collector.tag(write(tmp_path, [0]), "e0", bad=True, score=0.75)
    collector.describe(tmp_path, fps=10, license="MIT")
    collector.freeze(tmp_path)
    (file,) = tmp_path.glob(pattern)
    content = file.read_bytes()
    for at in range(0, len(content), 3):
        file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        assert file.name in str(collector.verify(tmp_path).problems)


def test_a_card_that_was_edited_by_hand_opens_once_its_checksum_is_removed(tmp_path):
    collector.describe(write(tmp_path), fps=10)
    card = json.loads((tmp_path / "_card.json").read_text())
    (tmp_path / "_card.json").write_text(json.dumps(card | {"fps": 20}))
    with pytest.raises(collector.CorruptShardError, match="remove its field _checksum"):
        Dataset(tmp_path)
    (tmp_path / "_card.json").write_text(json.dumps({"fps": 20}))
    assert Dataset(tmp_path).card == {"fps": 20}


@pytest.mark.parametrize(
    "tagged, where, said",
    [
        ({"bad": True}, "Bad!=true", "keys are: bad"),
        ({"bad": True}, {"bda": None}, "has the key 'bda'"),
        ({"bad": True}, "Bad=true", "would select none"),
        ({}, "bad!=true", "--sidecar"),
        ({"bad": "yes"}, "bad!=true", 'add the condition bad!="yes"'),
        ({"bad": 2}, "bad!=true", "add the condition bad!=2"),
        ({"task": "Stack"}, "task!=stack", 'have task="Stack"'),
        ({"task": "stack cubes"}, "task!=stak cubes", 'have task="stack cubes"'),
    ],
)
def test_a_selection_stops_before_it_passes_what_it_was_meant_to_drop(
    tmp_path, tagged, where, said
):
    a = write(write(tmp_path / "a", [0], **tagged), [1])
    with pytest.raises(UsageError, match=said):
        collector.convert(a, tmp_path / "b", where=where)
    with pytest.raises(UsageError, match=said):
        collector.prune(a, where=where)
    assert not (tmp_path / "b").exists() and len(ids(a)) == 2


def test_a_value_that_was_typed_as_text_counts_as_what_it_spells(tmp_path):
    a = write(write(write(tmp_path / "a", [0], bad="True"), [1], bad="yes"), [2], bad="no")
    collector.convert(a, tmp_path / "b", where=["bad!=True", 'bad!="yes"'])
    assert ids(tmp_path / "b") == ["e2"]


def test_a_sidecar_that_is_not_there_stops_whatever_needs_its_tags(tmp_path):
    a, typo = write(tmp_path / "a", bad=False), tmp_path / "sied"
    data = Dataset(a, sidecar=typo)
    for use in (
        lambda: data.filter(lambda record: not record.metadata.get("bad")),
        lambda: collector.convert(a, tmp_path / "b", sidecar=typo, where="bad!=true"),
        lambda: collector.convert(a, tmp_path / "b", sidecar=tmp_path),
    ):
        with pytest.raises(collector.NotFoundError, match="The sidecar"):
            use()
    assert not collector.verify(a, sidecar=typo).ok
    assert len(data.filter(lambda record: record.steps == 4)) == 4


def test_what_is_added_through_a_dataset_shows_in_it_and_its_views_at_once(tmp_path):
    data = Dataset(write(tmp_path / "a"), sidecar=tmp_path / "side")
    collector.describe(data, license="MIT")
    good = data.filter(lambda record: not record.metadata.get("bad"))
    write(tmp_path / "a", [4])
    collector.tag(data, "e1", bad=True)
    collector.add_layer(data, "f", times(2))
    assert ids(good) == ["e0", "e2", "e3"] and len(data) == 4 and data.card["license"] == "MIT"
    collector.convert(data, tmp_path / "b", where="bad!=true")
    assert ids(Dataset(tmp_path / "b", layers=["f"])) == ids(good)


def test_a_filter_is_judged_again_when_a_layer_changes_the_rewards(tmp_path):
    collector.add_layer(write(tmp_path), "r", lambda rows: {"reward": rows["observ"] > 20})
    rich = Dataset(tmp_path, layers=["r"]).filter(lambda record: record.total_reward > 0)
    assert ids(rich) == ["e2", "e3"]
    collector.remove_layer(tmp_path, "r")
    collector.add_layer(tmp_path, "r", lambda rows: {"reward": rows["observ"] < 20})
    rich.refresh()
    assert ids(rich) == ["e0", "e1"]


@pytest.mark.parametrize("workers", [None, 1])
def test_a_layer_takes_the_results_of_one_function_only(tmp_path, workers):
    early = Dataset(write(tmp_path)).filter(lambda record: record.id < "e2")
    collector.add_layer(early, "f", times(2))
    late = Dataset(tmp_path).filter(lambda record: record.id >= "e2")
    with pytest.raises(SchemaError, match="another function.*other values.*force=True"):
        collector.add_layer(late, "f", times(2.1), workers=workers)
    assert collector.add_layer(late, "f", times(2.00001), workers=workers).computed == 2
    with pytest.raises(SchemaError, match="another function"):
        collector.add_layer(tmp_path, "f", times(3))
    assert collector.add_layer(write(tmp_path, [4]), "f", times(3), force=True).computed == 1


def test_a_copy_does_not_mix_its_layer_with_one_that_was_computed_anew(tmp_path):
    a, b = write(tmp_path / "a"), tmp_path / "b"
    collector.add_layer(a, "f", times(2))
    collector.convert(a, b)
    collector.remove_layer(a, "f")
    collector.add_layer(write(a, [4]), "f", times(3))
    with pytest.raises(SchemaError, match="other values of 'f'.*--remove"):
        collector.convert(a, b, append=True)
    assert len(ids(b)) == 4
    assert main(["layers", str(b), "--remove", "f", "--yes"]) == 0
    collector.convert(a, b, append=True)
    assert [own["f"][1] for own in Dataset(b, layers=["f"])] == [3, 33, 63, 93, 123]


@pytest.mark.parametrize("other", [times(3), lambda rows: {"f": np.ones((5, 2))}])
def test_unlike_layers_stop_a_merge_before_it_copies_anything(tmp_path, other):
    a, b = write(tmp_path / "a", [0]), write(tmp_path / "b", [1])
    collector.add_layer(a, "f", times(2))
    collector.add_layer(b, "f", other)
    with pytest.raises(SchemaError):
        Dataset([a, b], layers=["f"])
    with pytest.raises(SchemaError, match="Rename one"):
        collector.convert([a, b], tmp_path / "c")
    assert not (tmp_path / "c").exists()
    (b / "_layers/f").rename(b / "_layers/g")
    collector.convert([a, b], tmp_path / "c")
    assert collector.list_layers(tmp_path / "c") == ["f", "g"]


def test_two_functions_that_give_the_same_values_can_be_noted_as_one(tmp_path):
    a, b = write(tmp_path / "a", [0]), write(tmp_path / "b", [1])
    collector.add_layer(a, "f", times(2))
    collector.add_layer(b, "f", lambda rows: {"f": rows["observ"] + rows["observ"]})
    with pytest.raises(SchemaError, match="run add_layer on both"):
        Dataset([a, b], layers=["f"])
    collector.add_layer(b, "f", times(2))
    assert len(Dataset([a, b], layers=["f"])) == 2


def test_a_copy_is_frozen_as_its_source_is(tmp_path, format):
    collector.tag(a := write(tmp_path / "a"), "e1", bad=True)
    fingerprint = collector.freeze(a)
    collector.convert(a, tmp_path / "whole", format)
    collector.convert(a, tmp_path / "good", format, where="bad!=true")
    assert collector.verify(tmp_path / "whole").fingerprint == fingerprint
    assert collector.verify(tmp_path / "good").ok
    collector.prune(tmp_path / "good", ids=["e0"])
    assert "e0 of" in str(collector.verify(tmp_path / "good").problems)
    changed = collector.convert(a, tmp_path / "changed", format, rename={"observ": "state"})
    assert "frozen list" in str(changed) and collector.verify(tmp_path / "changed").ok


def test_a_card_tells_of_a_filter_and_of_no_path(tmp_path):
    a = write(tmp_path / "a")
    collector.describe(a, sources=[{"path": "/home/someone/raw", "format": "d4rl"}])
    data = Dataset(a, widen={"observ": 2}).filter(lambda record: record.id > "e0")
    for _ in range(2):
        collector.convert(data, tmp_path / "b", append=True)
    (entry,) = Dataset(tmp_path / "b").card["sources"]
    assert entry["selection"] == {"filter": "3 of 4 episodes", "widen": {"observ": 2}}
    assert (entry["path"], entry["card"]["sources"][0]["path"]) == ("a", "raw")


def test_a_licence_is_not_claimed_for_episodes_that_have_another(tmp_path):
    folders = {name: write(tmp_path / name, [n]) for n, name in enumerate(["MIT", "GPL", "none"])}
    for name in ("MIT", "GPL"):
        collector.describe(folders[name], license=name)
    for name in ("MIT", "none"):
        collector.convert(folders["GPL"], folders[name], append=True)
        assert "license" not in Dataset(folders[name]).card
    kept = Dataset(folders["MIT"]).card["sources"]
    assert [entry["card"]["license"] for entry in kept] == ["MIT", "GPL"]


def test_a_prune_that_fails_leaves_the_episode_with_its_layer(tmp_path, monkeypatch):
    def refuse(folder, name, data):
        if "_layers" not in folder.path:
            raise collector.StorageError("The disk is full.")
        publish(folder, name, data)

    collector.add_layer(write(tmp_path), "f", times(2))
    publish = collector.storage.local.LocalFolder.publish
    monkeypatch.setattr("collector.storage.local.LocalFolder.publish", refuse)
    with pytest.raises(collector.StorageError):
        collector.prune(tmp_path, ids=["e1"])
    assert len(Dataset(tmp_path, layers=["f"])) == 4
