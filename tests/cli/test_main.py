import json
import subprocess
import sys

import pytest
from toys import make_episode

from collector import Writer
from collector.cli.main import COMMANDS, main


@pytest.fixture
def folder(tmp_path, format):
    with Writer(tmp_path, format) as writer:
        writer.write(make_episode(5), terminated=True)
        writer.write(make_episode(9, mark=1))
    return str(tmp_path)


def test_info_shows_counts_endings_and_columns(folder, format, capsys):
    assert main(["info", folder]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "episodes 2 steps 12" in text and "1 terminated, 1 unknown" in text
    assert "image uint8 (32, 32, 3)" in text
    assert main(["info", folder, "--json"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (found["episodes"], found["steps"], found["formats"]) == (2, 12, [format])
    assert (found["return"]["max"], found["length"]["mean"]) == (18, 6)
    assert 14 * 3072 <= found["columns"]["image"]["bytes"] < found["bytes"]


def test_verify_exits_by_its_findings(folder, tmp_path, capsys):
    assert main(["verify", folder]) == 0
    assert "2 episodes, 12 steps" in capsys.readouterr().out
    file = next(tmp_path.iterdir())
    file.write_bytes(file.read_bytes()[:100])
    assert main(["verify", folder]) == 1
    assert file.name in capsys.readouterr().out


@pytest.mark.parametrize("command", ["info", "verify", "compact", "replay", "view"])
def test_a_failure_is_one_line(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "nowhere")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "nowhere" in line


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_refuses_no_arguments_in_one_line(command, capsys):
    for words, status in (["--help"], 0), ([], 2):
        with pytest.raises(SystemExit) as caught:
            main([command, *words])
        assert caught.value.code == status
    out, err = capsys.readouterr()
    assert f"collector {command}" in out and len(err.splitlines()) == 1


def test_the_package_runs_as_a_module(tmp_path):
    command = [sys.executable, "-m", "collector", "info", str(tmp_path), "--json"]
    assert json.loads(subprocess.check_output(command))["episodes"] == 0
