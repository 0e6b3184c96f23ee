"""The runs that format 3 added are read whole, and the format stays as it was frozen."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from golden import ANNOTATIONS, SHADES, SLIDE, make_format_3

import rollbook
from rollbook import analysis
from support import ROOT, assert_same, plain_reader

GOLDEN = Path(__file__).with_name("format-3")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    pytest.importorskip("mujoco")
    with rollbook.open(tmp_path_factory.mktemp("format-3") / "new") as db:
        make_format_3(db)
    return db.path


@pytest.fixture(scope="module", params=["stored", "stored and compacted", "new"])
def lab(request, tmp_path_factory):
    with rollbook.open(tmp_path_factory.mktemp("format-3") / "lab") as db:
        shutil.copytree(request.getfixturevalue("new") if request.param == "new" else GOLDEN, db.path)
        if "compacted" in request.param:
            db.compact()
        yield db


def plain(lab, function, name):
    return plain_reader()[function](lab.path / "runs" / lab.run(name).id)


def test_annotations_are_as_they_were_written(lab):
    assert lab.verify() == []
    assert repr(sorted(lab.run("annotations")[0].annotations.items())) == repr(sorted(ANNOTATIONS.items()))
    assert lab.run("annotations")[1].annotations == {"cost": 9.5}
    assert plain(lab, "read_annotations", "annotations") == {
        (1, "cost"): 9.5,
        **{(0, name): value for name, value in ANNOTATIONS.items()},
    }
    assert plain(lab, "read_notes", "annotations") == {(1, 1): "beside the annotations"}


def test_only_the_last_version_counts(lab):
    run = lab.run("versions")
    assert [name for name in run[0].columns if name.startswith("derived")] == ["derived.kept.r"]
    assert run.read("derived.kept.r").tolist() == [2, 2, 2, 3, 3, 3]
    assert [one["frame"].shape for one in run] == [(4, 1, 3, 3)] * 2
    assert run[1]["frame"][:, 0, 0, 0].tolist() == [100, 120, 140, 160]


def test_scenes_are_as_they_were_written(lab):
    [added] = plain(lab, "read_scenes", "added scene").values()
    cart = added[0]["body_names"].index("cart")
    assert_same([row["poses"][cart] for row in added], [np.float32([x, 0, 0.4, 1, 0, 0, 0]) for x, _ in SLIDE])
    assert [len(added[0][kind]) for kind in ("meshes", "textures", "terrains")] == [1, 2, 1]
    for number, rows in plain(lab, "read_scenes", "scenes").items():
        moved = lab.run("scenes")[number]["observation"][:, 0]
        assert [row["poses"][cart, 0] for row in rows] == list(np.float32(moved)) and moved[-1] > 0
        assert rows[-1]["terrains"][0]["heights"].ravel()[:12].tolist() == [0] * 12


def test_a_stored_scene_is_drawn_as_a_new_one_is(lab, new):
    with rollbook.open(new, read_only=True) as fresh:
        for name in ("scenes", "added scene"):
            stored, wanted = (analysis.draw(db.run(name)[0], 2, camera="above", size=(80, 60)) for db in (lab, fresh))
            assert wanted.std() > 5 and np.abs(stored.astype(int) - wanted).mean() < 1


def test_video_packets_give_their_pictures(lab):
    for name, shades in (("video", SHADES), ("copy", SHADES[2:7])):
        pictures = lab.run(name).read("observation.top", final=False)
        assert np.abs(pictures - np.reshape(shades, (-1, 1, 1, 1))).max() <= 3


def test_branches_and_plans_are_as_they_were_written(lab):
    found = [(one.annotations["branch_step"], one["action"].tolist()) for one in lab.run("branches")]
    assert found == [(0, [1, 1, 1])] * 2 + [(2, [0, 0, 1])] * 2
    [episode] = lab.run("plans")
    assert episode["action"].tolist() == [2, 1, 2] and episode["plan"][2].tolist() == [2, 1, 0]


def vocabulary(database):
    """The kinds of file and of node, and the names of keys and fields, that a database uses."""

    def kinds(node):
        return {node["kind"], *node, *(word for child in node.get("children", ()) for word in kinds(child))}

    words = set()
    for path in database.glob("runs/*/*.h5"):
        with h5py.File(path, locking=False) as file:
            about = json.loads(file["description"][()].tobytes())
            words |= {*file, *file["episodes"].dtype.names, *file["tracks"].dtype.names}
        assert about["format"] == 3
        words |= {about["kind"], *about, *about["run"], *about.get("closing", ()), *about["run"].get("parent", ())}
        for layout in about["layouts"]:
            for nodes in (layout["columns"], *layout["agents"].values()):
                words |= {word for node in nodes.values() for word in kinds(node)}
    return words


def test_the_writer_still_writes_this_format_and_its_page_names_every_part(new):
    assert vocabulary(new) == vocabulary(GOLDEN)
    page = (ROOT / "docs/format.md").read_text(encoding="utf-8").partition("## A reader without rollbook")[0]
    assert [word for word in vocabulary(GOLDEN) if f"`{word}`" not in page and f"`{word}/" not in page] == []
