"""What tells an outcome in advance."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import rollbook
from reference_envs import Together
from rollbook import analysis


def store(db, name, observations, wins, seeds=None, tags=None):
    """An episode for each array of observations [T + 1, ...]. Its last step reports the win, and is rewarded by it."""
    with db.writer(name, tags=tags) as writer:
        for number, (observed, win) in enumerate(zip(observations, wins, strict=True)):
            steps = len(observed) - 1
            info = [{}] * (steps - 1) + [{} if win is None else {"success": bool(win)}]
            reward, seed = np.eye(steps)[-1] * bool(win), None if seeds is None else int(seeds[number])
            writer.add_episode(
                observed, np.zeros(steps, int), reward, terminated=True, truncated=False, info=info, seed=seed
            )
    return writer.run


def by_feature(table):
    return {row.pop("feature"): row for row in table.to_pylist()}


@pytest.mark.usefixtures("any_blocks")
def test_a_planted_cause_comes_first(db):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(200, 3, 30)).round(1)
    wins = observations[:, 0, 4] < 0.45
    table = analysis.predictors(store(db, "run", observations, wins))
    first, *others = table.to_pylist()
    assert first == {"feature": "observation[4]", "auc": 0, "threshold": pytest.approx(0.45), "p": 1 / 2000}
    assert min(row["p"] for row in others) > 0.05
    assert (np.diff(np.abs(table["auc"].to_numpy() - 0.5)) <= 1e-12).all()
    for number, values in enumerate(observations[:, 0].T):
        expected = mannwhitneyu(values[wins], values[~wins]).statistic / wins.sum() / (~wins).sum()
        assert by_feature(table)[f"observation[{number}]"]["auc"] == pytest.approx(expected)
    assert analysis.predictors(list(db.episodes())[::-1], "total_reward > 0.5").equals(table)


def test_p_is_that_of_the_exact_test_for_one_feature(db):
    values, wins = np.arange(12.0), np.array([0, 0, 1, 0, 0, 1, 0, 1, 0, 1, 1, 1], bool)
    [row] = analysis.predictors(store(db, "run", np.column_stack([values, values]), wins)).to_pylist()
    assert row["p"] == pytest.approx(mannwhitneyu(values[wins], values[~wins], method="exact").pvalue, abs=0.02)


def test_the_first_steps_tell_but_the_ending_does_not(db):
    wins = np.arange(40) % 2
    observations = [np.append([0.0, 5 * win, 0, 1][: 2 + n % 3], 9 * win) for n, win in enumerate(wins)]
    run = store(db, "run", observations, wins)
    table = analysis.predictors(run, until=2, columns=["observation", "reward"])
    assert by_feature(table) == {"max(observation)": {"auc": 1, "threshold": 2.5, "p": 1 / 2000}}
    assert b"26 of the 40 episodes have an outcome and are longer than 2 steps" in table.schema.metadata[b"note"]
    with pytest.raises(rollbook.Error, match="reward is not known at the reset"):
        analysis.predictors(run, columns="reward")


def test_a_setting_is_found_among_runs_on_the_same_seeds(db):
    rng = np.random.default_rng(1)
    starts = rng.normal(size=(40, 2, 5))
    for wind, kind, rate in [(0, "a", 0.9), (10, "b", 0.8), (20, "a", 0.1)]:
        store(db, f"wind{wind}", starts, rng.random(40) < rate, range(40), {"wind": wind, "kind": kind, "same": 1})
    found = by_feature(analysis.predictors(db.episodes()))
    assert next(iter(found)) == "tags.wind" and found["tags.wind"]["threshold"] == 15 and found["tags.wind"]["p"] < 0.01
    assert set(found) == {"tags.wind", 'tags.kind = "a"', *(f"observation[{n}]" for n in range(5))}
    assert len(analysis.predictors(db.episodes(), columns=[])) == 2
    assert len(analysis.predictors(db.episodes(), columns="observation[3]")) == 3


def test_chance_is_not_reported_where_episodes_share_seeds(db):
    """The outcome is a coin for each seed. Taken as independent, 6 runs on those seeds would nearly always pass."""
    starts = np.random.default_rng(2).normal(size=(30, 2, 100))
    for wind in range(6):
        store(db, f"wind{wind}", starts[: 30 - wind], [1] * (30 - wind), range(30 - wind), {"wind": wind % 2})
    coins = [f"md5_number('{trial} ' || seed) % 2 = 0" for trial in range(40)]
    assert sum(min(analysis.predictors(db.episodes(), coin)["p"].to_pylist()) < 0.05 for coin in coins) <= 4


def test_a_column_that_saw_the_whole_episode_is_named(db):
    run = db.record("CartPole-v1", "random", episodes=30, seed=0)
    db.add_columns(run, lambda one: {"to_go": one["reward"][::-1].cumsum()[::-1]}, name="v")
    notes = [analysis.predictors(run, "length < 20", columns=one).schema.metadata for one in (None, "derived.v.to_go")]
    assert [b"derived.v was computed from whole episodes" in note[b"note"] for note in notes] == [False, True]


def test_a_run_that_was_recorded_again_is_no_new_evidence(db):
    for again in range(3):
        for wind, wins in enumerate([[1, 1, 1, 0], [0, 0, 0, 0]]):
            store(db, f"{wind}/{again}", np.full((4, 2), wind), wins, range(4), {"wind": wind})
    assert analysis.predictors(db.episodes(), columns=[])["p"][0].as_py() == pytest.approx(2 / 8, abs=0.03)


def test_the_step_of_a_branch_is_a_feature_and_its_copied_steps_count_once(db):
    """Pushed one way from step 0, the pole falls at step 8 to 11. Only the earliest branch can be long."""
    parent = db.record("CartPole-v1", lambda _: 0, seed=0)[0]
    run = db.branch(parent, [0, 5, 6], "random", episodes=20, seed=0)
    assert by_feature(analysis.predictors(run, "length > 14"))["branch_step"]["threshold"] == 2.5
    found = by_feature(analysis.predictors(run, "episode < 20", until=4))
    assert found.pop("branch_step") == {"auc": 0, "threshold": 2.5, "p": 1 / 2000}
    # The other 40 episodes have the same first steps, which are only two prefixes beside a third.
    assert found["last(observation[1])"]["auc"] > 0.9 and min(row["p"] for row in found.values()) > 0.3


def test_fields_agents_and_arguments_are_named(db):
    with db.writer("dict") as writer:
        for number in range(8):
            observation = {"goal": np.full((2, 2, 2), number), "name": ["a", "b"]}
            writer.add_episode(observation, [0], [number // 4], terminated=True, truncated=False)
    names = analysis.predictors(writer.run, "total_reward")["feature"].to_pylist()
    assert names == [f"observation.goal[{i}, {j}]" for i in (0, 1) for j in (0, 1)]
    runs = [
        db.record("Pendulum-v1", "random", episodes=6, seed=0, max_steps=2, env_kwargs={"g": g}, tags={"g": g})
        for g in (1, 9)
    ]
    assert analysis.predictors([*runs[0], *runs[1]], "tags.g > 5", columns=[])["feature"].to_pylist() == [
        "env_kwargs.g"
    ]
    names = analysis.predictors(db.record(Together, "random", episodes=8, seed=0), "episode % 2", columns="action")
    assert names["feature"][0].as_py().endswith(": action")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "length + 1"}, "must be 0 or 1, and length \\+ 1 is 2"),
        ({"outcome": "length > 0"}, "nothing to tell apart"),
        ({"outcome": "reported_return"}, "0 of the 3 episodes have an outcome"),
        ({"outcome": "sucess"}, "sucess"),
        ({"until": 1}, "longer than 1 steps"),
        ({"until": -1}, "until must be"),
        ({"columns": "observatoin"}, "observation"),
        ({"columns": "action"}, "no setting or column differs"),
        ({}, "10,201 numbers a step"),
    ],
)
def test_what_is_refused(db, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.predictors(store(db, "run", np.zeros((3, 2, 101, 101), np.uint8), [0, 1, None]), **options)
