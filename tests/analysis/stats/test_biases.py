"""Statistics name what biases them. Any warning that a test does not expect fails it."""

import gc

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook import analysis
from support import data_warnings, write


def warned(match, function, *args, **options):
    with data_warnings(match) as caught:
        result = function(*args, **options)
    assert len(caught) == 1
    return result


def test_a_vector_loop_that_stops_early_and_its_cure(db):
    envs = db.wrap(gym.make_vec("CartPole-v1", 16, vectorization_mode="sync"), name="v")
    envs.reset(seed=0)
    envs.action_space.seed(0)
    first_lengths, t = np.zeros(16), 0
    while not first_lengths.all():
        ended, t = envs.step(envs.action_space.sample())[2], t + 1
        first_lengths[ended & (first_lengths == 0)] = t
    envs.close()
    result = warned("interrupted episodes are left out of run 'v'", analysis.summary, db.sql("from episodes").df())
    assert b"interrupted" in result.schema.metadata[b"note"]
    assert analysis.summary(db.sql("from episodes where episode < 16"))["mean"][0].as_py() == first_lengths.mean()


def test_deleted_episodes(db):
    db.delete(write(db, "a", (1, 2, 3))[0])
    write(db, "b", (1, 2))
    warned(r"deleted from run 'a' \(1\)", analysis.summary, db.sql("from episodes"))
    warned("deleted", analysis.return_distribution, db.sql("from episodes"))
    assert len(analysis.summary(db.sql("from episodes where run = 'b'"))) == 1


def test_rows_get_the_same_notes_after_their_database_is_closed(tmp_path):
    def notes(rows):
        with data_warnings() as caught:
            result = analysis.summary(rows)
        return result.schema.metadata[b"note"], [str(warning.message) for warning in caught]

    with rollbook.open(tmp_path / "closed") as db:
        db.delete(write(db, "a", (1, 2) * 9, info=lambda n: [{"episode": {"r": 7}}] * n)[0])
        rows = db.sql("from episodes").df()
        before = notes(rows)
    del db
    gc.collect()
    assert notes(rows) == before and len(before[1]) == 3


def test_a_run_without_rewards_does_not_excuse_a_gap_in_another_table(db):
    with db.writer("demos") as writer:
        writer.add_episode([0, 0], [0], None, terminated=True, truncated=False)
    write(db, "a", (1, 2))
    fetched = db.sql("select run, total_reward from episodes").df()
    assert warned("have no rewards", analysis.summary, fetched)["mean"].to_pylist() == [1.5]
    own = {"run": ["mine"] * 2, "total_reward": [1, None]}
    assert np.isnan(warned("missing", analysis.summary, own)["mean"][0].as_py())


def test_copies_of_four_episodes(db):
    write(db, "a", (1, 2, 3, 4) * 25)
    result = warned("only 4 of the 100 episodes of run 'a' differ", analysis.summary, db.sql("from episodes"))
    assert result["n"].to_pylist() == [100]


def test_copies_under_different_seeds(db):
    db.record(lambda: gym.make("FrozenLake-v1", is_slippery=False), lambda _: 1, episodes=20, seed=0, name="lake")
    warned("only 1 of the 20 episodes", analysis.summary, db.sql("from episodes"))


def test_repeats_by_chance_are_not_copies_but_a_seed_used_twice_is(db):
    def make():
        return gym.make("FrozenLake-v1", desc=["SH", "FG"], is_slippery=False)

    run = db.record(make, "random", episodes=150, seed=0, name="a")
    assert len({tuple(episode["action"]) for episode in run}) < 90
    assert b"differ" not in analysis.summary(db.sql("from episodes")).schema.metadata[b"note"]
    db.record(make, "random", episodes=150, seed=0, name="b")
    for value in ("length", "total_reward"):
        twice = analysis.summary(db.sql("from episodes"), value, by=None)
        [once] = analysis.summary(db.sql("from episodes", runs="a"), value).to_pylist()
        assert (twice["low"][0].as_py(), twice["high"][0].as_py()) == pytest.approx((once["low"], once["high"]))
        assert b"150 of the table" in twice.schema.metadata[b"note"]


