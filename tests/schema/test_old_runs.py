"""Runs in formats 1 and 2 are continued, merged and compacted with all that they had."""

import shutil

import pytest

import rollbook
from support import ROOT, Counter, contents

pytestmark = pytest.mark.filterwarnings("ignore:.*(incomplete|other packages|earlier lambda):rollbook.DataWarning")


def old(path, number):
    shutil.copytree(ROOT / f"tests/schema/format-{number}", path)
    return rollbook.open(path)


def digests(db):
    return {(run.name, one.index): bytes(one._row["digest"]) for run in db.runs() for one in run}


@pytest.mark.parametrize("number", [1, 2])
def test_merged_and_compacted_after_a_deletion_in_each_run(db, tmp_path, number):
    with old(tmp_path / "old", number) as source:
        source.delete([run[-1] for run in source.runs() if len(run) > 1])
        before = contents(source), digests(source)
        db.merge(source)
        for each in (source, db):
            each.compact()
            assert (contents(each), digests(each)) == before and each.verify() == []


def test_a_resumed_run_keeps_its_frames_derived_columns_and_notes(tmp_path):
    with old(tmp_path / "old", 1) as db:
        db.note(db.run("later")[2], "kept")
        before = contents(db), digests(db)
        run = db.record(lambda: Counter(size=(2, 2)), lambda observation: 0, name="later", episodes=5, resume=True)
        db.compact()
        assert contents(db).items() > before[0].items() and digests(db).items() > before[1].items()
        db.derive(run, lambda observation: rollbook.Decision(2, value=-observation[0]), name="critic")
        db.render([episode for episode in run if "frame" not in episode], lambda: Counter(size=(2, 2)))
        db.compact()
        assert [episode.index for episode in run] == [0, 2, 3, 4] and run.complete and db.verify() == []
        assert run.read("derived.critic.value").tolist() == [0, -1, -2] * 4 and len(run.read("frame")) == 16
        assert db.sql("select episode, text from notes").fetchall() == [(2, "kept")]


def test_a_part_of_an_old_job_is_resumed(tmp_path):
    with old(tmp_path / "old", 2) as db:
        (shard, *_) = sorted((db.path / "runs" / db.run("closings").id).glob("episodes-*"))
        db.close()  # On Windows, a removed file is listed for as long as it is open.
        shard.unlink()
        assert len(db.run("closings")) == 1
        for part in range(2):
            run = db.record(Counter(), lambda _: 0, seeds=[8, 9], part=(part, 2), name="closings")
        assert [episode.seed for episode in run] == [8, 9] and db.verify() == []
