from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector.schema.records import Part
from collector.view.search import Search


def part(id, total, metadata, seed=None, created=0):
    return Part(id, created, 0, 11, True, 0, total, True, False, seed, None, metadata, None)


NOON = int(datetime(2030, 1, 31, 12).timestamp() * 1e6)
MANY = {f"key{n}": n for n in range(20)}
PARTS = [
    part("aa1", 106.0, {"tasks": ["Pick up the cube", "Drop it"], "bad": True}, 2**60 + 1, NOON),
    part("bb2", 71.7649, {"note": "x" * 5000 + " Straße", "bad": False}, 2**60, NOON + 10**11),
    part("cc3", 1234.4, MANY | {"Policy": "a=b"}),
    part("dd4", float("nan"), {}),
]


@pytest.mark.parametrize(
    "words, expected",
    [
        ("Return>72", [0, 2]),
        ("return==106", [0]),
        ("RETURN = 71.76", [1]),
        ("return=1,234", [2]),
        ("return=nan", [3]),
        ("return>-1 and length<=10 #!=0", [1, 2]),
        ("return<72 or id=cc3", [1, 2]),
        (f"seed={2**60}", [1]),
        ("STRASSE", [1]),
        ("key19=19", [2]),
        ('task="drop it"', [0]),
        ("'up the'", [0]),
        ("“up the", [0]),
        ('"a=b"', [2]),
        ("policy=A=B", [2]),
        ("bad", [0]),
        ("-bad", [1, 2, 3]),
        ("bad=False", [1]),
        ("bad!=true", [1, 2, 3]),
        ("bad=none", [2, 3]),
        ("bb2 terminated", [1]),
        ("recorded=2030-01-31", [0]),
        ("recorded>2030-01-31", [1]),
        ("recorded<2030-01-31T12:01", [0]),
    ],
)
def test_a_filter_as_people_type_it(words, expected):
    assert Search(PARTS).find(words) == (expected, "")


@pytest.mark.parametrize(
    "words, expected, hint",
    [
        (
            "retrun>72 bad",
            [0],
            "retrun>72 is ignored: no episode has 'retrun'. Did you mean return",
        ),
        ("zzz=1", [0, 1, 2, 3], "The names are return, steps"),
        ("return>high", [0, 1, 2, 3], "return is a number"),
        ("return=>5", [0, 1, 2, 3], "compare with"),
        ("return>", [0, 1, 2, 3], "a name and a value"),
        (">5", [0, 1, 2, 3], "a name and a value"),
        ("recorded>today", [0, 1, 2, 3], "2030-01-31"),
        ("terminated sphere", [], "No episode passes sphere."),
        ("aa1 bb2", [], "at once"),
        ("cub", [], "in quotes"),
        ("terminated " * 32 + "bad", [0, 1, 2, 3], "more than 32 words"),
    ],
)
def test_a_filter_that_cannot_work_says_why(words, expected, hint):
    found, said = Search(PARTS).find(words)
    assert found == expected and hint in said


PIECES = [*"<>=!-\"' ,#²", "or", "bad", "return", "recorded", "tasks", "1", "9" * 400, "0001-01-01"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_filter_fails_or_finds_nothing_silently(words):
    found, hint = Search(PARTS).find(words)
    assert found or hint
