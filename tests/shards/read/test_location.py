import pytest

from tdma_scale.shards.read.remote import redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:secret@example.org/data?sig=secret#secret", "https://example.org/data"),
        ("s3://key:sec/ret@bucket/data", "s3://bucket/data"),
        ("simplecache::https://secret@example.org:8080/d", "simplecache::https://example.org:8080/d"),
        ("hf://datasets/owner/name@main/data", "hf://datasets/owner/name@main/data"),
        ("data/what?", "data/what?"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown
