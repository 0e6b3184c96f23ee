import collections
import math

import numpy as np
import pytest
from gymnasium.spaces import MultiBinary, MultiDiscrete
from pettingzoo.classic import tictactoe_v3

import rollbook
from rollbook import analysis
from rollbook.analysis.stats import batches
from support import Counter, Scripted, write

LN2 = math.log(2)


def every_step(row):
    return lambda length: np.array([row] * length)


def measured(episodes, **options):
    [row] = analysis.diagnostics(episodes, **options).to_pylist()
    return row


def test_entropy_and_kl_by_hand():
    assert analysis.entropy([[1, 0], [0.5, 0.5], [0.25, 0.25]]) == pytest.approx([0, LN2, LN2])
    p, q = [[1, 0], [0.5, 0.5], [0.5, 0.5]], [[0.5, 0.5], [1, 0], [0.25, 0.75]]
    assert analysis.kl(p, q) == pytest.approx([LN2, math.inf, math.log(4 / 3) / 2])


def test_an_absent_step_is_nan_and_not_zero():
    probs = np.ma.array([[1.0, 0], [0, 0]], mask=[[0, 0], [1, 1]])
    for found in (analysis.entropy(probs), analysis.kl(probs, [[1, 0]] * 2), analysis.kl([[1, 0]] * 2, probs)):
        np.testing.assert_array_equal(found, [0, np.nan])


def test_disagreement_of_identical_and_opposite_heads():
    assert analysis.disagreement([[[0.3, 0.7]] * 2, [[1, 0], [0, 1]]]) == pytest.approx([0, LN2])


def test_returns_to_go_leave_the_rewards_as_they_were():
    rewards = np.array([1.0, 2, 4])
    assert analysis.returns_to_go(rewards, 0.5).tolist() == [3, 4, 4]
    assert analysis.returns_to_go(rewards, 0.5, tail=8).tolist() == [4, 6, 8]
    assert rewards.tolist() == [1, 2, 4]


def test_top_clusters_and_the_remainder():
    memberships = [[0.125, 0.75, 0], [0.125, 0, 0.25]]
    assert analysis.top_clusters(memberships, 2, remainder=True).to_pydict() == {
        "cluster": [1, 0, None],
        "mean": [0.375, 0.125, 0.375],
        "leading": [0.5, 0, 0.5],
    }
    assert analysis.top_clusters(memberships)["cluster"].to_pylist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (analysis.entropy, [[[2.0, -1.0]]], "take their softmax"),
        (analysis.entropy, ["probs"], "array of numbers"),
        (analysis.kl, [[[1, 0]], [[1, 0, 0]]], "one shape"),
        (analysis.disagreement, [[[1, 0]]], "heads"),
        (analysis.returns_to_go, [[1], 1.5], "from 0 to 1"),
        (analysis.top_clusters, [[[0.5, math.nan]]], "NaN on 1 of the 1 steps"),
        (analysis.diagnostics, [[]], "no finished episodes"),
        (analysis.action_use, ["ppo"], "expected a run"),
    ],
)
def test_mistakes(function, arguments, message):
    with pytest.raises(rollbook.Error, match=message):
        function(*arguments)


def test_logits_are_masked_as_the_policy_masked_them(db):
    run = write(db, logits=every_step([1000.0, 1000, 1005]), action_mask=every_step([1, 1, 0]))
    assert measured(run)["entropy"] == pytest.approx(LN2)


def test_a_mask_for_each_dimension_may_be_a_tuple(db):
    def policy(observation):
        logits = np.array([[0.0, 0, 0], [9, 0, 0]])
        return rollbook.Decision(np.zeros(2, int), logits=logits, action_mask=(np.ones(3), np.array([1.0, 0, 0])))

    env = Scripted([0] * 5, action_space=MultiDiscrete([3, 3]))
    assert measured(db.record(env, policy))["entropy"] == pytest.approx(math.log(3))


