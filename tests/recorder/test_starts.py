"""`seeds=` and `reset_options=`."""

import copy
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import rollbook
from support import Counter, assert_same, plain_loop, shards

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # A worker cannot import this module.
SEEDS = [17, 2**64 - 1, 0, 5, 2**63]
GOALS = [{"goal": np.float32([number / 10])} for number in range(5)]


class Goal(Counter):
    """Observes the goal that it was reset with, which it takes out of the options and changes."""

    def reset(self, *, seed=None, options=None):
        self.given = copy.deepcopy(options)
        self.goal = options.pop("goal")
        return super().reset(seed=seed)

    def observe(self):
        self.goal += 1
        return self.goal.copy()


def starts(run):
    return [(episode.seed, episode["observation"][0].tolist()) for episode in run]


def native(observations):
    return np.zeros(len(observations), int)


WANT = [(seed, (options["goal"] + 1).tolist()) for seed, options in zip(SEEDS, GOALS, strict=True)]


@pytest.mark.parametrize(
    "more", [{}, {"num_envs": 2}, {"workers": 2}, {"num_envs": 3, "policy": rollbook.batched(native, native=True)}]
)
def test_each_episode_has_its_seed_and_options(db, more):
    run = db.record(Goal, **{"policy": "random"} | more, seeds=SEEDS, reset_options=GOALS)
    assert starts(run) == WANT and run.complete and run.provenance["seeds"] == SEEDS


def test_an_episode_is_the_one_that_its_seed_alone_gives(db):
    for episode in db.record("CartPole-v1", "random", seeds=SEEDS):
        assert episode._row["digest"] == db.record("CartPole-v1", "random", seed=episode.seed)[0]._row["digest"]


