"""Promises of the package as a whole."""

import ast
import functools
import importlib
import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import collector

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".envs", ".samplers", ".transforms", ".torch", ".ray", ".importers"]
#: Not to be imported, but public results hold them.
RETURNED = [
    "check.alignment.by_statistics.Alignment",
    "check.quarantine.Quarantined",
    "dataset.statistics.ColumnStatistics",
    "check.verify.Problem",
    "exchange.report.SourceReport",
    "run.replay.Difference",
]
MANUAL = [ROOT / "README.md", *set(ROOT.glob("docs/**/*.md")) - {ROOT / "docs/architecture.md"}]
#: Members of other libraries that have no public counterpart, and those that Python documents.
FOREIGN_MEMBERS = {
    *("_asdict", "_replace", "_fields", "_make", "_getframe", "_current_frames", "_exit"),
    *("_platform_make_current", "_free_rendering_contexts"),  # dm_control
    "_get_viewer",  # Gymnasium's MuJoCo renderer
    "_ActionsContainer",  # argparse's type for a parser or a group of its arguments
}


@functools.cache
def words_in_the_manuals_code():
    text = "".join(page.read_text("utf-8") for page in MANUAL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<class '([\w.]+)'>|<[^<>]*>", lambda match: match.group(1) or "...", text)


def describe(name, value):
    """One line for each public name, with those members of a class that the manual shows."""
    if not inspect.isclass(value):
        yield name + (parameters(value) if inspect.isfunction(value) else "")
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("collector")]
        members = {key: item for base in reversed(ours) for key, item in vars(base).items()}
        built = "__init__" in members and not getattr(value, "_is_protocol", False)
        built &= value is not collector.Collection  # Only `collect` makes one.
        yield name + (parameters(value.__init__) if built else "")
        for key, item in sorted(members.items()):
            if not key.startswith("_") and key in words_in_the_manuals_code():
                yield f"{name}.{key}" + (parameters(item) if inspect.isfunction(item) else "")


def public_api():
    for suffix in MODULES:
        module = importlib.import_module(f"collector{suffix}")
        for name in sorted(module.__all__):
            yield from describe(f"collector{suffix}.{name}", getattr(module, name))
    for module, name in (path.rsplit(".", 1) for path in RETURNED):
        yield from describe(name, getattr(importlib.import_module(f"collector.{module}"), name))


def test_the_public_api_is_the_pinned_one():
    """After adding to it, run this file to pin it again. Nothing pinned may change or go."""
    pytest.importorskip("torch")
    pytest.importorskip("ray")
    assert list(public_api()) == PINNED.read_text().splitlines()


def is_package(module):
    return ROOT.joinpath(*module.split(".")).is_dir()


def foreign_private_members(source):
    """Private names that a module imports, or uses on another object without defining them."""
    defined, used = set(FOREIGN_MEMBERS), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom) and not is_package(node.module):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            is_self = ast.unparse(node.value) in ("self", "cls", "super()")
            (defined if is_self else used).add(node.attr)
    return {name for name in used - defined if re.fullmatch("_[^_].*", name)}


def test_no_module_uses_the_private_members_of_another():
    assert foreign_private_members("loader._cursor") == {"_cursor"}
    found = {
        file.relative_to(ROOT).as_posix(): foreign_private_members(file.read_text("utf-8"))
        for file in ROOT.glob("collector/**/*.py")
    }
    assert not {file: names for file, names in found.items() if names}


def test_every_error_is_a_collector_error():
    errors = [getattr(collector, name) for name in collector.__all__ if name.endswith("Error")]
    assert len(errors) > 5 and all(issubclass(e, collector.CollectorError) for e in errors)


def test_importing_loads_no_heavy_package():
    script = "import sys, collector, collector.envs, collector.transforms; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"h5py", "pyarrow", "torch", "dm_control", "ray", "jax", "av", "s3fs"}


def test_the_sample_dataset_is_sound_and_small():
    assert collector.verify(ROOT / "data/sample").episodes == 3
    assert collector.verify(ROOT / "data/sample").ok
    assert sum(file.stat().st_size for file in (ROOT / "data/sample").iterdir()) < 2_000_000


def test_a_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    shutil.copytree(ROOT / "collector", tmp_path / "collector", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {f.relative_to(tmp_path).as_posix() for f in tmp_path.glob("collector/**/*.*")}
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {n for n in zipfile.ZipFile(wheel).namelist() if "dist-info" not in n} == expected


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
