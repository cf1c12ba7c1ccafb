"""Tables of steps, as programs, people and spreadsheets save them."""

import gzip
import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import collector
from collector import ConversionError
from collector.cli.main import main
from collector.sources.table import text

CSV = """\
episode,step,obs_0,obs_1,action,reward,terminated,truncated,task
0,0,0.5,1.25,1,1.5,False,False,push
0,1,0.75,-2.5,0,0.0,False,False,push
0,2,1234.5,3.0,1,2.0,True,False,push
1,0,0.125,1.0,1,0.5,False,False,café
1,1,0.25,2.0,2,1.0,False,True,café
"""
HEADER, *LINES = CSV.splitlines()
COLUMNS = {
    "episode": [0, 0, 0, 1, 1],
    "obs": [[0.5, 1.25], [0.75, -2.5], [1234.5, 3.0], [0.125, 1.0], [0.25, 2.0]],
    "action": [1, 0, 1, 1, 2],
    "reward": [1.5, 0.0, 2.0, 0.5, 1.0],
    "terminated": [False, False, True, False, False],
    "truncated": [False, False, False, False, True],
    "task": ["push"] * 3 + ["café"] * 2,
}
RECORDS = pa.table(COLUMNS).to_pylist()
SEMICOLONS = CSV.replace(",", ";")


def read(tmp_path, content, name="steps.csv", alignment="from", **options):
    source = tmp_path / name
    if content is not None:
        source.write_bytes(content.encode() if isinstance(content, str) else content)
    report = collector.convert(source, tmp_path / "out", "hdf5", alignment=alignment, **options)
    return collector.Dataset(tmp_path / "out"), report


def check(data):
    first, second = data
    assert first["observ"].tolist() == [*COLUMNS["obs"][:3], COLUMNS["obs"][2]]
    assert (first["action"].tolist(), second["action"].tolist()) == ([0, 1, 0, 1], [0, 1, 2])
    assert first["action"].dtype == np.int64
    assert (first["reward"].tolist(), second["reward"].tolist()) == ([0, 1.5, 0, 2], [0, 0.5, 1])
    assert second["info/task"].tolist() == ["café", "café", ""]
    assert [(r.terminated, r.truncated) for r in data.records] == [(True, False), (False, True)]


def as_lines(*lines):
    return "\n".join([HEADER, *lines])


def with_vectors(spell):
    names = [name for name in COLUMNS if name != "obs"]
    rows = [[f'"{spell(r["obs"])}"', *(str(r[name]) for name in names)] for r in RECORDS]
    return "\n".join(",".join(row) for row in [["obs", *names], *rows])


