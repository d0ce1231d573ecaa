import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tdma_scale.errors import UserError
from tdma_scale.shards import workers
from tdma_scale.shards.workers import Workers
from tests.images import class_folders, write


def run_elsewhere(folder, code):
    """Two jobs that run `code`. The caller's waits until another process has taken its own."""
    job = f"""
import os, pathlib, time
taken = pathlib.Path({str(folder / "taken")!r})
if os.getpid() != {os.getpid()}:
    taken.write_text(str(os.getpid()))
    {code}
deadline = time.monotonic() + 60
while not taken.exists() and time.monotonic() < deadline:
    time.sleep(0.01)
"""
    with Workers(2) as pool:
        return pool.run(exec, [job, job], [1, 1], "")


def test_short_work_starts_no_process():
    with Workers(4) as pool:
        assert pool.run(lambda job: (job, os.getpid()), range(9), [1] * 9, "") == [
            (job, os.getpid()) for job in range(9)
        ]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [("raise OSError(28, 'full')", OSError, "full"), ("os.kill(os.getpid(), 9)", UserError, "--workers")],
)
def test_a_workers_failure_reaches_the_caller(tmp_path, monkeypatch, code, error, message):
    monkeypatch.setattr(workers, "WORTH_A_PROCESS", 0)
    with pytest.raises(error, match=message):
        run_elsewhere(tmp_path, code)
    assert not psutil.pid_exists(int((tmp_path / "taken").read_text()))


def test_a_plain_script_with_threads_gets_the_same_bytes_from_several_processes(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 20, "bee": 9})
    script = """
import os, pathlib, sys, threading, time
from tdma_scale.shards import workers
from tdma_scale.shards.write import writer
from tdma_scale.shards.write.sharding import shard_dataset
print("started")
source, out = map(pathlib.Path, sys.argv[1:])
shard_dataset(source, out / "one", shard_size=30_000, workers=1)

threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
os.register_at_fork(before=lambda: print("forked"))
workers.WORTH_A_PROCESS, seal = 0, writer.seal
def once_another_process_has_begun(path, contents):
    while len(list(path.parent.glob("*.tar"))) < 2:
        time.sleep(0.01)
    return seal(path, contents)
writer.seal = once_another_process_has_begun
shard_dataset(source, out / "two", shard_size=30_000, workers=2)
assert not {"torch", "webdataset"} & set(sys.modules)
"""
    command = [sys.executable, "-Werror", write(tmp_path / "script.py", script.encode()), source, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")
    one, two = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("one", "two"))
    assert len(one) > 4
    assert one == two


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(ending):
    script = """
import signal
from tdma_scale.shards.workers import Workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
with Workers(2) as pool:
    pool.run(exec, ["import os, time; os.write(1, b'%d\\\\n' % os.getpid()); time.sleep(99)"] * 2, [1, 1], "")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=subprocess.DEVNULL) as parent:
        (pid,) = {int(parent.stdout.readline()) for _ in range(2)} - {parent.pid}
        worker = psutil.Process(pid)
        parent.send_signal(ending)
    for _ in range(200):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the worker is still running")