def test_a_column_of_tuples_is_not_read_transposed(db):
    run = db.record(Counter(4), lambda _: rollbook.Decision(0, probs=(0.5, 0.5)))
    for measure in (lambda: analysis.entropy(run[0]["probs"]), lambda: analysis.diagnostics(run)):
        with pytest.raises(rollbook.Error, match="a tuple of arrays"):
            measure()
    assert analysis.entropy((0.5, 0.5)) == pytest.approx(LN2)


def test_the_labels_of_an_action_vector_do_not_name_its_values(db):
    env = Scripted([0] * 3, action_space=MultiBinary(2))
    run = db.record(env, lambda _: np.int8([1, 0]), labels={"action": ["fire", "jump"]})
    found = analysis.action_use(run)
    assert found["label"].to_pylist() == [None] * 4 and found["share"].to_pylist() == [0, 1, 1, 0]


def test_the_action_shape_separates_heads_from_dimensions(db):
    opposed = [[1.0, 0], [0, 1]]
    heads = measured(write(db, "heads", probs=every_step(opposed)))
    dimensions = measured(write(db, "dimensions", probs=every_step(opposed), action=every_step([0, 1])))
    both = measured(write(db, "both", probs=every_step([[[1.0, 0]] * 3, [[0, 1]] * 3]), choice=every_step([0, 0, 0])))
    assert (heads["entropy"], heads["disagreement"]) == pytest.approx((LN2, LN2))
    assert (dimensions["entropy"], dimensions["disagreement"]) == (0, None)
    assert (both["entropy"], both["disagreement"]) == pytest.approx((3 * LN2, 3 * LN2))


def test_a_gaussian(db):
    row = measured(write(db, mean=every_step([0.0, 5]), std=every_step([1.0, 2])))
    assert row["entropy"] == pytest.approx(math.log(2 * math.pi * math.e) + LN2)


@pytest.mark.parametrize("max_steps", [None, 4])
def test_a_perfect_critic_has_no_error_even_if_the_episode_is_cut_short(db, max_steps):
    def policy(observation):
        return rollbook.Decision(0, value=sum(0.9**k for k in range(8 - int(observation[0]))))

    row = measured(db.record(Counter(8), policy, gamma=0.9, max_steps=max_steps))
    assert (row["value_bias"], row["value_rmse"]) == pytest.approx((0, 0), abs=1e-12)
    assert row["entropy"] is None


def test_a_branch_is_measured_on_the_steps_that_its_policy_decided(db):
    def policy(observation):
        outputs = {"logits": [0.0, 0, 9], "action_mask": [1, 1, 0]}
        return rollbook.Decision(1, value=sum(0.9**k for k in range(8 - int(observation[0]))), **outputs)

    run = db.branch(db.record(Counter(8), lambda _: 0, gamma=0.9, seed=0)[0], 3, policy, env=Counter(8))
    row = measured(run)
    assert (row["entropy"], row["value_rmse"]) == pytest.approx((LN2, 0), abs=1e-12)
    run = db.branch(run[0], 6, lambda _: rollbook.Decision(1, choice=2), env=Counter(8))
    assert analysis.action_use(run).select(["action", "steps"]).to_pylist() == [{"action": 2, "steps": 2}]
    assert math.isnan(measured(write(db, value=lambda _: [1, math.nan, 1]))["value"])


def test_an_optimistic_critic(db):
    row = measured(write(db, value=lambda _: [[6.0], [2.0], [1.0]]), gamma=1)
    assert [row[name] for name in ("value", "realised_return", "value_bias", "value_rmse")] == [3, 2, 1, math.sqrt(3)]