SPELLINGS = {
    "plain": CSV,
    "crlf and bom": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "utf-16, big end first": ("\ufeff" + CSV).encode("utf-16-be"),
    "accents apart": CSV.replace("é", "e\u0301"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "decimal comma": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands": CSV.replace("1234.5", '"1,234.5"'),
    "minus sign": CSV.replace("-", "\u2212"),
    "title": "Run 7, seed 3\n\nExported by,me\n" + CSV,
    "padded title": "Run 7,,,,,,,,\n,,,,,,,,\n" + CSV + ",,,,,,,,\n",
    "comments": "# seed=3\n" + as_lines(*LINES[:2], "", "# resumed", HEADER, *LINES[2:]),
    "headers as words": CSV.replace(
        HEADER, HEADER.title().replace("Task", "task").replace("_", " ").replace(",", " , ")
    ),
    "spaces": CSV.replace(",", ", "),
    "savetxt": "# " + CSV.replace(",", " "),
    "trailing separator": CSV.replace("\n", ",\n"),
    "pandas index": "\n".join([f",{HEADER}", *(f"{i},{line}" for i, line in enumerate(LINES))]),
    "flags as numbers": CSV.replace("True", "1.0").replace("False", "0"),
    "interleaved": as_lines(*(LINES[i] for i in (0, 3, 1, 4, 2))),
    "shuffled": as_lines(*(LINES[i] for i in (2, 4, 0, 3, 1))),
    "python lists": with_vectors(str),
    "numpy prints": with_vectors(lambda row: f"[{row[0]}\n {row[1]}]"),
    "numpy reprs": with_vectors(lambda row: repr(np.array(row, np.float32))),
    "numpy scalars": with_vectors(lambda row: [np.float64(value) for value in row]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, spelling):
    check(read(tmp_path, SPELLINGS[spelling])[0])


@pytest.mark.parametrize("name", ["steps.csv", "steps.jsonl", "steps.csv.gz"])
@pytest.mark.parametrize(
    ("encoding", "task"),
    [
        ("windows-1252", "café à 5 €"),
        ("cp1251", "возьми кубик"),
        ("windows-1250", "zvedni kostku, Łódź"),
        ("shift_jis", "箱を持ち上げる"),
        ("gbk", "拿起方块"),
        ("cp850", "Würfel"),  # a name that only Python knows
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding, task):
    line = json.dumps({"ep": 0, "obs": 1, "action": 2, "task": task}, ensure_ascii=False)
    content = (line if "json" in name else f'ep,obs,action,task\n0,1,2,"{task}"').encode(encoding)
    content = gzip.compress(content) if "gz" in name else content
    with pytest.raises(ConversionError, match=f"{name}, line . is not utf-8.*--encoding"):
        read(tmp_path, content, name)
    assert read(tmp_path, content, name, encoding=encoding)[0][0]["info/task"][0] == task


def test_the_flag_applies_to_a_folders_files_and_yields_to_a_byte_order_mark(tmp_path):
    (tmp_path / "logs").mkdir()
    for number, encoding in enumerate(["cp1251", "utf-8-sig", "utf-16"]):
        content = f"ep,obs,action,task\n{number},1,2,кубик".encode(encoding)
        (tmp_path / f"logs/{number}.csv").write_bytes(content)
    paths = [str(tmp_path / "logs"), str(tmp_path / "out")]
    assert main(["convert", *paths, "--alignment", "from", "--encoding", "windows-1251"]) == 0
    assert [episode["info/task"][0] for episode in collector.Dataset(paths[1])] == ["кубик"] * 3


def test_utf_16_without_a_mark_is_read_as_its_error_advises(tmp_path):
    check(read(tmp_path, CSV.encode("utf-16-le"), encoding="utf-16le")[0])


@pytest.mark.parametrize("encoding", ["klingon", "hex", "", 8])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(collector.UsageError, match="--encoding.*must name a text encoding"):
        read(tmp_path, CSV, encoding=encoding)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_characters_and_line_endings_may_span_reads(tmp_path, monkeypatch, size):
    monkeypatch.setattr(text, "_READ_BYTES", size)
    content = (CSV + "# the end").replace("\n", "\r\n").encode("utf-8-sig")
    data, report = read(tmp_path, content)
    check(data)
    assert report.notes[0].endswith("line 7.")
    records = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    check(read(tmp_path / "out", records, "steps.jsonl")[0])
    with pytest.raises(ConversionError, match="line 5 is not utf-8"):
        read(tmp_path / "out/out", CSV.encode("cp1252"))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv.gz", "parquet", "feather", "npz", "h5", ""])
def test_every_container_gives_the_same_episodes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text, "_BATCH_CHARACTERS", 50)
    path = tmp_path / f"steps.{kind}"
    if kind == "jsonl":
        path.write_text("// exported\n" + "\n\n".join(map(json.dumps, RECORDS)))
    elif kind == "json":
        path.write_text(json.dumps(RECORDS, indent=2))
    elif kind == "csv.gz":
        path.write_bytes(gzip.compress(CSV.encode()))
    elif kind == "parquet":
        pq.write_table(pa.table(COLUMNS), path, row_group_size=2)
    elif kind == "feather":
        with pa.ipc.new_file(path, pa.table(COLUMNS).schema) as file:
            file.write_table(pa.table(COLUMNS))
    elif kind == "npz":
        np.savez(path, **COLUMNS, seed=3)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(COLUMNS)
    else:  # one table in parts, with an episode across two of them
        path.mkdir()
        pq.write_table(pa.table(COLUMNS)[:2], path / "part-9.parquet")
        pq.write_table(pa.table(COLUMNS)[2:], path / "part-10.parquet")
    check(read(tmp_path, None, path.name)[0])


@pytest.mark.parametrize(
    ("alignment", "rows", "real"),
    [
        ("into", ["0,,", "1,1,10", "2,2,20"], [True] * 3),
        ("mixed", ["0,1,", "1,2,10", "2,,20"], [True] * 3),
        ("from-final", ["0,1,10", "1,2,20", "2,,"], [True] * 3),
        ("from", ["0,1,10", "1,2,20"], [True, True, False]),
        ("into-no-reset", ["1,1,10", "2,2,20"], [False, True, True]),
    ],
)
def test_each_alignment_gives_the_canonical_rows(tmp_path, alignment, rows, real):
    content = "\n".join(["ep,obs,action,reward", *(f"{e},{row}" for e in "ab" for row in rows)])
    data, _ = read(tmp_path, content, alignment=alignment)
    assert len(data) == 2
    for episode in data:
        assert episode["action"].tolist() == [0, 1, 2] and episode["action"].dtype == np.int64
        assert episode["reward"].tolist() == [0, 10, 20]
        assert episode.get("has_observation", np.ones(3, bool)).tolist() == real
        assert episode["observ"][real].tolist() == np.arange(3)[real].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("0.75", "#DIV/0!"), "line 3, column 'obs_0': '#DIV/0!' is not a number"),
        (CSV.replace("-2.5", "(2.5)"), "line 3, column 'obs_1'"),
        (CSV.replace("1,1.5,", ",1.5,"), "'action' is empty in step 1"),
        (CSV + "2,0,0.5", "line 7 has 3 fields"),
        (CSV + "Total,,,,,5.0,,,\n", "row 6"),
        (as_lines(LINES[0], *LINES[2:]), "row 2: 'step' does not follow.*--map step="),
        (as_lines(*LINES, LINES[4]), "row 6 repeats a 'step'"),
        (CSV.replace("1.5,False", "1.5,True"), "row 1: 'terminated' is set.*--boundaries flags"),
        (CSV.replace("task", "reward"), "two columns named 'reward'"),
        (CSV.replace("task", "act"), "both 'action' and 'act'.*--map action="),
        (CSV.replace("action", "u"), "--map action=COLUMN"),
        ("obs,action\n1,2\n3,4\n", "where episodes end.*--boundaries files"),
        ("ep;obs;action\n0;1,234;2\n0;2,345;1\n", "'1,234'.*--decimal"),
        ("ep,env,obs,action\n0,0,1,2\n0,1,3,4\n", "--map episode=env,ep"),
        (with_vectors(lambda row: "[1. 2. ... 9.]"), "shortened"),
        (with_vectors(lambda row: row[: 1 + (row[0] > 0.6)]), r"line 3.*shape \(2,\)"),
        ("\n".join(LINES), "needs a row of column names"),
        ("", "has no table"),
        (CSV.encode("cp1252"), "line 5 is not utf-8 text.*--encoding"),
        (CSV.encode()[:-2], "line 6 is not utf-8 text"),
        (CSV.replace("é", "e").encode("utf-16-le"), "line 1 holds NUL.*--encoding.*utf-16le"),
        (CSV.replace("0.75", "0.7\x005"), "line 3 holds NUL"),
    ],
)
def test_what_is_wrong_or_ambiguous_stops_before_anything_is_written(tmp_path, content, message):
    with pytest.raises(ConversionError, match=re.compile(f"steps.csv.*{message}", re.S)):
        read(tmp_path, content)
    assert not (tmp_path / "out").exists()


