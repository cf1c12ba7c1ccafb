"""What a command's error advises can be typed, and then works."""

import re
import shlex

import numpy as np
import pytest

import collector
from collector.cli.advice import with_flags
from collector.cli.main import main


def write(folder, **columns):
    with collector.Writer(folder, "parquet") as writer:
        writer.write({"action": np.zeros(3), "reward": np.zeros(3), **columns})
    return str(folder)


def refusal(capsys, *words):
    assert main(words) == 1
    message = capsys.readouterr().err
    assert not re.search(r"Dataset|[ (][a-z_]+=(True|[\s.,)({'\"])", message), message
    return message


def test_columns_that_disagree_name_a_conversion_that_mends_them(tmp_path, capsys):
    a = write(tmp_path / "a", image=np.zeros((3, 8, 8, 3), np.uint8))
    b = write(tmp_path / "b", image=np.zeros((3, 16, 16, 3), np.uint8))
    advice = re.search(r"`collector (convert --resize [^`]*)`", refusal(capsys, "info", a, b))[1]
    assert main([*shlex.split(advice), a, b, str(tmp_path / "c")]) == 0
    assert main(["info", str(tmp_path / "c")]) == 0


@pytest.mark.parametrize("command, targets", [("convert", "c"), ("split", "cd")])
def test_other_rates_name_the_flag(tmp_path, capsys, command, targets):
    sources = [write(tmp_path / name, observ=np.zeros(3)) for name in "ab"]
    for source, fps in zip(sources, (10, 30), strict=True):
        collector.describe(source, fps=fps)
    words = [command, *sources, *(str(tmp_path / name) for name in targets)]
    assert "pass --mixed-fps." in refusal(capsys, *words)
    assert main([*words, "--mixed-fps"]) == main(["info", *sources]) == 0


def test_a_split_names_its_flags(tmp_path, capsys):
    words = ["split", write(tmp_path / "a", observ=np.zeros(3)), f"{tmp_path}/b", f"{tmp_path}/c"]
    assert "--count 5 asks for more" in refusal(capsys, *words, "--count", "5")
    assert "--by task is missing" in refusal(capsys, *words, "--by", "task")


@pytest.mark.parametrize(
    "message, shown",
    [
        ("Add with --append (append=True).", "Add with --append."),
        ('Use --format parquet (format="parquet"), or not.', "Use --format parquet, or not."),
        ("Name it with sidecar= (--sidecar), then.", "Name it with --sidecar, then."),
        ("Choose with dtypes={'a b': 'float32'}", "Choose with --dtype 'a b=float32'"),
        ("Pass one_hot=False.", "Pass --no-one-hot."),
        (
            "/data/format='x'/a is bad=true: --map step=.",
            "/data/format='x'/a is bad=true: --map step=.",
        ),
    ],
)
def test_arguments_become_flags_and_other_text_stays(message, shown):
    assert with_flags(message, ["--dtype", "--no-one-hot", "--format"]) == shown
