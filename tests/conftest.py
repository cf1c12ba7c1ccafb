import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")
    parser.addoption("--note-passed", type=Path, help="list the tests that pass in this file")
    parser.addoption("--except-passed", type=Path, help="leave out the tests in such a list")


def pytest_collection_modifyitems(config, items):
    # Last, since on Python 3.13 a fork of a process that has run Ray crashes.
    items.sort(key=lambda item: item.path.name == "test_ray.py")
    listed = config.getoption("--except-passed")
    passed = set(json.loads(listed.read_text())) if listed else ()

    def is_left_out(item):
        return item.nodeid in passed or (item.get_closest_marker("slow") and not config.option.slow)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_terminal_summary(terminalreporter, config):
    if listed := config.getoption("--note-passed"):
        passed = terminalreporter.stats.get("passed", ())
        listed.write_text(json.dumps([report.nodeid for report in passed]))


def _fail_if_skipped(config, report):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"Skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped(collector.config, (yield))


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party samples and benchmark episodes beside the checkout."""
    if not (SHARED / "samples").is_dir():
        pytest.skip("needs the third-party samples in ../shared, which a bare clone lacks")
    return SHARED


@pytest.fixture
def threaded(monkeypatch):
    """Splits even the smallest conversion to Parquet between two threads, as a large one is."""
    monkeypatch.setattr("collector.exchange.job.SHARE_BYTES", 0)
    monkeypatch.setattr("collector.exchange.job._THREADED_EPISODE_BYTES", 0)
    monkeypatch.setattr("collector.exchange.job.usable_cores", lambda: 2)


@pytest.fixture(params=["npz", "hdf5", "parquet"])
def format(request):
    return request.param