def test_an_alignment_is_never_guessed(tmp_path):
    with pytest.raises(ConversionError, match="--alignment"):
        read(tmp_path, CSV, alignment=None)


def test_a_cut_off_json_line_is_named(tmp_path):
    with pytest.raises(ConversionError, match="line 5 is not JSON"):
        read(tmp_path, "\n".join(map(json.dumps, RECORDS))[:-9], "steps.jsonl")


def test_a_mapping_names_parts_and_the_rest_is_reported(tmp_path):
    content = "run,x,y,u1,u2,r,end,note\n7,1,2,3,4,5,0,#REF!\n7,6,7,8,9,10,1,2\n"
    mapping = {
        "episode": "run",
        "position": ["y", "x"],
        "action": "u*",
        "reward": "r",
        "done": "end",
    }
    data, report = read(tmp_path, content, mapping=mapping, dtypes={"position": "float32"})
    assert data[0]["position"].tolist() == [[2, 1], [7, 6], [7, 6]]
    assert data[0]["position"].dtype == np.float32
    assert data[0]["action"].tolist() == [[0, 0], [3, 4], [8, 9]]
    assert data.records[0].terminated is None
    assert "Not carried (not in the mapping): note." in report.notes


def test_next_observations_give_the_final_one_and_the_boundaries(tmp_path):
    rows = [(0, 1), (1, 2), (5, 6)]
    lines = [{"obs": {"x": a}, "action": 1, "next_obs": {"x": b}} for a, b in rows]
    data, _ = read(tmp_path, "\n".join(map(json.dumps, lines)), "steps.jsonl")
    assert [episode["x"].tolist() for episode in data] == [[0, 1, 2], [5, 6]]
    assert "has_observation" not in data.schema