def test_parts_resume_merge_and_compact(db, tmp_path):
    given = {"seeds": SEEDS, "reset_options": GOALS, "name": "goals"}
    db.record(Goal, "random", part=(0, 3), **given)
    with rollbook.open(tmp_path / "other") as other:
        other.record(Goal, "random", part=(1, 3), **given)
        db.merge(other)
    db.compact()
    for change, message in [
        ({"seeds": SEEDS[::-1]}, "seeds was"),
        ({"seeds": None, "seed": 0}, "seed was null"),
        ({"reset_options": None}, "reset_options was"),
        ({"reset_options": [{"goal": np.float64(options["goal"])} for options in GOALS]}, "<f4.* is now .*<f8"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            db.record(Goal, "random", resume=True, **given | change)
    assert starts(db.record(Goal, "random", resume=True, **given | {"seeds": None})) == WANT
    assert len(db.runs()) == 1 and db.verify() == []


def test_a_job_that_is_deleted_and_run_again_is_another_run(db, tmp_path):
    job = {"seeds": SEEDS, "reset_options": GOALS, "name": "goals"}
    for part in range(2):
        db.record(Goal, "random", part=(part, 2), **job)
    db.delete("goals")
    for part in range(2):
        with rollbook.open(tmp_path / str(part)) as other:
            other.record(Goal, "random", part=(part, 2), **job)
            db.merge(other)
    assert list(map(starts, db.runs())) == [WANT]


def test_a_sweep_and_its_later_checkpoints(db, tmp_path):
    for step, more in [(1, {"seeds": iter(SEEDS)}), (2, {"resume": True})]:
        (tmp_path / f"{step}.pt").write_text(str(step))
        runs = db.sweep(Goal, lambda _: "random", tmp_path / "{step}.pt", name="s", reset_options=GOALS, **more)
    assert list(map(starts, runs)) == [WANT, WANT]


def test_a_training_callback(db):
    model = pytest.importorskip("stable_baselines3").A2C("MlpPolicy", Counter(), n_steps=2, device="cpu")
    callback = rollbook.sb3_callback(db, Goal, name="s", every=2, seeds=iter(SEEDS), reset_options=GOALS)
    model.learn(4, callback=callback)
    assert list(map(starts, db.runs())) == [WANT, WANT]


def test_options_reach_a_replay_as_they_reached_the_recording(db):
    options = {
        "goal": np.float16([0.1]),
        "cell": (1, [2.0, np.int8(3)], np.array(np.nan, ">f4")),
        "names": {7: np.array(["a", "é"]), (1, 2): None, "$type": "tuple"},
        "arrays": [np.zeros((0, 2), bool), np.array([2**64 - 1], np.uint64), np.float64(-np.inf), True, 2**70],
    }
    envs = [Goal() for _ in range(3)]
    run = db.record(envs[0], "random", episodes=2, seed=0, reset_options=options)
    with rollbook.open(db.path) as reopened:
        episode = reopened.run(run.id)[1]
        reopened.render(episode, envs[1])
        reopened.branch(episode, 1, "random", env=envs[2])
    assert [repr(env.given) for env in envs] == [repr(options)] * 3 and options["goal"] == np.float16(0.1)
    run = db.record(Goal, "random", seeds=SEEDS, reset_options=GOALS)
    db.render(run, Goal)
    assert starts(db.branch(run[3], 2, "random", env=Goal)) == [WANT[3]]


def test_seeds_as_a_query_returns_them(db):
    db.record(Counter(1), "random", seeds=np.array(SEEDS, np.uint64))
    found = db.sql("select seed from episodes order by episode")
    table = pa.table(found.arrow())
    columns = found.fetchnumpy()["seed"], table["seed"], list(table["seed"].to_numpy())
    for seeds in (found, found.fetchall(), table, *columns):
        assert [episode.seed for episode in db.record(Counter(1), "random", seeds=seeds, episodes=5)] == SEEDS


@pytest.mark.parametrize("policy", [lambda _: 0, rollbook.batched(native, native=True)])
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_vector_of_plain_environments_seeds_every_episode(db, mode, policy):
    env = gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode})
    run = db.record(env, policy, seeds=SEEDS)
    assert [episode.seed for episode in run] == SEEDS
    for episode in run:
        assert_same(
            episode["observation"], plain_loop(gym.make("CartPole-v1"), lambda _: 0, episode.seed)["observation"]
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"seeds": [1], "seed": 1}, "not both"),
        ({"seeds": [1, 2, 1]}, "repeats 1"),
        ({"seeds": [1, 2], "episodes": 3}, "seeds has 2 items.*episodes is 3"),
        ({"seeds": []}, "empty"),
        ({"seeds": 3}, "a list"),
        ({"seeds": [1.0]}, "whole number"),
        ({"seeds": [2**64]}, "whole number"),
        ({"seeds": [(None,)]}, "not known"),
        ({"seeds": [1], "reset_options": [{}, {}]}, "reset_options has 2 items.*seeds has 1"),
        ({"reset_options": [{}], "episodes": 2}, "episodes is 2"),
        ({"reset_options": "hard"}, "must be a dict"),
        ({"reset_options": {"a": [print]}}, r"reset_options\['a'\]\[0\] is <built-in"),
        ({"seeds": [1], "env": lambda: gym.make_vec("CartPole-v1", 2)}, "cannot seed each episode"),
        ({"seeds": [1], "env": lambda: gym.vector.SyncVectorEnv([Goal], autoreset_mode="SameStep")}, "cannot seed"),
        ({"reset_options": {}, "env": lambda: gym.vector.SyncVectorEnv([Goal])}, "reset_options needs"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(db, given, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(**{"env": Counter, "policy": "random"} | given)
    assert not db.path.exists()


def test_a_shard_does_not_grow_with_the_list_of_seeds(db):
    for count in (10, 100_000):
        run = db.record(Counter(1), "random", seeds=range(count), name=str(count), part=(count - 1, count))
    sizes = [path.stat().st_size for path in shards(db)]
    assert run[-1].seed == 99_999 and max(sizes) < min(sizes) + 1000
    with pytest.raises(rollbook.Error, match=r"99999.* is now .*100000") as caught:
        db.record(Counter(1), "random", seeds=[*range(99_999), 100_000], name="100000", resume=True)
    assert len(str(caught.value)) < 700


def test_diff_and_statistics_warn_of_runs_with_different_options(db):
    wide = {"low": -0.2, "high": 0.2}
    first = db.record("CartPole-v1", "random", seeds=[9, 3, 5], reset_options=[wide, None, wide], name="first")
    reordered = db.record("CartPole-v1", "random", seeds=[3, 5, 9], reset_options=[{}, wide, wide])
    without = db.record("CartPole-v1", "random", seeds=[9, 3, 5], name="without")
    assert rollbook.analysis.diff(first, reordered)["first_difference"].null_count == 3
    with pytest.warns(rollbook.DataWarning, match="in 2 of the pairs .* different reset_options"):
        rollbook.analysis.diff(first, without)
    with pytest.warns(rollbook.DataWarning, match=r"different settings.*\(reset_options\)"):
        rollbook.analysis.summary(db.sql("from episodes where run in ('first', 'without')"), by=[])


def test_a_resume_that_leaves_seeds_out_is_refused_on_a_vector_that_cannot_seed_each_episode(db):
    db.record("CartPole-v1", "random", seeds=[9, 3, 5, 11], name="run", part=(0, 2))
    vector = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")], autoreset_mode="SameStep")
    with pytest.raises(rollbook.Error, match="cannot seed each episode"):
        db.record(vector, "random", name="run", resume=True)
    assert [episode.seed for episode in db.record("CartPole-v1", "random", name="run", resume=True)] == [9, 3, 5, 11]
