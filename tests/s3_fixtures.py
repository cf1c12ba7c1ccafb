"""Fixtures for a real S3 server. A test module asks for them with `pytest_plugins`."""

import uuid

import pytest
import s3_server
from s3_proxy import Proxy


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server. `s3.options` are the `storage_options` that reach it."""
    pytest.importorskip("s3fs")
    if not s3_server.installed():
        pytest.skip(s3_server.MISSING)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.isolating_environment().items():
            patch.setenv(name, value)
        with s3_server.Server(tmp_path_factory.mktemp("seaweedfs")) as server:
            yield server


@pytest.fixture
def s3_url(s3):
    """A prefix that holds nothing yet."""
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def _s3_proxy(s3):
    proxy = Proxy(s3.port)
    yield proxy
    proxy.stop()


@pytest.fixture
def s3_proxy(_s3_proxy):
    """A proxy before the server, with its own `options`. A test that stops it starts it again."""
    _s3_proxy.reset()
    yield _s3_proxy
    _s3_proxy.fail()
    _s3_proxy.delay = 0.0
