"""A server that accepts the connection, and then sends nothing or next to nothing."""

import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.read.remote import client
from tdma_scale.shards.read.remote.waiting import Stop
from tests.servers import point_clients_at, serving
from tests.training import BIN


@pytest.mark.parametrize("stall", ["silence", "headers", "body"])
@pytest.mark.parametrize("service", ["http", "hf", "s3", "gs"])
def test_first_contact_fails_in_time(digits, tmp_path, monkeypatch, service, stall):
    usual = client.FIRST_CONTACT
    assert usual.seconds + usual.silence < 60
    monkeypatch.setattr(client, "FIRST_CONTACT", client.Patience(0.3, 0.45, usual.retries))
    with serving(digits, stall=stall) as server:
        url = point_clients_at(server, monkeypatch)[service]
        for _ in range(20):  # On a busy machine so little patience can run out before the first request.
            with pytest.raises(DatasetError, match=r"manifest.json \(the server sends nothing"):
                open_dataset(url, cache_dir=tmp_path)
            if server.requests:
                break
        assert 1 <= len(server.requests) <= 4


def test_a_stall_that_passes_is_survived(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "LATER", client.Patience(0.5, 60, 12))
    with serving(digits, stall="silence", stalled="tar$") as server, ThreadPoolExecutor(1) as pool:
        image = pool.submit(open_dataset(server.url, cache_dir=tmp_path).read, "train", 3)
        assert server.stalling.wait(30)
        server.stall = None
        assert image.result(30) == open_dataset(digits).read("train", 3)


@pytest.mark.parametrize("service", ["http", "hf", "gs"])
def test_closing_a_reader_frees_its_threads_and_leaves_no_half_file(digits, tmp_path, monkeypatch, service):
    with serving(digits, stall="silence", stalled="tar$") as server, ThreadPoolExecutor(3) as pool:
        dataset = open_dataset(point_clients_at(server, monkeypatch)[service], cache_dir=tmp_path)
        reader, stop = dataset.reader("train"), Stop()
        reader.prefetch((0,))
        reads = [pool.submit(reader.read, np.arange(0, 400, 2), awaited) for awaited in ((), (0,))]
        reads.append(pool.submit(dataset.open_file(dataset.manifest.split("train").shards[0], stop).read))
        assert server.stalling.wait(30)
        time.sleep(0.3)
        reader.close()
        stop.set()
        assert [type(read.exception(2)) for read in reads] == [CancelledError] * 3
        assert not list(tmp_path.rglob("*.arriving"))


NEVER_CLOSED = """
import sys, time, numpy
from concurrent.futures import ThreadPoolExecutor
from tdma_scale.shards.dataset import open_dataset
reader = open_dataset(sys.argv[1]).reader("train")
reader.prefetch((0,))
ThreadPoolExecutor(1).submit(reader.read, numpy.arange(0, 400, 2))
while True:
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("command", "service", "stalled", "stop"),
    [
        ((BIN / "tdma-scale", "inspect"), "s3", "", signal.SIGINT),
        ((BIN / "tdma-scale", "inspect"), "hf", "safetensors$", signal.SIGINT),
        ((BIN / "tdma-scale", "verify"), "http", "tar$", signal.SIGTERM),
        ((BIN / "tdma-scale", "verify"), "http", "tar$", signal.SIGINT),
        ((sys.executable, "-c", NEVER_CLOSED), "http", "tar$", signal.SIGINT),
    ],
    ids=["first contact", "index", "shard", "shard, Ctrl-C", "a reader never closed"],
)
def test_a_signal_ends_the_process(digits, tmp_path, monkeypatch, command, service, stalled, stop):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with serving(digits, stall="silence", stalled=stalled) as server:
        process = subprocess.Popen(
            [*command, point_clients_at(server, monkeypatch)[service]],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
        try:
            assert server.stalling.wait(60)
            time.sleep(0.3)  # until every thread is waiting
            process.send_signal(stop)
            assert process.wait(10) in (-stop, 128 + stop)
        finally:
            process.kill()