def test_parallel_environments_are_pulled_apart(tmp_path):
    content = "env,obs,action,done\n0,0,1,0\n1,10,1,1\n0,1,1,1\n1,20,1,0\n"
    data, _ = read(tmp_path, content, mapping={"episode": "env"}, boundaries="flags")
    assert [episode["observ"][:-1].tolist() for episode in data] == [[0, 1], [10], [20]]
    assert [record.terminated for record in data.records] == [None, None, False]


def test_an_empty_observation_is_nan_and_that_is_said(tmp_path):
    data, report = read(tmp_path, CSV.replace("0.75", ""))
    assert np.isnan(data[0]["observ"][1, 0]) and data[0]["observ"][1, 1] == -2.5
    assert any("NaN" in note for note in report.notes)


def test_large_integers_and_a_late_float_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BATCH_CHARACTERS", 1)
    data, _ = read(tmp_path, f"ep,a,b,action\n0,{2**53 + 1},1,0\n0,1,1.5,0\n")
    assert data[0]["a"].tolist() == [2**53 + 1, 1, 1] and data[0]["b"].tolist() == [1, 1.5, 1.5]


def test_columns_may_be_named_by_numbers(tmp_path):
    data, _ = read(tmp_path, ",0,1,action,done\n0,1.5,2.5,3,1\n", mapping={"observ": "[0-9]"})
    assert data[0]["observ"][0].tolist() == [1.5, 2.5]


def test_a_stated_decimal_sign_decides(tmp_path):
    data, _ = read(tmp_path, "ep;obs;action\n0;1,234;2\n", decimal=",")
    assert data[0]["observ"][0] == 1.234


def test_files_with_one_more_observation_than_actions(tmp_path):
    (tmp_path / "episodes").mkdir()
    for e in range(5):
        np.savez(tmp_path / f"episodes/{e}.npz", obs=[e, e + 1, e + 2], actions=[1, 2])
    with pytest.raises(ConversionError, match="--alignment from-final"):
        read(tmp_path, None, "episodes")
    data, _ = read(tmp_path, None, "episodes", alignment="from-final")
    assert [episode["observ"].tolist() for episode in data][3:] == [[3, 4, 5], [4, 5, 6]]
    assert data[4]["action"].tolist() == [0, 1, 2]


def test_parquet_nulls_are_fillers_only_where_the_alignment_has_one(tmp_path):
    columns = {"ep": [0, 0], "obs": [1.0, 2.0], "action": [None, [3, 4]], "reward": [None, 1.0]}
    pq.write_table(pa.table(columns), tmp_path / "steps.parquet")
    with pytest.raises(ConversionError, match="'action' is empty"):
        read(tmp_path, None, "steps.parquet")
    data, _ = read(tmp_path, None, "steps.parquet", alignment="into")
    assert data[0]["action"].tolist() == [[0, 0], [3, 4]]


def steps_text(header, row, rows=30):
    return "\n".join([header, *map(row, range(rows))]) + "\n"


