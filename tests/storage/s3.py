"""A real S3 server on loopback, behind a relay that a test can cut."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import boto3
from botocore.config import Config

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
BUCKET = "checkpoints"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _seaweedfs(folder, port, others):
    credentials = [{"accessKey": KEYS["aws_access_key_id"], "secretKey": KEYS["aws_secret_access_key"]}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    listeners = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *("weed", "server", "-ip=127.0.0.1", "-s3", "-s3.config=s3.json", f"-dir={folder}", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={number}" for name, number in zip(listeners, [port, *others], strict=True)),
    ]


@contextmanager
def s3_server(folder):
    """SeaweedFS if it is installed, else moto's. Yields its port, once it has an empty bucket."""
    port, *others = free_ports(8)
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    command = _seaweedfs(folder, port, others) if shutil.which("weed") else moto
    config = Config(retries={"total_max_attempts": 1}, read_timeout=60, proxies={})
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", config=config, **KEYS)
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 180
            while not _is_ready(client):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _is_ready(client):
    with suppress(Exception):
        client.create_bucket(Bucket=BUCKET)
    with suppress(Exception):
        return client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")


class Relay:
    """Once `budget` more bytes have gone to the server, every connection breaks, until `budget` is None again.

    From the first request that holds the bytes `silent_from`, it goes on accepting and passes nothing on.
    """

    def __init__(self, port):
        self.budget, self.requests, self._port = None, [], port
        self.silent_from, self.silent = None, threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                threading.Thread(target=self._pump, args=(client, server, True), daemon=True).start()
                threading.Thread(target=self._pump, args=(server, client, False), daemon=True).start()

    def _pump(self, source, target, is_upward):
        with source, suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                if is_upward and data.startswith((b"PUT /", b"POST /", b"DELETE /")):
                    self.requests.append(data.partition(b" HTTP/")[0].decode())
                if self.silent.is_set() or (is_upward and self.silent_from is not None and self.silent_from in data):
                    self.silent.set()
                    continue
                if is_upward and self.budget is not None:
                    self.budget -= len(data)
                    if self.budget < 0:
                        break
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
