"""A server that says when to come back."""

import threading
import time
import types
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3_server
from hub_server import REPO
from toys import make_episode

import collector
from collector.storage import retries
from collector.storage.locate import locate
from collector.storage.pool import Pool

pytest_plugins = ["hub_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore::collector.CollectorWarning")
URL = f"hf://datasets/{REPO}"
SPENT = 429, {"RateLimit": '"resolvers";r=0;t=200'}


@pytest.fixture
def slept(monkeypatch):
    """Sleeping only moves the clock."""
    pauses = []
    clock = types.SimpleNamespace(**vars(time))
    clock.sleep, clock.monotonic = pauses.append, lambda: time.monotonic() + sum(pauses)
    monkeypatch.setattr(retries, "time", clock)
    return pauses


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"retry-after": "fri, 01 jan 2100 00:02:00 gmt", "Date": "1 Jan 2100 00:00:30 GMT"}, 90),
        ({"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=499;t=55'}, 0),
        ({"RateLimit": '"day"; r=9; t=9000, "minute"; t=40; r=0', "Retry-After": "7"}, 40),
        *(({"Retry-After": text, "RateLimit": text}, 0) for text in ["", "soon", "-5", "nan", "²"]),
    ],
)
def test_the_wait_is_read_from_either_header(headers, seconds):
    assert retries.asked_wait(headers) == seconds


def test_a_reader_waits_as_told_and_still_outlasts_a_short_outage(hub, slept):
    hub.files["file"] = b"abc"
    hub.statuses += [503, 503, SPENT, SPENT, 503, 503, 503]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert locate(URL, hub.options).read_all("file") == b"abc"
    assert 400 < sum(slept) < 403 and not hub.statuses
    assert ["429, and asked to wait 200 s" in str(own.message) for own in warned] == [True, True]


@pytest.mark.parametrize(
    ("options", "statuses", "waits"),
    [({"retry_seconds": 100}, [SPENT], 0), ({}, [SPENT] * 19, 17)],
)
def test_a_reader_does_not_wait_past_its_limit(hub, slept, options, statuses, waits):
    hub.files["file"] = b"abc"
    hub.statuses += statuses
    with pytest.raises(collector.StorageError, match="asked to wait 200 s.*retry_seconds"):
        locate(URL, hub.options | options).read_all("file")
    assert 200 * waits <= sum(slept) <= 201 * waits


def test_many_short_waits_are_reported_too(hub, slept):
    hub.files["file"] = b"abc"
    hub.statuses += [(503, {"Retry-After": 1})] * 3
    with pytest.warns(collector.CollectorWarning, match="asked to wait 1 s") as warned:
        assert locate(URL, hub.options).read_all("file") == b"abc"
    assert len(warned) == 1


def test_a_writer_waits_for_the_next_hours_commits(hub, slept):
    hub.commit_statuses += [(429, {"Retry-After": 3600})] * 2
    with collector.Writer(URL, storage_options=hub.options) as writer:
        writer.write(make_episode())
    assert (hub.calls["commit"], len(hub.files)) == (3, 1) and sum(slept) > 7200


class Busy(BaseHTTPRequestHandler):
    """Refuses every request until the clock has moved by 200 s."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        left = 200 - sum(self.server.slept)
        self.server.refused += left > 0
        self.send_response(self.server.status if left > 0 else 200)
        if left > 0:
            self.send_header("Retry-After", f"{left:.0f}")
        self.send_header("Content-Length", "0" if left > 0 else "3")
        self.end_headers()
        self.wfile.write(b"abc" if left <= 0 and self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("way", ["http", "signed s3", "s3fs"])
def test_other_stores_are_waited_for_too(monkeypatch, slept, way, status):
    pytest.importorskip("s3fs")  # It brings aiohttp, which http:// needs.
    for name, value in s3_server.isolating_environment().items():
        monkeypatch.setenv(name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        server.slept, server.status, server.refused = slept, status, 0
        server.block_on_close = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        folder = locate(f"http://127.0.0.1:{server.server_port}/run")
        if way != "http":
            folder = locate("s3://bucket/run", s3_server.options_for(server.server_port))
        try:
            assert folder.is_file("a") if way == "s3fs" else folder.read_all("a") == b"abc"
        finally:
            server.shutdown()
    assert 200 < sum(slept) < 202 and server.refused <= 3


def test_a_loader_closes_while_its_threads_wait(hub):
    with collector.Writer(URL, storage_options=hub.options) as writer:
        writer.write(make_episode())
    data = collector.Dataset(URL, cache_bytes=0, storage_options=hub.options)
    with collector.SequenceLoader(data, 2, 4, prefetch=2) as loader:
        next(loader)
        hub.statuses += [(429, {"Retry-After": 3000})] * 1000
        job = loader._machine._pool.submit(data.read, 0, 0, 4)
        while len(hub.statuses) == 1000:
            time.sleep(0.01)
    assert job.exception() is not None


def limited(began):
    def request():
        began.set()
        raise retries.TransientError("limited", wait=3000)

    return retries.Retrier("the server").run(request, lambda asked: 3600)


def test_closing_a_pool_ends_the_waits_of_its_jobs_and_of_theirs():
    began, outer, inner = threading.Event(), Pool(1), Pool(1)
    job = outer.submit(lambda: inner.submit(limited, began).result())
    began.wait()
    outer.close()
    assert isinstance(job.exception(), retries.TransientError)


def test_ctrl_c_ends_the_waits_of_the_threads_that_help():
    began, caller = threading.Event(), threading.current_thread()

    def work(_):
        if threading.current_thread() is not caller:
            limited(began)
        began.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Pool(2).map(work, [0, 1])
