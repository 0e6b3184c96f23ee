"""What can be tried of macOS elsewhere."""

import sys
from collections import namedtuple

import pytest

import rollbook
from rollbook.schema.storage.disk import DiskStore
from support import write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mount points")


def test_a_network_folder_is_told_by_the_deepest_mount(tmp_path, monkeypatch):
    mount = namedtuple("Mount", "mountpoint fstype")
    kinds = {"/": "apfs", f"{tmp_path}/a b": "smbfs", f"{tmp_path}/a b/disk": "apfs", f"{tmp_path}/nfs": "nfs4"}
    monkeypatch.setattr("psutil._psplatform.disk_partitions", lambda all: [mount(*item) for item in kinds.items()])
    folders = ("lab", "a b/lab", "a b/disk/lab", "nfs/lab", "nfs2/lab")
    assert [DiskStore(tmp_path / folder).on_network() for folder in folders] == [False, True, False, True, False]


def test_opening_a_database_asks_nothing_of_other_mounts(db, monkeypatch):
    """A network mount whose server is down would never answer. psutil 5 asks each for its limits."""
    write(db)
    asked = []
    for call in ("pathconf", "statvfs"):
        monkeypatch.setattr(f"os.{call}", lambda path, *name: asked.append(path))
    with rollbook.open(db.path) as again:
        assert len(again.runs()) == 1 and asked == []
