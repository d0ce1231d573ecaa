import pytest

from tdma_scale.inference import frozen
from tests.inference.models import sharded


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TDMA_SCALE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def long_job(monkeypatch):
    """Every job counts as long enough to compile a ViT for."""
    monkeypatch.setattr(frozen, "WORTH_WRITING", 0)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A dataset of 23 pictures."""
    return sharded(
        tmp_path_factory.mktemp("pictures"), {"a": range(12), "b": range(12, 20), "c": range(20, 23)}
    )