@pytest.mark.parametrize("marked", [range(10, 20), range(10), range(30)])
@pytest.mark.parametrize("task", ["#2 cube", '"//nas/b"', "# of cubes"])
def test_a_step_that_starts_like_a_comment_is_kept(tmp_path, task, marked):
    content = steps_text(
        "task,ep,obs,action", lambda i: f"{task if i in marked else 'ball'},{i // 10},{i},1"
    )
    data, report = read(tmp_path, content)
    tasks = [text for episode in data for text in episode["info/task"][:-1]]
    assert tasks == [task.strip('"') if i in marked else "ball" for i in range(30)]
    assert any(
        f"not as comments, since they fit the columns: {len(marked)} l" in n for n in report.notes
    )


def test_a_spreadsheets_error_in_the_first_column_is_a_value(tmp_path):
    content = steps_text("obs,ep,action", lambda i: f"{'#N/A' if i == 4 else i + 0.5},0,1")
    data, report = read(tmp_path, content)
    assert report.steps == 30 and np.isnan(data[0]["observ"][4])
    with pytest.raises(ConversionError, match="line 6, column 'obs': '#REF!'"):
        read(tmp_path / "out", content.replace("#N/A", "#REF!"))


@pytest.mark.parametrize(
    "comment",
    [
        "# resumed",
        '"# resumed, at 3",,,,,,,,',
        "#" + LINES[1],
        "// a, b, c, d, e, f, g, h, i",
        '# he said, "stop',
    ],
)
def test_comments_and_repeated_headers_are_counted(tmp_path, comment):
    content = "Run 7\n" + as_lines(*LINES[:2], comment, HEADER, *LINES[2:4], comment, LINES[4])
    data, report = read(tmp_path, content)
    check(data)
    where = f"the first at {tmp_path}/steps.csv, line"
    assert report.notes[:3] == [
        f"Not carried (above the column names): 1 line, {where} 1.",
        f"Not carried (comments): 2 lines, {where} 5.",
        f"Not carried (the column names again): 1 line, {where} 6.",
    ]


@pytest.mark.parametrize(
    "notes",
    [{12: '"big one'}, {12: '"big', 20: '"small'}, {12: '"', 13: '"'}, {12: '"a', 29: '"b"'}],
)
def test_a_quote_that_would_swallow_steps_is_refused_with_its_line(tmp_path, notes):
    content = steps_text("ep,obs,action,note", lambda i: f"0,{i},1,{notes.get(i, 'ok')}")
    with pytest.raises(ConversionError, match="steps.csv, line 14 opens a quote"):
        read(tmp_path, content)


@pytest.mark.parametrize("note", ["a, b, c, d\nand more", "#1\n# 2", 'a "5"\n\nb'])
def test_text_of_several_lines_is_one_cell(tmp_path, note):
    quoted = note.replace('"', '""')
    data, _ = read(tmp_path, steps_text("note,ep,obs,action", lambda i: f'"{quoted}",0,{i},1', 3))
    assert data[0]["info/note"].tolist() == [note] * 3 + [""]


def test_comments_between_json_records_are_counted(tmp_path):
    lines = [json.dumps(record) for record in RECORDS]
    content = "\n".join([*lines[:2], f"# {lines[0]}", *lines[2:], "// the end"])
    data, report = read(tmp_path, content, "steps.jsonl")
    check(data)
    assert re.fullmatch(r"Not carried \(comments\): 2 lines, .*line 3\.", report.notes[0])


def test_what_a_folder_holds_beside_its_table_is_named(tmp_path):
    (tmp_path / "logs/old").mkdir(parents=True)
    videos = [f"{number}.mp4" for number in range(14)]
    for name in ("a.csv", "a.json", "_b.csv", "c.jsonl", "plot.png", ".DS_Store", *videos):
        (tmp_path / "logs" / name).write_text(CSV)
    _, report = read(tmp_path, None, "logs")
    unread = [f"{', '.join(videos[:12])} and 2 more", "_b.csv", "a.json", "c.jsonl", "plot.png"]
    assert report.notes[:6] == [
        *(f"Not carried (files that were not read): {names}." for names in unread),
        "Not carried (subfolders, which are not searched): old.",
    ]
