"""The S3 client of a process: s3fs, set up for single attempts and for signing URLs."""

import asyncio
import concurrent.futures
import contextlib
import math
import os
import re
import threading
import weakref
from typing import Any

import fsspec
import fsspec.asyn

from collector import _exit
from collector import _redaction as redaction
from collector._optional import require
from collector.storage.ranges import Connections, Target

_POOL_CONNECTIONS = 64
SIGNED_SECONDS = 300
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_AMAZON = re.compile(r"https?://[^/]*\.(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?/?")

#: By process and options. A forked child keeps its parent's too: were they freed, they would take
#: their sockets off the event loop that the two processes share.
_clients: dict[tuple[int, str], "Client"] = {}
_locks: dict[int, threading.Lock] = {}


class _Executor(concurrent.futures.ThreadPoolExecutor):
    """Lets the event loop look up hosts during the last flush, when Python starts no more work."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Client:
    """An s3fs filesystem that tries each request once, and the connections for signed reads."""

    def __init__(self, options: dict[str, Any]) -> None:
        s3fs = require("s3fs", purpose="An s3:// URL")
        options = {**fsspec.config.conf.get("s3", {}), **options}
        options["config_kwargs"] = config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": _POOL_CONNECTIONS,
            "connect_timeout": s3fs.S3FileSystem.connect_timeout,
            "read_timeout": s3fs.S3FileSystem.read_timeout,
            **(options.get("config_kwargs") or {}),
        }
        redaction.filter_logs()
        self.loop = fsspec.asyn.get_loop()
        self.loop.set_default_executor(_Executor(thread_name_prefix="collector-s3"))
        self.fs = s3fs.S3FileSystem(**options | {"asynchronous": True, "skip_instance_cache": True})
        self._as_os_error = s3fs.errors.translate_boto_error
        connect, read = config["connect_timeout"], config["read_timeout"]
        self.connections = Connections(connect, read, _certificates(options))
        self.timeout = (connect or 60) + (read or 3600)
        self.signed: dict[str, tuple[Target, float]] = {}
        #: By bucket, where a server has said that it is not the client's own.
        self.regions: dict[str, str] = {}
        self._config = config
        self._adjusted: weakref.WeakSet[Any] = weakref.WeakSet()
        #: From when on signed URLs are used.
        self.direct_from = 0.0 if _is_plain(options) else math.inf
        _exit.register(_exit.Stage.RELEASE, self._close)
        self._pid = os.getpid()

    async def call(self, method: str, **arguments: Any) -> Any:
        """Make one request, with those of the user's settings that it takes."""
        s3 = await self._botocore(arguments["Bucket"])
        operation = s3.meta.service_model.operation_model(s3.meta.method_to_api_mapping[method])
        settings = self.fs.s3_additional_kwargs | self.fs.req_kw
        known = {name: settings[name] for name in settings.keys() & operation.input_shape.members}
        try:
            return await getattr(s3, method)(**known | arguments)
        except s3.exceptions.ClientError as error:
            raise self._as_os_error(error) from error

    async def sign(self, path: str) -> Any:
        bucket, key, _ = self.fs.split_path(path)
        s3, names = await self._botocore(bucket), {"Bucket": bucket, "Key": key}
        return await s3.generate_presigned_url("get_object", names, 2 * SIGNED_SECONDS)

    async def _botocore(self, bucket: str) -> Any:
        """s3fs's client. Only that knows the endpoint, which may come from a file or a variable."""
        await self.fs.set_session()
        s3 = await self.fs.get_s3(bucket)
        if s3 not in self._adjusted:
            self._adjusted.add(s3)
            s3.meta.events.register("choose-signer.s3.GetObject", self._choose_signer)
            # Several other stores refuse the checksums that botocore adds unasked.
            for name in () if _AMAZON.fullmatch(s3.meta.endpoint_url) else _CHECKSUM_SETTINGS:
                if name not in self._config and f"AWS_{name.upper()}" not in os.environ:
                    setattr(s3.meta.config, name, "when_required")
        return s3

    def _choose_signer(self, signature_version: Any, context: Any, **_: Any) -> str | None:
        """botocore would sign a URL with version 2, and for its own region, not the bucket's."""
        if signature_version not in ("v4-query", "s3v4-query"):
            return None
        if region := self.regions.get(context.get("input_params", {}).get("Bucket")):
            context["signing"] = {**context.get("signing", {}), "region": region}
        return "s3v4-query"

    def _close(self) -> None:
        if self._pid == os.getpid():
            self.connections.close()
            for s3 in list(self._adjusted):
                with contextlib.suppress(Exception):
                    asyncio.run_coroutine_threadsafe(s3.close(), self.loop).result(1)


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether a signed URL says all that a request needs."""
    config, headers = options["config_kwargs"], options.get("s3_additional_kwargs") or {}
    return not (
        config.get("proxies")
        or config.get("client_cert")
        or options.get("requester_pays")
        or any(name.startswith(("SSECustomer", "RequestPayer", "Expected")) for name in headers)
    )


def _certificates(options: dict[str, Any]) -> str | None:
    """The file of authorities that s3fs trusts, if it is not the usual one."""
    chosen = (options.get("client_kwargs") or {}).get("verify")
    if isinstance(chosen, str | os.PathLike):
        return os.fsdecode(chosen)
    return os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")


def client_for(options: dict[str, Any]) -> Client:
    key = (os.getpid(), fsspec.utils.tokenize(sorted(options.items())))
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _clients.get(key) or _clients.setdefault(key, Client(options))
