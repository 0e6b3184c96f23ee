"""`part=` jobs that are run again, or that share a name with another job, never vanish and never mix."""

import functools
import hashlib
import itertools
import json
import os
import random
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import gymnasium as gym
import pytest

import rollbook
from support import Counter, contents

UNPLACED = "kept in the run 'job-unplaced'"


def left(observation):
    return 0


def right(observation):
    return 1


def anonymous(action):
    """Policies that rollbook cannot tell apart."""
    return lambda observation: action


any_clocks = pytest.mark.parametrize("clocks", [1, -1, 0], ids=["ahead", "behind", "stopped"], indirect=True)


@pytest.fixture
def clocks(request, monkeypatch):
    """Each recording reads a clock that is a day ahead of the one before, a day behind it, or the very same."""
    start, days = datetime.now(UTC), itertools.count(step := getattr(request, "param", -1), step)
    monkeypatch.setattr("rollbook.schema.description.timestamp", lambda: (start + timedelta(next(days))).isoformat())


@pytest.fixture
def node(tmp_path, clocks):
    """Records a part of the job on a new disk."""
    numbers = itertools.count()

    def record(part, policy=left, env=Counter, parts=2, **options):
        place = rollbook.open(tmp_path / f"node{next(numbers)}")
        place.record(env, policy, episodes=2 * parts, seed=0, name="job", part=(part, parts), **options)
        return place

    return record


@pytest.fixture
def short_ids(monkeypatch):
    """Until it is undone, parts get the ids that stored runs may have, which ignore the policy."""

    def job_ids(run):
        keys = ("env", "env_kwargs", "seed", "max_steps", "gamma", "checkpoint_sha256")
        settings = {key: json.dumps(run[key], sort_keys=True) for key in keys}
        for attempt in itertools.count():
            yield hashlib.sha256(json.dumps([run["name"], settings, attempt]).encode()).hexdigest()[:32]

    with monkeypatch.context() as patch:
        patch.setattr("rollbook.recorder.plan.job_ids", job_ids)
        yield patch


def clipped(most):
    return gym.wrappers.ClipReward(Counter(), 0, most)


def numbers(db):
    return sorted((run.name.partition("@")[0], [episode.index for episode in run]) for run in db.runs())


def merge(db, *others):
    for other in others:
        db.merge(other)


def copy(db, *others):
    for other in others:
        shutil.copytree(other.path / "runs", db.path / "runs", dirs_exist_ok=True)


def actions(db):
    """Each run's name, with the action that each of its episodes takes."""
    return sorted((run.name.partition("@")[0], [int(episode["action"][0]) for episode in run]) for run in db.runs())


def files(db):
    return sorted(db.path.glob("runs/*/*"))


@any_clocks
@pytest.mark.parametrize("policies", [(left, left), (left, right), (anonymous(0), anonymous(1))])
@pytest.mark.parametrize("close", ["delete", "rename"])
@pytest.mark.parametrize("again_first", [False, True])
def test_a_job_run_again_and_merged_is_a_new_run(db, node, policies, close, again_first):
    old = [node(part, policies[0]) for part in (0, 1)]
    merge(db, *old)
    new = [node(part, policies[1]) for part in (1, 0)] if again_first else []
    db.delete("job") if close == "delete" else db.rename("job", "old")
    new = new or [node(part, policies[1]) for part in (1, 0)]
    merge(db, new[0], *old, new[1])
    merged = files(db)
    merge(db, *old, *new)
    assert actions(db) == [("job", [policies[1](None)] * 4), *([("old", [0] * 4)] if close == "rename" else [])]
    assert files(db) == merged and db.verify() == []


