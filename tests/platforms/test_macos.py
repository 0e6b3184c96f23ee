"""What can be tried of macOS elsewhere."""

import sys
from collections import namedtuple

import pytest

from rollbook.schema.storage.disk import DiskStore

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mount points")


def test_a_network_folder_is_told_by_the_deepest_mount(tmp_path, monkeypatch):
    mount = namedtuple("Mount", "mountpoint fstype")
    kinds = {"/": "apfs", f"{tmp_path}/a b": "smbfs", f"{tmp_path}/a b/disk": "apfs", f"{tmp_path}/nfs": "nfs4"}
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [mount(*item) for item in kinds.items()])
    folders = ("lab", "a b/lab", "a b/disk/lab", "nfs/lab", "nfs2/lab")
    assert [DiskStore(tmp_path / folder).on_network() for folder in folders] == [False, True, False, True, False]
