"""The viewer's filter and `where=` choose the same episodes."""

import numpy as np
import pytest

import collector
from collector.cli.main import main
from collector.dataset.dataset import view_of
from collector.view.search import Search

KEYS = ("ckpt", "started", "success", "bad", "task", "seed", "ver", "run")
VALUES = [
    ("020000", "2026-03-01T09:00", False, True, "stack cubes", 70, "1.10", "run9"),
    ("060000", "2026-03-02T00:00:00", True, 1, "pick up the badge", 71, "1.1", "run10"),
    ("080000", "2026-03-02 23:59:59.5+02:00", "False", False, "open or close", None, 1.1, "run2"),
    ("100000", "2026-03-03", "True", None, "stack", None, None, None),
]
IDS = ["3fa9c0", "e1", "e2", "bad0e3"]
MORE = [{"my key": "a=b c"}, {"steps": "many"}, {"keep": [[0, 2]]}, {"labels": ["red", "wet"]}]


def write(path):
    with collector.Writer(path, "parquet") as writer:
        for n, values in enumerate(VALUES):
            rows = np.arange(n + 2.0)
            metadata = {k: v for k, v in zip(KEYS, values, strict=True) if v is not None} | MORE[n]
            episode = {"observ": rows, "action": rows, "reward": rows}
            ending = {"terminated": n < 2, "truncated": n >= 2}
            writer.write(episode, id=IDS[n], seed=n, metadata=metadata, **ending)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("language"))


def pruned(folder, where):
    return [IDS.index(r.id) for r in collector.prune(folder, where=where, dry_run=True).deleted]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("ckpt>50000", [1, 2, 3]),
        ("ckpt=20000", [0]),
        ("ckpt<=060000", [0, 1]),
        ("started<=2026-03-02", [0, 1, 2]),
        ("started=2026-03-02", [1, 2]),
        ("started>2026-3-2", [3]),
        ('started<"2026-03-02 22:00Z"', [0, 1, 2]),
        ("success>0", [1, 3]),
        ("success=0", [0, 2]),
        ("success", [1, 3]),
        ("bad", [0, 1]),
        ("-bad", [2, 3]),
        ("bad=true", [0, 1]),
        ("bad!=true", [2, 3]),
        ("bad=none", [3]),
        ("seed=71", [1]),
        ("record.seed>=2", [2, 3]),
        ("steps=many", [1]),
        ("record.steps<2 or length=4", [0, 3]),
        ("ver=1.10", [0, 2]),
        ("ver=1.1", [1, 2]),
        ("run>run2", [0, 1]),
        ("return>2 and truncated -success", [2]),
        ("recorded>2020-01-01 id!=e1", [0, 2, 3]),
        ("labels=wet", [3]),
        ('"up the bad"', [1]),
        ('"3fa9"', [0]),
        ("task=stack truncated", [3]),
        # A single comparison needs no quotes.
        ("task=stack cubes", [0]),
        ("task != open or close", [0, 1, 3]),
        ("task=close the door", []),
        ("my key=a=b c", [0]),
        ("keep=[[0, 2]]", [2]),
    ],
)
def test_the_filter_and_where_agree(folder, tmp_path, text, expected):
    parts = list(view_of(collector.Dataset(folder)).index.parts())
    assert Search(parts).find(text)[0] == expected
    assert pruned(folder, text) == expected
    assert collector.convert(folder, tmp_path, where=text, dry_run=True).episodes == len(expected)


def test_a_word_is_no_part_of_another_also_before_anything_is_tagged(folder):
    parts = view_of(collector.Dataset(folder)).index.parts()
    search = Search([part._replace(metadata={"task": part.metadata["task"]}) for part in parts])
    found = {
        word: search.find(word)[0] for word in ["bad", "badge", "bad0", "bad=true", "bad=none"]
    }
    assert found == {"bad": [], "badge": [1], "bad0": [3], "bad=true": [], "bad=none": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    "text, said",
    [
        ("bda", "Did you mean bad"),
        ("bad!=true termnated", "no episode has the key 'termnated'"),
        ("task!=stack termnated", "in quotes"),
        ("bad!=true retrun>3", "Did you mean return"),
        ("started>today", "started is a date"),
        ("return!=high", "return is a number"),
        ("ending!=termnated", "an ending is one of"),
        ("index>1", "no episode has the key 'index'"),
        ("or", "write a condition"),
        ("return=>3", "compare with"),
    ],
)
def test_where_refuses_what_cannot_work(folder, text, said):
    with pytest.raises(collector.UsageError, match=said):
        pruned(folder, text)


def test_a_dict_holds_values_and_no_language(folder):
    assert pruned(folder, {"task": "open or close"}) == [2]
    assert pruned(folder, {"my key": "a=b c", "bad": True}) == [0]
    assert pruned(folder, {"no such key": 'a" or bad="true'}) == []


def test_the_fields_of_an_import_are_compared_too(tmp_path):
    rows = ["episode,observation,action,reward,terminated"]
    rows += [f"{n},{n + t},1,{n},{t == 2}" for n in range(3) for t in range(3)]
    (tmp_path / "log.csv").write_text("\n".join(rows))
    command = ["convert", str(tmp_path / "log.csv"), str(tmp_path / "out"), "--alignment", "from"]
    assert (
        main([*command, "--where", "return>0 terminated recorded=none", "--where", "steps>1"]) == 0
    )
    returns = [record.total_reward for record in collector.Dataset(tmp_path / "out").records]
    assert len(returns) == 2 and min(returns) > 0
