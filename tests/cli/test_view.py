import json
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from toys import make_episode

import collector
from collector.cli.main import main


def test_view_serves_until_interrupted(tmp_path):
    with collector.Writer(tmp_path) as writer:
        record = writer.write(make_episode())
    with subprocess.Popen(
        [sys.executable, "-m", "collector", "view", tmp_path.as_uri(), "--port", "0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would pass on that interrupts are ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            url = re.match(
                r"Showing 1 episode at (http://127.0.0.1:\d+/)(\?token=\w{48}) ",
                process.stdout.readline(),
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with pytest.raises(urllib.error.HTTPError, match="401"):
                opener.open(f"{url[1]}api/episodes")
            with opener.open(f"{url[1]}api/episodes{url[2]}") as response:
                assert json.load(response)["rows"]["id"] == [record.id]
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
        finally:
            process.kill()


def test_mistakes_are_one_line(tmp_path, capsys):
    assert main(["view", str(tmp_path / "missing")]) == 1
    assert main(["view", str(tmp_path), "--port", "70000"]) == 1
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
    assert main(["view", str(tmp_path / "one"), str(tmp_path / "other"), "--edit"]) == 1
    missing, port, edit = capsys.readouterr().err.splitlines()
    assert "missing" in missing and "65535" in port and "--sidecar" in edit
