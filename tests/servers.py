"""Servers on loopback for a folder. One stands in for a web server, a proxy, the hub and Google's storage."""

import json
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

SIGNATURE = "Policy=a%2Fb%7E%3d~&Key=c+d%2B:"  # Each of these changes when a client encodes it again.


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._reply(with_body=False)

    def do_GET(self):
        self._reply(with_body=True)

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers))
        self.send_error(407)

    def _reply(self, with_body):
        server, url = self.server, urlsplit(self.path)
        server.requests.append((self.path, self.headers))
        if server.stall and re.search(server.stalled, url.path):
            return self._stall()
        if server.refusals:
            return self._head(*server.refusals.pop(0))
        name = unquote(url.path)[1:]
        if on_hub := re.fullmatch(r"datasets/ann/birds/resolve/(main|refs/pr/3)/(.*)", name):
            server.asked_of_hub.append(on_hub[2])
            elsewhere = f"http://localhost:{server.server_port}/signed/{quote(on_hub[2])}?{SIGNATURE}"
            return self._head(302, {"Location": elsewhere})
        if name.startswith("signed/") and url.query != SIGNATURE:
            return self.send_error(403)
        file = server.folder / re.sub(r"^signed/|^(download/)?storage/v1/b/bucket/o/ds/", "", name)
        if not file.is_file():
            return self.send_error(404)
        if name.startswith("storage/"):
            facts = json.dumps({"name": f"ds/{file.name}", "size": str(file.stat().st_size)}).encode()
            self._head(200, length=len(facts))
            return self.wfile.write(facts)
        return self._send(file, with_body)

    def _send(self, file, with_body):
        server = self.server
        fault = (
            server.chance.choice(["drop", "cut", "busy"]) if server.chance.random() < server.faults else None
        )
        server.faults_made += fault is not None
        if fault == "drop":
            return
        if fault == "busy":
            self.send_error(503)
            return
        data = file.read_bytes()
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        part = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        if with_body and file.suffix == ".tar" and len(part) == len(data):
            server.whole_shards_allowed.wait(60)
        if not wanted:
            self._head(200, length=len(part))
        elif part:
            span = f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(data)}"
            self._head(206, {"Content-Range": span}, len(part))
        else:
            self._head(416, {"Content-Range": f"bytes */{len(data)}"})
        if with_body:
            server.sent[file.name] += len(part)
            self.wfile.write(part[: len(part) // 2] if fault else part[: server.most_bytes])

    def _stall(self):
        stall = self.server.stall
        self.server.stalling.set()
        if stall == "body":
            self._head(200, length=10**6)
        elif stall == "headers":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
        while not self.server.closing.wait(0.03):
            self.wfile.write(b"" if stall == "silence" else b"x")

    def _head(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in ({"Content-Length": str(length)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass


@contextmanager
def serving(folder, faults=0.0, ranges=True, stall=None, stalled=""):
    """For paths that match `stalled`, `stall` is "silence", or a trickle of "headers" or of "body"."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.folder, server.faults, server.ranges = folder, faults, ranges
    server.stall, server.stalled = stall, stalled
    server.chance, server.sent, server.faults_made = random.Random(0), Counter(), 0
    server.requests, server.asked_of_hub = [], []
    server.refusals = []  # the status and headers of the next replies
    server.most_bytes = None  # after which each reply breaks off
    server.whole_shards_allowed, server.stalling, server.closing = (threading.Event() for _ in range(3))
    server.whole_shards_allowed.set()
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.whole_shards_allowed.set()
        server.closing.set()
        server.shutdown()
        server.server_close()


def point_clients_at(server, monkeypatch):
    """Send every service's requests to `server`, and give each scheme's URL for its folder."""
    for name in ("HF_ENDPOINT", "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
        monkeypatch.setenv(name, server.url)
    return {
        "http": server.url,
        "hf": "hf://datasets/ann/birds",
        "s3": "s3://bucket/ds",
        "gs": "gs://bucket/ds",
    }


@contextmanager
def s3_serving(folder, monkeypatch):
    """The folder as s3://bucket/private and as s3://bucket/public, with credentials in the environment."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    try:
        bucket = boto3.Session().resource("s3", "us-east-1").create_bucket(Bucket="bucket")
        for file in folder.iterdir():
            for prefix, access in (("private", "private"), ("public", "public-read")):
                bucket.put_object(Key=f"{prefix}/{file.name}", Body=file.read_bytes(), ACL=access)
        yield
    finally:
        server.stop()
