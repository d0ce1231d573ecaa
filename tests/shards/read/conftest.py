import os
import socket

import huggingface_hub.constants  # noqa: F401 (It keeps the HF_ variables that it finds when first imported.)
import pytest

# For the whole session: a client reads these when it is imported, or on a thread that outlives its test.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ.update(NO_METADATA, STORAGE_EMULATOR_HOST="http://127.0.0.1:0")  # a port that no server can have


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path_factory):
    """No client finds this machine's credentials or proxies, asks a cloud for any, or looks up a host."""
    for name in list(os.environ):
        theirs = name.lower().endswith("_proxy") or name.startswith(("AWS_", "GOOGLE_", "GCE_", "HF_"))
        if theirs and name not in NO_METADATA:
            monkeypatch.delenv(name)
    nowhere = str(tmp_path_factory.getbasetemp() / "nowhere")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, nowhere)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    looked_up, look_up = [], socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host not in ("127.0.0.1", "localhost"):
            looked_up.append(host)
            raise socket.gaierror(host)
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not looked_up
