"""Importers that other packages add."""

import re
import sys
from pathlib import Path

import pytest

import collector
from collector.sources import registry

PAGE = Path(__file__).parents[2] / "docs/reference/importers.md"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "my_package.py").write_text(source)
        (info := tmp_path / "my_package-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(
            "[collector.importers]\ndrives = my_package:DRIVES\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.chdir(tmp_path)
        registry.importers.cache_clear()

    yield install
    sys.modules.pop("my_package", None)
    registry.importers.cache_clear()


@pytest.mark.parametrize("stated", [None, "Drives"])
def test_the_manuals_importer_converts_through_its_entry_point(install, stated):
    install(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1])
    Path("two.drives").write_text('{"speed": [1, 2], "pedal": [3, 4]}\n' * 2)
    report = collector.convert("two.drives", "out", source_format=stated)
    assert (report.sources[0].format, report.episodes) == ("drives", 2)
    assert collector.Dataset("out")[1]["action"].tolist() == [0, 3, 4]
    in_place = collector.Dataset("two.drives", source_format=stated)
    assert in_place.records == collector.Dataset("out").records
    assert in_place[1]["action"].tolist() == [0, 3, 4]


def test_the_user_overrides_the_manuals_importer(install):
    install(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1])
    Path("one.drives").write_text('{"speed": [1, 2], "pedal": [3, 4]}')
    mapping = {"action": "action,speed", "velocity": "speed"}
    collector.convert("one.drives", "out", alignment="into-no-reset", mapping=mapping)
    episode = collector.Dataset("out")[0]
    assert episode["action"].tolist() == [[0, 0], [3, 1], [4, 2]]
    assert episode["velocity"].tolist() == [1, 1, 2]


WITHOUT_ALIGN = """
import numpy as np
from collector.importers import *

class Drives(Source):
    def episodes(self, start=0, stop=None):
        yield Episode(dict(speed=np.arange(3), action=np.arange(3), reward=np.zeros(3)), 0, "it")

DRIVES = Importer("drives", lambda _: True, lambda path, _: Drives(path, "drives", SHIFTS["{}"]))
"""


def test_an_importer_that_takes_rows_as_they_are_is_overridden(install):
    install(WITHOUT_ALIGN.format("into"))
    collector.convert(".", "out", alignment="from")
    assert collector.Dataset("out")[0]["action"].tolist() == [0, 0, 1, 2]


def test_rows_that_an_importer_shifted_itself_are_not_shifted_again(install):
    install(WITHOUT_ALIGN.format("from"))
    with pytest.raises(
        collector.ConversionError, match="without calling collector.importers.align"
    ):
        collector.convert(".", "out", alignment="from")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise RuntimeError('broken')", "my_package:DRIVES .* raised RuntimeError"),
        ("DRIVES = 3", "must be a collector.importers.Importer"),
        ("from collector.importers import *; DRIVES = Importer('D4RL', id, id)", "Two importers"),
    ],
)
def test_a_faulty_entry_point_is_named(install, source, message):
    install(source)
    Path("any.csv").touch()
    with pytest.raises(collector.UsageError, match=message):
        collector.convert("any.csv", "out")
