"""The code in the manual and in the notebooks runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from collector.cli.main import parser_for

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MISSING = re.compile(r"(ModuleNotFoundError|MissingDependencyError)\b.*")


def skip_if_an_extra_is_missing(error):
    if missing := MISSING.search(error):
        pytest.skip(missing.group())


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name_of
)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode:
        skip_if_an_extra_is_missing(done.stderr)
    assert done.returncode == 0, done.stderr


def test_each_command_in_the_manual_is_understood():
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)).splitlines()
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("collector ")
    ]
    assert len(commands) > 20
    for words in commands:
        assert parser_for(words)[0].parse_args(words).command == words[0]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    try:
        nbclient.execute(notebook, cwd=str(path.parent), timeout=600, kernel_name="python3")
    except nbclient.exceptions.CellExecutionError as error:
        skip_if_an_extra_is_missing(f"{error.ename}: {error.evalue}")
        raise
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