def test_a_run_that_gets_another_id_keeps_everything_and_follows_its_source(db, node):
    merge(db, node(0), node(1))
    db.delete("job")
    again = node(0, frames=1, constants={"size": 7})
    again.derive("job", right, name="other")
    again.render([episode for episode in again.run("job") if "frame" not in episode], Counter)
    again.note(again.run("job")[0], "seen")
    merge(db, again)
    assert db.run("job").id != again.run("job").id and db.run("job").constants == {"size": 7}
    assert contents(db) == contents(again) and db.run("job")[0]._notes()[0]["text"] == "seen"
    merge(again, db)  # The deletion of the first run has the id of this one.
    assert actions(again) == [("job", [0, 0])]
    again.delete(again.run("job")[2])
    merge(db, again)
    assert actions(db) == [("job", [0])]
    db.delete("job")
    merge(again, db)
    assert again.runs() == []


@any_clocks
@pytest.mark.parametrize("close", ["delete", "rename"])
def test_a_job_run_again_and_copied_in_is_named_and_compact_makes_it_a_run(db, node, tmp_path, close):
    copy(db, node(0, anonymous(0)), node(1, anonymous(0)))
    db.delete("job") if close == "delete" else db.rename("job", "old")
    copy(db, node(0, anonymous(1)), node(1, anonymous(1)))
    with pytest.warns(rollbook.DataWarning, match="run again.*compact"):
        assert [taken for _, taken in actions(db)] == ([[0] * 4] if close == "rename" else [])
    backup = rollbook.open(tmp_path / "backup")
    merge(backup, db)
    db.compact()
    assert actions(db) == [("job", [1] * 4), *([("old", [0] * 4)] if close == "rename" else [])]
    assert sorted(taken for _, taken in actions(backup)) == sorted(taken for _, taken in actions(db))
    assert db.verify() == []


@pytest.mark.parametrize("close", ["delete", "rename"])
def test_a_job_run_again_in_a_shared_folder_is_a_new_run(db, clocks, close):
    for action in (0, 1):
        for part in (0, 1):
            db.record(Counter, anonymous(action), episodes=4, seed=0, name="job", part=(part, 2))
        if not action:
            db.delete("job") if close == "delete" else db.rename("job", "old")
    assert actions(db) == [("job", [1] * 4), *([("old", [0] * 4)] if close == "rename" else [])]


def copy_and_compact(db, *others):
    copy(db, *others)
    db.compact()


