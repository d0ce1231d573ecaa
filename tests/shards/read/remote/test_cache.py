import errno
import os
import re
from pathlib import Path

import pytest

from tdma_scale.errors import UserError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.format.manifest import StoredFile
from tdma_scale.shards.read.remote import cache
from tests.servers import serving


def test_eviction_spares_the_users_files_whatever_their_names(tmp_path):
    names = [f"{0:064}.cached", f"{1:064}.arriving", f"{9:064}.cached", f"{0:032}.claim", "cache.lock"]
    for name in names:
        (tmp_path / name).write_text("mine")
    small = cache.Cache(tmp_path, 25)
    for number in range(5):
        small.reserve(StoredFile("shard.tar", 10, f"{number:064}")).keep()
    assert len(list(small.folder.glob("*.cached"))) == 2
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)


def test_a_folder_of_the_caches_name_that_it_did_not_make_is_refused(tmp_path):
    (tmp_path / cache.FOLDER_NAME).mkdir()
    (tmp_path / cache.FOLDER_NAME / f"{0:064}.cached").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        cache.Cache(tmp_path, 25)
    assert len(list(tmp_path.rglob("*"))) == 2


@pytest.mark.parametrize("failing", ["mkdir", "touch", "open", "replace"])
def test_a_full_disk_is_named(digits, tmp_path, monkeypatch, failing):
    plain = getattr(Path, failing)

    def full(path, *rest, **options):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return plain(path, *rest, **options)

    monkeypatch.setattr(Path, failing, full)
    said = re.escape(f"{tmp_path / cache.FOLDER_NAME} (No space left on device). Make room")
    with serving(digits) as server, pytest.raises(UserError, match=said):
        open_dataset(server.url, cache_dir=tmp_path).index("train")
    assert not list(tmp_path.rglob("*.arriving"))