def test_a_column_that_some_runs_lack_is_reported(db):
    write(db, "has", probs=every_step([0.5, 0.5]), old=every_step([0.25, 0.75]))
    write(db, "lacks", probs=every_step([0.5, 0.5]))
    with pytest.warns(rollbook.DataWarning, match="run 'lacks' has no old in 1 of its episodes"):
        found = analysis.diagnostics(db.episodes(order_by="run"), against="old")
    assert found["kl"].to_pylist() == [pytest.approx(math.log(4 / 3) / 2), None]
    with pytest.raises(rollbook.Error, match="Did you mean 'probs'"):
        analysis.diagnostics(db.run("has"), column="prob")


def test_action_use_lists_what_was_never_taken(db):
    run = db.record(Counter(4), lambda seen: 2 * int(seen[0] > 0), episodes=2, labels={"action": list("abc")})
    assert analysis.action_use(run).select(["action", "label", "steps", "share"]).to_pydict() == {
        "action": [0, 1, 2],
        "label": ["a", "b", "c"],
        "steps": [2, 0, 6],
        "share": [0.25, 0, 0.75],
    }


def test_action_use_counts_the_choice_in_each_dimension(db):
    run = write(db, action=every_step([0.5, 0.5]), choice=lambda _: [[0, 1], [0, 1], [1, 1]])
    found = analysis.action_use(run).to_pylist()
    assert [(row["dimension"], row["action"], row["steps"]) for row in found] == [(0, 0, 2), (0, 1, 1), (1, 1, 3)]
    with pytest.raises(rollbook.Error, match="not whole numbers"):
        analysis.action_use(write(db, "continuous", action=every_step([0.5])))


def plain_measures(episode, gamma):
    probs, values, rewards = episode["probs"], episode["value"].tolist(), episode["reward"].tolist()
    following, errors = 0.0 if episode.terminated else values.pop(), []
    for value, reward in reversed(list(zip(values, rewards, strict=False))):
        following = reward + gamma * following
        errors.append(value - following)
    bias = sum(errors) / len(errors) if errors else None
    return [episode.run.name, episode.index, len(episode), -(probs * np.log(probs)).sum() / len(probs), bias]


def test_many_episodes_at_once_agree_with_one_at_a_time(db, monkeypatch):
    monkeypatch.setattr(batches, "_STEPS_AT_ONCE", 50)
    rng = np.random.default_rng(0)
    for name, choices in {"a": 2, "b": 3}.items():
        with db.writer(name) as writer:
            for length, ended in rng.integers([1, 0], [20, 2], (40, 2)).tolist():
                outputs = {"probs": rng.dirichlet(np.ones(choices), length), "value": rng.random(length)}
                outputs |= {"extra": np.ones(length)} if length % 3 else {}  # So that layouts alternate.
                steps = np.zeros(length + 1), rng.integers(choices, size=length), rng.random(length)
                writer.add_episode(*steps, terminated=bool(ended), truncated=not ended, **outputs)
    run, stale = db.run("a"), list(db.run("b"))
    db.delete([run[3], stale.pop()])
    db.compact()
    for episodes in (run, db.episodes(order_by="length"), [run[5], *stale[::-3], run[5], run[0]]):
        found = analysis.diagnostics(episodes, gamma=0.9).select(["run", "episode", "length", "entropy", "value_bias"])
        for row, episode in zip(found.to_pylist(), episodes, strict=True):
            assert list(row.values()) == pytest.approx(plain_measures(episode, 0.9))
        taken = collections.Counter((one.run.name, action) for one in episodes for action in one["action"].tolist())
        used = analysis.action_use(episodes).to_pylist()
        assert {(row["run"], row["action"]): row["steps"] for row in used if row["steps"]} == taken


def test_each_agent_of_each_episode_has_a_row(db):
    run = db.record(tictactoe_v3.env, "random", episodes=3, seed=0)
    rows = analysis.diagnostics(run).select(["episode", "agent", "length"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        (episode.index, agent, len(episode.agent(agent))) for episode in run for agent in episode.agents
    ]
    assert analysis.action_use(run[1].agent("player_2"))["agent"].unique().to_pylist() == ["player_2"]
