"""The hub, S3, Google's storage, proxies and signed URLs."""

import base64
import shutil
import time

import pytest

from tdma_scale.errors import DatasetError
from tdma_scale.shards.auditing import check_files
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.read.remote import store
from tests.manual import run_examples
from tests.servers import SIGNATURE, point_clients_at, s3_serving, serving


@pytest.fixture
def server(digits):
    with serving(digits) as server:
        yield server


@pytest.fixture
def urls(server, monkeypatch):
    return point_clients_at(server, monkeypatch)


@pytest.fixture
def reads(digits, tmp_path):
    """Whether a URL gives the local dataset's images."""

    def check(url, samples=(7,)):
        remote, local = open_dataset(url, cache_dir=tmp_path), open_dataset(digits)
        return all(remote.read("train", sample) == local.read("train", sample) for sample in samples)

    return check


def tar_bytes(server):
    return sum(size for name, size in server.sent.items() if name.endswith(".tar"))


@pytest.mark.parametrize("service", ["http", "hf", "gs"])
def test_one_sample_costs_only_its_own_bytes(server, urls, reads, digits, service):
    assert reads(urls[service])
    ends = open_dataset(digits).index("train").end
    assert tar_bytes(server) == ends[7] - ends[6]


@pytest.mark.parametrize("ranks", [1, 16, 256])
def test_all_ranks_together_ask_the_hub_for_few_ranges(server, urls, reads, monkeypatch, ranks):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert reads(urls["hf"], range(0, 400, 3))
    assert sum(name.endswith(".tar") for name in server.asked_of_hub) == store.LIMITED_RANGES // ranks + 1


def test_the_token_goes_to_the_hub_alone_and_a_revision_is_followed(server, urls, reads):
    assert reads(urls["hf"] + "@refs/pr/3")
    sent = {(path.split("/")[1], headers["Authorization"]) for path, headers in server.requests}
    assert sent == {("datasets", "Bearer hf_test"), ("signed", None)}
    assert server.requests[0][0] == "/datasets/ann/birds/resolve/refs%2Fpr%2F3/manifest.json"


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "GatedRepo", "is gated: ask for access"),
        (403, "GatedRepo", "is gated: ask for access"),
        (401, "", "missing or private"),
        (404, "RevisionNotFound", "no such revision"),
        (404, "EntryNotFound", "It is missing"),
    ],
)
def test_the_hubs_refusal_is_explained_at_once(server, urls, reads, status, code, said):
    server.refusals = [(status, {"X-Error-Code": code})]
    with pytest.raises(DatasetError, match=said):
        reads(urls["hf"])
    assert len(server.requests) == 1


@pytest.mark.parametrize("told", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_a_spent_limit_is_waited_out_and_then_spared(server, reads, told):
    server.refusals, began = [(429, told)], time.monotonic()
    assert reads(server.url, range(400))
    assert time.monotonic() - began > 1
    assert len(server.requests) < 10 + store.LIMITED_RANGES


def test_a_limit_spent_for_hours_is_named(server, reads):
    server.refusals = [(429, {"Retry-After": "7200"})]
    with pytest.raises(DatasetError, match=r"limit on requests is spent.* 7,200 s"):
        reads(server.url)


def test_a_signed_query_and_a_password_arrive_as_written(server, reads):
    assert reads(server.url.replace("//", "//ann:a%2F%40:b@") + f"/signed/?{SIGNATURE}")
    sent = {headers["Authorization"] for _, headers in server.requests}
    assert sent == {"Basic " + base64.b64encode(b"ann:a/@:b").decode()}


def test_a_download_goes_on_from_where_it_broke(server, tmp_path):
    dataset = open_dataset(server.url, cache_dir=tmp_path)
    server.most_bytes = 200_000
    assert [fault for _, fault in check_files(dataset) if fault] == []
    asked = [headers["Range"] or "=0-" for path, headers in server.requests if path == "/train-000000.tar"]
    starts = [int(span.partition("=")[2].partition("-")[0]) for span in asked]
    # aiohttp drops what it has buffered when a connection breaks, so a start may come twice.
    assert starts == sorted(starts)
    assert len(set(starts)) > 2


@pytest.mark.parametrize(
    ("service", "variable"),
    [("http", "HTTP_PROXY"), ("http", "all_proxy"), ("hf", "http_proxy"), ("gs", "HTTP_PROXY")],
)
def test_requests_go_through_the_proxy(server, urls, reads, digits, monkeypatch, service, variable):
    with serving(digits) as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("//", "//ann:pw@"))
        assert reads(urls[service])
        assert not server.requests
        assert {headers["Proxy-Authorization"] for _, headers in proxy.requests} == {"Basic YW5uOnB3"}
        proxy.requests.clear()
        monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
        assert reads(urls[service])
        assert not proxy.requests


def test_s3_goes_through_the_proxy(server, urls, reads, digits, monkeypatch):
    with serving(digits) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        with pytest.raises(DatasetError, match="It is missing"):
            reads(urls["s3"])
    assert proxy.requests
    assert not server.requests


def test_a_proxy_that_refuses_is_blamed_and_its_password_is_not_shown(server, reads, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", server.url.replace("//", "//ann:hunter2@"))
    with pytest.raises(DatasetError, match="the proxy refused: HTTP 407") as caught:
        reads("https://files.invalid/ds")
    assert [path for path, _ in server.requests] == ["files.invalid:443"]
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("status", [401, 403])
def test_googles_refusal_is_explained(server, urls, reads, status):
    server.refusals = [(status, {})] * 9
    with pytest.raises(DatasetError, match="Access was refused"):
        reads(urls["gs"])


def test_a_public_bucket_needs_no_credentials(digits, reads, monkeypatch):
    with s3_serving(digits, monkeypatch):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        assert reads("s3://bucket/public")
        with pytest.raises(DatasetError, match="Access was refused"):
            reads("s3://bucket/private")


def test_any_other_fsspec_url_is_read(digits, reads, tmp_path_factory):
    archive = shutil.make_archive(tmp_path_factory.mktemp("zip") / "all", "zip", digits.parent)
    assert reads(f"zip://{digits.name}::file://{archive}")


def test_the_manuals_example(server, tmp_path, monkeypatch):
    monkeypatch.setenv("URL", server.url)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_examples("streaming.md", tmp_path)