@pytest.mark.parametrize("bring", [merge, copy_and_compact])
@pytest.mark.parametrize("close", ["delete", "rename"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=str)
def test_a_part_that_may_be_late_or_new_joins_neither_run(db, node, tmp_path, bring, close, order):
    first, late = node(0, anonymous(0)), node(1, anonymous(0))
    merge(db, first)
    db.delete("job") if close == "delete" else db.rename("job", "old")
    parts = [late, node(0, anonymous(1)), node(1, anonymous(1))]
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        bring(db, *(parts[position] for position in order))
    expected = [("job", [1, 1]), ("job-unplaced", [0, 0]), ("job-unplaced", [1, 1])]
    expected += [("old", [0, 0])] * (close == "rename")
    merge(db, first, *parts)
    db.compact()
    merge(backup := rollbook.open(tmp_path / "backup"), db)
    assert actions(db) == actions(backup) == expected and db.verify() == []
    assert {run.id for run in backup.runs()} == {run.id for run in db.runs()}
    assert not any(run.complete for run in db.runs())


def test_parts_that_were_merged_into_a_new_database_stay_together(db, node, tmp_path):
    merge(db, node(0, anonymous(0)))
    db.delete("job")
    merge(together := rollbook.open(tmp_path / "together"), node(1, anonymous(1)), node(0, anonymous(1)))
    merge(db, together)
    assert actions(db) == [("job", [1] * 4)]


def test_the_late_parts_of_a_run_share_one_unplaced_run(db, node):
    first, *late = (node(part, parts=3) for part in range(3))
    merge(db, first)
    db.rename("job", "old")
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        merge(db, *late)
    assert {run.name: [one.index for one in run] for run in db.runs()} == {"old": [0, 3], "job-unplaced": [1, 2, 4, 5]}


def test_a_backup_keeps_a_run_that_its_source_knows_to_be_new(db, node, tmp_path):
    merge(db, node(0))
    db.delete("job")
    merge(backup := rollbook.open(tmp_path / "backup"), db)
    db.record(Counter, left, episodes=4, seed=0, name="job", part=(1, 2))
    merge(backup, db)
    assert actions(backup) == [("job", [0, 0])]


def join_files(db):
    """Afterwards each file of episodes, derived columns, deleted episodes or notes names both parts."""
    run = db.derive("job", right, name="other")
    for episode in run:
        db.note(episode, f"on {episode.index}")
    db.delete(run[3])
    db.compact()


@pytest.mark.filterwarnings("ignore:.*is incomplete")
@pytest.mark.parametrize("bring", [merge, copy_and_compact])
@pytest.mark.parametrize("towards", ["the closed run", "the whole run"])
def test_a_deletion_covers_only_its_own_parts_of_joined_files(db, node, bring, towards):
    first, whole = node(0), node(1)
    merge(db, first)
    merge(whole, first)
    join_files(whole)
    before = contents(whole)
    db.delete("job")
    target, source = (db, whole) if towards == "the closed run" else (whole, db)
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        bring(target, source)
    bring(target, source, first)
    assert contents(target) == {("job-unplaced", 1): before["job", 1]} and target.verify() == []
    assert target.sql("select episode, text from notes").fetchall() == [(1, "on 1")]
    assert target.runs()[0]._current_snapshot().deleted.tolist() == [3]


@pytest.mark.filterwarnings("ignore:.*is incomplete")
@pytest.mark.parametrize("bring", [merge, copy_and_compact])
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("their_name", ["job", "old", "theirs"])
def test_a_renamed_run_gains_no_part_from_a_copy_that_has_more(db, node, bring, joined, their_name):
    first, whole = node(0), node(1)
    merge(db, first)
    merge(whole, first)
    if joined:
        join_files(whole)
    before = contents(whole)
    db.rename("job", "old")
    whole.rename("job", their_name)
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        bring(db, whole)
    settled = files(db)
    merge(db, whole)
    assert files(db) == settled
    db.compact()
    bring(db, whole)
    assert contents(db) == {(["old", "job-unplaced"][n % 2], n): digest for (_, n), digest in before.items()}
    assert len(db.sql("from notes").fetchall()) == 3 * joined and db.verify() == []


@pytest.mark.parametrize("close", ["delete", "rename", "neither"])
def test_a_part_that_is_unplaced_in_one_copy_counts_once(db, node, tmp_path, close):
    first, second = node(0), node(1)
    merge(other := rollbook.open(tmp_path / "other"), first)
    other.delete("job")
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        merge(other, second)
    shutil.rmtree(other.path / "runs" / second.run("job").id)
    merge(db, first, second)
    {"delete": db.delete, "rename": lambda run: db.rename(run, "old"), "neither": str}[close]("job")
    expected = numbers(db)
    copy(db, other)
    with pytest.warns(rollbook.DataWarning, match="left out until compact sorts"):
        assert numbers(db) == expected and len(db.verify()) == 1
    db.compact()
    assert numbers(db) == expected and db.verify() == []


@pytest.mark.parametrize("action", [1, 2, 3])
def test_a_joined_file_is_divided_by_its_own_versions_of_episodes(db, node, action):
    first, second = node(0, anonymous(0)), node(1, anonymous(0))
    merge(db, first)
    db.rename("job", "old")
    merge(first, second)
    first.compact()
    with pytest.warns(rollbook.DataWarning, match="other versions"):
        merge(first, node(0, lambda _: rollbook.Decision(1, version=action)))
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        merge(db, first)
    assert actions(db) == [("job-unplaced", [1, 0, 1, 0]), ("old", [0, 0])]


def test_a_deleted_episode_stays_deleted_in_every_run_that_its_source_is_divided_into(db, node):
    first, second = node(0, anonymous(0)), node(0, anonymous(1))
    merge(db, first)
    db.rename("job", "old")
    with pytest.warns(rollbook.DataWarning, match="other versions"):
        merge(first, second)
    first.delete(first.run("job")[0])
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        merge(db, first)
    assert numbers(db) == [("job-unplaced", [2]), ("old", [2])]


@pytest.mark.filterwarnings(f"ignore:.*{UNPLACED}")
def test_one_compact_settles_a_deletion_that_is_copied_into_another_runs_folder(db, node):
    merge(db, node(0), node(1))
    db.rename("job", "old")
    merge(db, first := node(0), node(1))
    first.delete("job")
    copy_and_compact(db, first)
    assert numbers(db) == [("job-unplaced", [1, 3]), ("old", [0, 1, 2, 3])] and db.verify() == []


@pytest.mark.parametrize("bring", [merge, copy_and_compact])
@pytest.mark.parametrize("towards", ["the closed run", "the whole run"])
def test_a_part_that_leaves_a_run_takes_its_scenes_assets(db, node, bring, towards):
    model = pytest.importorskip("mujoco").MjModel.from_xml_string(
        '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'
    )
    first, whole = node(0), node(1)
    for place in (first, whole):
        place.add_scene(place.run("job"), model, qpos=lambda episode: [[0.0]] * len(episode))
    merge(db, first)
    merge(first, whole)
    assert len(list(first.path.glob("runs/*/asset-*"))) == len(list(whole.path.glob("runs/*/asset-*"))) > 0
    db.delete("job")
    target, source = (db, first) if towards == "the closed run" else (first, db)
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        bring(target, source)
    assert numbers(target) == [("job-unplaced", [1, 3])] and target.verify() == []
    assert len(list(target.path.glob("runs/*/asset-*"))) == len(list(whole.path.glob("runs/*/asset-*")))


def test_a_backup_keeps_a_new_run_out_of_one_that_was_renamed_since(db, node, tmp_path):
    merge(db, node(0, anonymous(0)), node(1, anonymous(0)))
    merge(backup := rollbook.open(tmp_path / "backup"), db)
    db.rename("job", "old")
    merge(db, node(0, anonymous(1)), node(1, anonymous(1)))
    merge(backup, db)
    assert actions(backup) == [("job", [0] * 4), ("job", [1] * 4)]


@pytest.mark.filterwarnings(f"ignore:.*{UNPLACED}")
@pytest.mark.parametrize("renamed", [False, True])
def test_another_runs_deletion_that_is_copied_in_removes_nothing(db, node, renamed):
    merge(db, node(0), node(1))
    if renamed:
        db.rename("job", "old")
    other = node(0)
    other.delete("job")
    copy_and_compact(db, other)
    assert actions(db) == ([("old", [0] * 4)] if renamed else [("job", [0, 0]), ("job-unplaced", [0, 0])])
    assert db.verify() == []


def test_joined_episodes_that_could_be_of_either_of_two_renamed_runs_are_refused(db, node):
    first, second = node(0), node(1)
    merge(db, first)
    db.rename("job", "old")
    with pytest.warns(rollbook.DataWarning, match=UNPLACED):
        merge(db, second)
    db.rename("job-unplaced", "late")
    merge(first, second)
    first.compact()
    merge(db, first)
    first.record(Counter, left, episodes=5, name="job", resume=True)
    with pytest.raises(rollbook.Error, match="joins parts of 2 runs here"):
        merge(db, first)
    assert numbers(db) == [("late", [1, 3]), ("old", [0, 2])]


def test_a_job_that_was_deleted_on_every_node_and_run_again(db, node):
    nodes = [node(part, anonymous(0), parts=3) for part in range(3)]
    for part, used in enumerate(nodes):
        used.delete("job")
        used.record(Counter, anonymous(1), episodes=6, seed=0, name="job", part=(part, 3))
    merge(db, *nodes)
    assert actions(db) == [("job", [1] * 6)]


def test_a_run_that_is_renamed_twice_gets_its_last_name_back_after_a_copy(db, node):
    merge(db, node(0), node(1))
    for old, new in itertools.pairwise(["job", "c", "a", "b"]):
        db.rename(old, new)
    copy_and_compact(db, node(0), node(1))
    assert actions(db) == [("b", [0] * 4), ("job", [0] * 4)]


@pytest.mark.filterwarnings(f"ignore:.*{UNPLACED}")
@pytest.mark.parametrize("seed", range(4))
def test_however_parts_arrive_none_is_lost_mixed_in_or_brought_back(db, node, seed):
    """The job runs three times. Each time, some parts are in before its run is closed, and the rest come later."""
    rng, arrived, waiting, kept = random.Random(seed), [], [], []

    def bring(part):
        action, number, place = part
        if part not in arrived:
            arrived.append(part)
            kept.extend([(action, number), (action, number + 3)])
        merge(db, place)
        if rng.random() < 0.3:
            db.compact()

    def episodes(run):
        return [(int(episode["action"][0]), episode.index) for episode in run]

    for action in range(3):
        waiting += [(action, number, node(number, anonymous(action), parts=3)) for number in range(3)]
        rng.shuffle(waiting)
        for _ in range(rng.randint(1, len(waiting))):
            bring(waiting.pop())
            bring(rng.choice(arrived))
        while waiting and "job" not in [run.name for run in db.runs()]:  # There is no run to close yet.
            bring(waiting.pop())
        for run in [run for run in db.runs() if run.name == "job"]:
            if rng.random() < 0.5:
                db.rename(run, f"old {action}")
            else:
                kept[:] = set(kept) - set(episodes(run))
                db.delete(run)
    for part in [*waiting, *arrived]:
        bring(part)
    assert sorted(episode for run in db.runs() for episode in episodes(run)) == sorted(kept)
    for run in db.runs():
        assert "unplaced" in run.name or len({action for action, _ in episodes(run)}) == 1


@pytest.fixture
def stored(tmp_path):
    """Opens a copy of a database that an earlier release wrote. Its name ends in that release's format."""
    return lambda name: rollbook.open(shutil.copytree(Path(__file__).parent / "old-jobs" / name, tmp_path / name))


def cart_pole(db, part, action):
    db.record("CartPole-v1", lambda _: action, episodes=4, seed=0, name="job", part=(part, 2), max_steps=2)
    return db


def test_format_2_still_tells_its_parts_by_their_times(stored):
    """Part 0 was merged and renamed. Part 1, which began before that, and a whole new run were then copied in."""
    db = stored("renamed-2")
    with pytest.warns(rollbook.DataWarning, match="run again.*compact"):
        assert actions(db) == [("job", [0] * 4)]
    db.compact()
    assert actions(db) == [("job", [1] * 4), ("old", [0] * 4)]
    db.delete("old")
    assert actions(db) == [("job", [1] * 4)] and db.verify() == []


def test_a_new_part_never_joins_a_run_that_format_2_closed(stored, tmp_path, monkeypatch):
    db = stored("renamed-2")
    db.compact()
    db.delete("job")
    monkeypatch.setattr("rollbook.schema.description.timestamp", lambda: "2001-01-01T00:00:00+00:00")
    copy_and_compact(db, cart_pole(rollbook.open(tmp_path / "slow"), 1, 1))
    assert actions(db) == [("job", [1, 1]), ("old", [0] * 4)]


def test_a_deletion_in_format_1_covers_all_the_old_parts_and_no_new_one(stored, tmp_path, monkeypatch):
    db, old = stored("deleted-1"), stored("part-1")
    deleted_at = datetime.fromisoformat(old.run("job").provenance["created_at"]).timestamp() + 60
    os.utime(*db.path.glob("runs/*/*"), (deleted_at, deleted_at))  # Git does not keep a file's time.
    with pytest.warns(rollbook.DataWarning, match="deleted here, so 2 more episodes"):
        merge(db, old)
    copy(db, old)
    assert db.runs() == []
    monkeypatch.setattr("rollbook.schema.description.timestamp", lambda: "2001-01-01T00:00:00+00:00")
    merge(db, *(cart_pole(rollbook.open(tmp_path / f"slow{part}"), part, 1) for part in (0, 1)))
    assert actions(db) == [("job", [1] * 4)]


def test_a_part_in_format_1_joins_a_new_one_and_is_deleted_with_it(db, stored, tmp_path):
    parts = [stored("part-1"), cart_pole(rollbook.open(tmp_path / "new"), 0, 0)]
    merge(db, *parts)
    assert actions(db) == [("job", [0] * 4)]
    db.delete("job")
    merge(db, *parts)
    assert db.runs() == []


@pytest.mark.parametrize("bring", [merge, copy])
@pytest.mark.parametrize("other", [{"policy": right}, {"env": Counter}, {"env": lambda: clipped(0.5)}])
def test_parts_with_another_policy_or_other_wrappers_are_another_run(db, node, bring, other):
    bring(db, node(0, env=lambda: clipped(1)), node(1, **{"env": lambda: clipped(1)} | other))
    assert sorted([episode.index for episode in run] for run in db.runs()) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("old_first", [False, True])
def test_weights_are_compared_only_between_parts_that_have_a_digest(db, stored, tmp_path, old_first):
    def record(place, weight, **options):
        policy = functools.partial(lambda weight, observation: 0, weight)
        place.record("CartPole-v1", policy, episodes=4, seed=0, name="job", max_steps=2, **options)
        return place

    old, new = stored("part-1"), record(rollbook.open(tmp_path / "new"), 7, part=(0, 2))
    assert "policy_digest" not in old.run("job").provenance and new.run("job").provenance["policy_digest"]
    merge(db, *([old, new] if old_first else [new, old]))
    with pytest.raises(rollbook.Error, match="other weights"):
        record(db, 8, resume=True)
    merge(db, record(rollbook.open(tmp_path / "other"), 8, part=(1, 2)))
    assert numbers(db) == [("job", [0, 1, 2, 3]), ("job", [1, 3])]


def test_a_part_on_a_disk_that_had_a_deleted_run_joins_the_others(db, node):
    used = node(0)
    used.delete("job")
    used.record(Counter, left, episodes=4, seed=0, name="job", part=(0, 2))
    merge(db, node(1), used)
    assert actions(db) == [("job", [0] * 4)]


def test_parts_with_short_ids_resume_and_merge_with_others(db, node, short_ids):
    old, resumed, other_policy = node(0), node(0), node(1, right)
    short_ids.undo()
    resumed.record(Counter, left, episodes=4, seed=0, name="job", part=(1, 2))
    merge(db, node(1), old, other_policy)
    assert actions(resumed) == [("job", [0] * 4)] and actions(db) == [("job", [0] * 4), ("job", [1, 1])]
    copy(old, other_policy)
    with pytest.warns(rollbook.DataWarning, match="policies 'left', 'right'"):
        old.runs()


def test_a_sweep_run_again_in_parts(db, clocks, tmp_path):
    (tmp_path / "model_1.pt").write_text("weights")
    for action in (0, 1):
        for part in (0, 1):
            place = rollbook.open(tmp_path / f"node{action}{part}")
            options = {"name": "curve", "episodes": 2, "seed": 0, "part": (part, 2)}
            place.sweep(Counter, lambda path, action=action: anonymous(action), tmp_path / "model_{step}.pt", **options)
            merge(db, place)
        assert actions(db) == [("curve/1", [action] * 2)]
        db.delete("curve/1")


@pytest.mark.parametrize("joining", [{"part": (1, 2)}, {"resume": True}])
def test_another_policy_is_refused(db, joining):
    run = db.record(Counter, left, episodes=2, seed=0, name="job", part=(0, 2))
    with pytest.raises(rollbook.Error, match="policy was 'left' and is now 'right'"):
        db.record(Counter, right, episodes=2, seed=0, name="job", **joining)
    assert len(run) == 1