def test_equal_returns_are_not_copies(db):
    db.record("CartPole-v1", lambda o: int(o[2] + 0.3 * o[3] > 0), episodes=20, seed=0, max_steps=10)
    result = analysis.summary(db.sql("from episodes"))
    assert result["std"].to_pylist() == [0] and b"differ" not in result.schema.metadata[b"note"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "different environments.*'CartPole-v1', 'Pendulum-v1'"),
        ("Pendulum-v1", {"env_kwargs": {"g": 1.0}}, r"different settings.*\(env_kwargs\)"),
    ],
)
def test_groups_and_comparisons_that_span_environments(db, env, options, message):
    db.record("Pendulum-v1", "random", episodes=3, seed=0, max_steps=4, name="a", tags={"step": 1})
    db.record(env, "random", episodes=3, seed=0, max_steps=4, name="b", tags={"step": 2}, **options)
    rows = db.sql("from episodes")
    warned(message, analysis.summary, rows, by=None)
    warned(message, analysis.paired_difference, rows, baseline="a")
    warned(message, analysis.probability_of_improvement, rows, "length", by="run", task=None)
    warned(message, analysis.learning_curve, rows, x="tags.step")
    assert len(analysis.summary(rows)) == 2


def test_scaled_rewards(db):
    def make():
        return gym.wrappers.TransformReward(
            gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")), lambda r: r / 4
        )

    run = db.record(make, "random", episodes=5, seed=0)
    warned("reported_return differs from the stored return", analysis.summary, db.sql("from episodes"))
    [row] = analysis.summary(db.sql("from outcomes"), "reported_return").to_pylist()
    assert row["mean"] == np.mean([len(episode) for episode in run])
    with pytest.raises(rollbook.Error, match="from outcomes"):
        analysis.summary(db.sql("from episodes"), "reported_return")


def test_only_episodes_that_have_an_outcome_count(db):
    write(db, "a", (1, 2, 3, 4), info=lambda n: [{"success": n > 2} if n > 1 else {}] * n)
    result = analysis.summary(db.sql("from outcomes"), "success")
    assert (result["n"][0].as_py(), result["mean"][0].as_py()) == (3, 2 / 3)
    assert b"3 of the 4 rows" in result.schema.metadata[b"note"]
    assert analysis.summary(db.sql("select run, success from outcomes"), "success")["mean"][0].as_py() == 2 / 3
    own = {"run": list("aaa"), "success": [1, None, 0]}
    for rows in (own, db.sql("from own", tables={"own": own})):
        assert np.isnan(warned("missing.* 1 of the 3", analysis.summary, rows, "success")["mean"][0].as_py())
    write(db, "b")
    assert len(warned("no row of run 'b'", analysis.summary, db.sql("from outcomes"), "success")) == 1
    with pytest.raises(rollbook.Error, match=r"info\.episode\.r"):
        analysis.summary(db.sql("from outcomes"), "reported_return")


def test_nan_stays_in_figures():
    rows = {"run": list("aaab"), "step": [1, 2, 3, 1], "x": [1, np.nan, 3, 2]}
    ax = warned("NaN", analysis.learning_curve, rows, value="x", x="step", by="run").axes[0]
    assert [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "x"] == [2]
    assert "not finite" in ax.get_title("right")
    profile = warned("NaN", analysis.performance_profile, rows, "x", by="run", task=None)
    legend = analysis.profile_plot(profile).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["a (not finite)", "b"]


def test_settings_are_checked_within_each_environment(db):
    for env, limit in [("CartPole-v1", 3), ("CartPole-v1", 4), ("Acrobot-v1", 5)]:
        db.record(env, "random", episodes=2, seed=limit, max_steps=limit)
    rows = db.sql("from episodes")
    for options in ({"by": "env"}, {"by": None, "unit": "env"}):
        warned(r"compared in env 'CartPole-v1' \(max_steps\)\. ", analysis.summary, rows, **options)
