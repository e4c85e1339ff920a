import os
import secrets

import pytest

from plait.launch import launcher

launcher.PRELOADED.append("hypothesis")  # Or every rank of these tests imports it, with `tests.layout.plans`.


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    from tests.storage.s3 import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """The relay to the server, with this process and its ranks set up to use it and nothing else."""
    import s3fs

    from tests.storage.s3 import KEYS, Relay

    relay = Relay(s3_port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"aws_endpoint_url": relay.url, "aws_default_region": "us-east-1", "aws_max_attempts": "1"}
    isolation = {"aws_ec2_metadata_disabled": "true", "aws_config_file": os.devnull, "no_proxy": "127.0.0.1"}
    for name, value in (KEYS | settings | isolation).items():
        monkeypatch.setenv(name.upper(), value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield relay
    relay.close()


@pytest.fixture
def url(s3, monkeypatch):
    """Of a new run in the bucket."""
    from tests.storage.s3 import BUCKET

    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Its patience would only make the tests slow.
    return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"
