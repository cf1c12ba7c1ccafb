"""The connection to Ray that vector environments, workers and Ray Data share."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from collector import _cores
from collector._optional import require
from collector.errors import UsageError, WorkerError

#: Without a count of TPUs, Ray asks the cloud's metadata server about any that it finds.
NO_TPUS = {"TPU": 0}
_HOST_AND_PORT = re.compile(r"(?:ray://)?\[?([\w.:-]+?)\]?:(\d{1,5})")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_lock = threading.RLock()
#: The open `connected` blocks, if it was one of them that connected.
_users = 0
_ever_connected = False


def import_ray(module: str = "ray") -> ModuleType:
    return require(module, purpose="Running on Ray", package="ray[data]")


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes and drivers that start in this block stay on this machine.

    Ray otherwise finds its own address by opening a socket towards a public DNS server, and listens
    on every interface. Its API server asks cloud metadata addresses where it runs, even with the
    dashboard and usage statistics off; no setting prevents that, so that server is not started.
    """
    constants, node = import_ray("ray._private.ray_constants"), import_ray("ray._private.node")
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        from unittest import mock

        with (
            mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def check_address(address: Any) -> str:
    if not isinstance(address, str) or not (
        address in ("local", "auto") or _HOST_AND_PORT.fullmatch(address)
    ):
        raise UsageError(
            "ray must be 'local' to start a cluster, 'auto' for the one that runs on this machine, "
            "or the HOST:PORT or ray://HOST:PORT of its head."
        )
    return address


def was_connected() -> bool:
    """Whether Ray's core has run in this process, as far as can be told."""
    ray = sys.modules.get("ray")
    return _ever_connected or (ray is not None and ray.is_initialized())


@contextlib.contextmanager
def connected(address: str, cpus: int = 1) -> Iterator[Any]:
    """Yield the module `ray`, connected. "local" starts a cluster with at least `cpus` CPUs.

    A connection that the program already has is used, and left open. Otherwise the last block to
    end disconnects, and stops the cluster if it was started here.
    """
    global _users, _ever_connected
    check_address(address)
    ray = import_ray()
    with _lock:
        if ray.is_initialized():
            _check_same_cluster(ray, address)
            ours = _users > 0
        else:
            connect(address, cpus)
            ours = True
        _users, _ever_connected = _users + ours, True
    try:
        yield ray
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()


def keep_connected() -> None:
    """Stay connected until the program ends: to RAY_ADDRESS if not yet, else to a local cluster."""
    global _users
    with _lock:
        if not import_ray().is_initialized():
            connect(check_address(os.environ.get("RAY_ADDRESS") or "local"))
        elif _users:
            _users += 1


def connect(address: str, cpus: int = 1) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    local = address == "local"
    if local:
        cpus = max(cpus, _cores.usable_cores())
        options |= {"num_cpus": cpus, "include_dashboard": False, "resources": NO_TPUS}
    elif match := _HOST_AND_PORT.fullmatch(address):
        local = match[1] in _LOOPBACK
        try:  # Ray itself would try for many minutes.
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise _unreachable(address, error) from None
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with loopback_only() if local else contextlib.nullcontext():
            import_ray().init(address, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise _unreachable(address, error) from error
    if on_terminate is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own handler in that place.


def _unreachable(address: str, error: Exception) -> WorkerError:
    return WorkerError(
        f"Cannot use the Ray cluster {address!r} ({error}). Check that it runs, with this "
        f"machine's versions of Ray and Python."
    )


def _check_same_cluster(ray: Any, address: str) -> None:
    wanted = _HOST_AND_PORT.fullmatch(address)
    if wanted is None or address.startswith("ray://"):
        return
    current = ray.get_runtime_context().gcs_address
    found = _HOST_AND_PORT.fullmatch(current)
    if found and (found[2] != wanted[2] or not _same_host(found[1], wanted[1])):
        raise UsageError(
            f"This process is connected to the Ray cluster at {current}, so it cannot use "
            f"{address}. Pass ray='auto', or call ray.shutdown() first."
        )


def _same_host(one: str, other: str) -> bool:
    if one == other or other in _LOOPBACK:
        return True
    try:
        return any(info[4][0] == one for info in socket.getaddrinfo(other, None))
    except OSError:
        return False


def actor_class(kind: type, options: Mapping[str, Any]) -> Any:
    """The class of Ray actors for `kind`, which are spread over the nodes."""
    try:
        return import_ray().remote(**{"scheduling_strategy": "SPREAD", **options})(kind)
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"Ray refuses these options for an actor: {error}") from error


def cause_of_death(error: Exception) -> str:
    """The line of one of Ray's long messages that says most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1][:300] if lines else 'no reason given'}"
