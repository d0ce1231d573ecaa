"""Mistyped URLs. These tests can reach no server: they fail at the first attempt to."""

import random
import shutil
import socket
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

from tdma_scale.errors import UserError
from tdma_scale.shards import dataset
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.read.location import check_location, redact

MISTYPED = [
    "ann:SECRET@host/ds",
    "SECRET@host.example/ds",
    "ann:SEC/RET@host/ds",
    "ann:SEC://RET@host/ds",
    "ann:SECRET%40host/ds",
    "//ann:SECRET@host/ds",
    "host.example/ds?token=SECRET",
    "file://ann:SECRET@host/ds",
    " https://ann:SECRET@host/ds",
    "https:/ann:SECRET@host/ds",
    "https//SECRET@host/ds",
    "https:///ann:SECRET@host/ds",
    "https://https://ann:SECRET@host/ds",
    "https://ann:SECRET/ds",
    "https://ann:SEC/RET@host/ds",
    "https://ann:SEC#RET@host/ds",
    "https://ann:SEC?RET@host/ds",
    "https://ann:SEC@RET@host/ds",
    "https://ann:pw@SEC/RET@host/ds",
    "https://ann:/SECRET@host/ds",
    "https://ann:123/SECRET@host/ds",
    "https://ann.lee:123/SECRET@host.example/ds",
    "https://ann:123#SECRET@host/ds",
    "https://SEC/RET@host.example/ds",
    "https://ann:a/b@host/ds?sig=a@SECRET",
    "simplecache::https://ann:SEC/RET@host/ds",
    "sftp://ann:SEC/RET@host/ds",
    "s3://key:SECRET@bucket/ds",
    "gs://key:SEC/RET@bucket/ds",
    "hf://SECRET@datasets/owner/name",
    Path("https://ann:SECRET@host/ds"),
]


@pytest.fixture(autouse=True)
def no_contact(monkeypatch):
    def contact(*_):
        pytest.fail("tried to reach a server")

    monkeypatch.setattr(dataset, "Remote", contact)
    monkeypatch.setattr(socket, "getaddrinfo", contact)


@pytest.mark.parametrize("root", MISTYPED)
def test_a_mistyped_url_is_refused_and_not_repeated(root):
    with pytest.raises(UserError, match="not shown") as caught:
        open_dataset(root)
    for text in ("".join(traceback.format_exception(caught.value)), redact(str(root))):
        assert "SEC" not in text
        assert "RET" not in text


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:secret@example.org/data?sig=secret#secret", "https://example.org/data"),
        ("https://ann:s%2F[e]:t@example.org/data@v1.2", "https://example.org/data@v1.2"),
        ("https://example.org/data?arn=a::s3://b&by=ann@example.org", "https://example.org/data"),
        ("simplecache::https://secret@example.org:8080/d", "simplecache::https://example.org:8080/d"),
        ("zip://data::https://secret@example.org/d.zip", "zip://data::https://example.org/d.zip"),
        ("hf://datasets/owner/name@refs/pr/3/data", None),
        ("http://127.0.0.1:8000/ann@example.org/data", None),
        ("http://[::1]:8000/data@v2", None),
        ("https://example.org:8443/data@v2", None),
        ("https://example.org/ann@example.org/data", None),
        ("s3://bucket/ann@example.org/12:30", None),
        ("s3://arn:aws:s3:us-east-1:1234:accesspoint/name/data", None),
        ("data/what?", None),
        ("data/photos@2x", None),
    ],
)
def test_a_sound_location_passes_and_loses_only_its_secrets(url, shown):
    check_location(url)
    assert redact(url) == (shown or url)


def test_redaction_keeps_what_can_be_no_secret():
    assert redact("s3://key:sec/ret@bucket/data") == "s3://bucket/data"
    assert redact("Value ann:sec ret@host/ds is no integer") == "Value host/ds is no integer"


@pytest.mark.parametrize("name", ["ann:lee@host", "ann@host", "https:", "what?a=b"])
def test_a_real_folder_may_have_any_name(digits, tmp_path, monkeypatch, name):
    shutil.copytree(digits, tmp_path / name / "ds")
    monkeypatch.chdir(tmp_path)
    assert open_dataset(f"{name}/ds").read("train", 3) == open_dataset(digits).read("train", 3)
    assert redact(f"{name}/ds") == f"{name}/ds"


def test_no_piece_of_any_password_is_shown_or_taken_for_a_host():
    chance, marks = random.Random(0), [*"/#@?:\\[] %&=;+", "//", "::", "://"]
    for _ in range(5000):
        pieces = [chance.choice(["QZ", "7319", "QZ7319", ""]) + chance.choice(marks) for _ in range(3)]
        password = "".join(pieces[: chance.randint(1, 3)]) + "QZ"
        scheme = chance.choice(["https://", "http://", "ftp://", "simplecache::https://", "https:/", ""])
        user = chance.choice(["ann", "ann.lee", "ann%40lab"])
        place = chance.choice(["files.example.org/ds", "127.0.0.1:8000/ds", "minio:9000", "[::1]/ds"])
        query = chance.choice(["", "?sig=QZ"])
        typed = f"{scheme}{user}:{password}@{place}{query}"
        if not scheme and password.startswith("//"):
            continue  # ann://… is a URL, of a scheme that nothing serves
        assert "QZ" not in redact(typed), typed
        assert "7319" not in redact(typed), typed
        if "://" not in scheme or set(password) & set("/#@?"):
            with pytest.raises(UserError, match="not shown"):
                check_location(typed)
        if "://" in scheme:
            escaped = f"{scheme}{user}:{quote(password, safe='')}@{place}{query}"
            check_location(escaped)
            assert redact(escaped) == scheme + place
