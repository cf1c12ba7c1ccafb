"""A real S3 server on loopback: SeaweedFS, from the `weed` on PATH."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

KEY, SECRET = "DUMMYACCESSKEY0123", "dummy/secret+0123456789"
BUCKET = "episodes"
MISSING = 'needs SeaweedFS: PATH="$(.ci/seaweedfs):$PATH"'


def installed():
    return shutil.which("weed") is not None


def isolating_environment():
    """Variables that keep the S3 client from looking for credentials anywhere else."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def options_for(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}


class Server:
    """Keeps its ports and its data when it is stopped and started again."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._ports = free_ports(8)
        self.port = self._ports[-2]
        self.options = options_for(self.port)
        self.process = None

    @functools.cached_property
    def client(self):
        """A stock client, to see the bucket from outside the library."""
        import botocore.config
        import botocore.session

        client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=30),
        )
        # After an empty upload, botocore can misread the reply to an "Expect: 100-continue".
        client.meta.events.register_last("before-call.s3", _expect_nothing)
        return client

    def start(self):
        identity = {"name": "tests", "actions": ["Admin", "Read", "List", "Write"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = ("master", "volume", "filer", "s3")
        ports = [f"-{name}.port{kind}" for name in services for kind in ("", ".grpc")]
        command = [
            *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-master.telemetry=false"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
            *("-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"),
            *("-volume.minFreeSpace=0", "-volume.preStopSeconds=0"),
            *(f"{flag}={port}" for flag, port in zip(ports, self._ports, strict=True)),
        ]
        thrifty = {**os.environ, "GOGC": "400"}  # Trades memory for the cores that it shares.
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=thrifty, stdout=log, stderr=log
            )
        try:
            self._wait_until_writable()
        except BaseException:
            self.stop()
            raise
        return self

    def _wait_until_writable(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                return
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log = (self.folder / "log").read_text(errors="replace")[-3000:]
                    raise RuntimeError(f"SeaweedFS did not start:\n{log}") from error
                time.sleep(0.1)

    def stop(self):
        """Kill the server, as a crash would."""
        self.process.kill()
        self.process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def keys(self, url):
        """The keys under a URL, relative to it."""
        prefix = f"{_key(url)}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        found = [item["Key"] for page in pages for item in page.get("Contents", ())]
        return sorted(key.removeprefix(prefix) for key in found if not key.endswith("/"))

    def get(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=_key(url))["Body"].read()

    def put(self, url, data):
        self.client.put_object(Bucket=BUCKET, Key=_key(url), Body=data)

    def upload(self, folder, url):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.put(f"{url}/{file.relative_to(folder).as_posix()}", file.read_bytes())


def _expect_nothing(params, **_):
    params["headers"].pop("Expect", None)


def _key(url):
    return url.removeprefix(f"s3://{BUCKET}/")
