"""The fixture `hub`. Name this module in `pytest_plugins`."""

import socket

import pytest
from hub_server import Hub


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    # Neither has an imitation, and telemetry would ask the real Hub. Workers read the variables.
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True, raising=False)
    monkeypatch.setattr("collector.storage.retries.FIRST_PAUSE", 0.005)
    monkeypatch.setattr("collector.storage.hub._filesystems", {})
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"A request was about to leave for {host}.")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    made = Hub()
    yield made
    made.close()
