import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook import Decision
from support import Counter, assert_same, plain_loop


def balance(observation):
    return Decision(int(observation[2] + observation[3] > 0), probs=[0.5, 0.5])


def following(actions, then):
    """For `plain_loop`: these actions, and then a policy's."""
    queue = list(actions)
    return lambda observation: queue.pop(0) if queue else then(observation)


def assert_plays(episode, want):
    for column in ("observation", "action", "reward"):
        assert_same(episode[column], want[column])


def leftovers(db):
    return {path.parent.name for path in db.path.glob("runs/*/*")} - {run.id for run in db.runs()}


@pytest.fixture
def parent(db):
    labels = {"probs": ["left", "right"]}
    return db.record("CartPole-v1", "random", episodes=2, seed=3, max_steps=40, gamma=0.5, name="parent", labels=labels)


@pytest.mark.filterwarnings("ignore:labels names")
@pytest.mark.parametrize(("step", "action"), [(0, None), (0, 1), (4, None), (4, 0), (4, np.int32(1))])
def test_it_equals_a_plain_loop(db, parent, step, action):
    run = db.branch(parent[1], step, balance, action=action, name="what if", tags={"why": "test"})
    settled = [*parent[1]["action"][:step], *([] if action is None else [int(action)])]
    want = plain_loop(gym.make("CartPole-v1"), following(settled, lambda seen: balance(seen).action), 4, max_steps=40)
    [episode] = run
    assert_plays(episode, want)
    assert (episode.seed, episode.truncated, run.complete, run.tags) == (4, len(episode) == 40, True, {"why": "test"})
    assert np.ma.getmaskarray(episode["probs"])[:, 0].tolist() == [t < len(settled) for t in range(len(episode))]
    assert run.labels == parent.labels
    found = "select parent, discounted_return from settings join episodes using (run_id) where parent is not null"
    assert db.sql(found).fetchall() == [
        ({"run_id": parent.id, "episode": 1, "step": step}, pytest.approx(2 - 0.5 ** (len(episode) - 1)))
    ]


def test_a_policy_has_the_replayed_steps_in_its_memory(db):
    def total(observation, context):
        context.memory["sum"] = context.memory.get("sum", 0) + int(observation[0])
        return Decision(0, total=context.memory["sum"], step=context.t)

    stored = db.record(Counter(5), lambda _: 2)[0]
    for policy in (total, rollbook.batched(lambda seen, context: [total(seen[0], context[0])])):
        episode = db.branch(stored, 2, policy, action=1, env=Counter(5))[0]
        assert episode["action"].tolist() == [2, 2, 1, 0, 0]
        assert episode["total"].tolist() == [None, None, None, 6, 10] and episode["step"][3] == 3


def test_seed_seeds_only_the_policy(db):
    class Noisy(Counter):
        def observe(self):
            return np.random.rand(1).astype(np.float32)

    stored = db.record(Noisy(20), lambda _: 0, seed=1)[0]
    before = np.random.get_state()[1].copy()
    first, again = (
        db.branch(stored, 5, lambda _: np.random.randint(3), env=Noisy(20), episodes=3, seed=7) for _ in range(2)
    )
    assert_same(np.random.get_state()[1], before)
    assert_same(first.read("action"), again.read("action"))
    for number, episode in enumerate(first):
        assert_same(episode["observation"], stored["observation"])
        assert (
            episode["action"].tolist() == [0] * 5 + np.random.RandomState(7 + number).randint(3, size=20)[5:].tolist()
        )
    with pytest.warns(rollbook.DataWarning, match="deterministic policy repeats itself"):
        db.branch(stored, 5, lambda _: 1, env=Noisy(20), episodes=2)


def test_with_the_parents_policy_and_seed_it_is_the_parent(db):
    stored = db.record("CartPole-v1", "random", seed=5)[0]
    assert db.branch(stored, len(stored) - 1, "random", seed=5)[0]._row["digest"] == stored._row["digest"]


def test_a_branch_of_a_branch_and_its_frames_with_actions_of_two_precisions(db, tmp_path):
    def steer(observation):
        return np.array([-0.3 * float(observation[2])])

    options = {"x_init": 1.0, "y_init": 0.5}
    stored = db.record("Pendulum-v1", "random", seed=0, max_steps=9, env_kwargs={"g": 5.0}, reset_options=options)[0]
    child = db.branch(stored, 2, steer, action=[0.1])[0]
    grandchild = db.branch(child, 6, lambda _: np.float32([0.7]))[0]
    env = gym.make("Pendulum-v1", g=5.0)
    observations = [env.reset(seed=0, options=options)[0]]
    actions = [*stored["action"][:2], np.float32([0.1])]
    for t in range(9):
        actions += [] if t < 3 else [steer(observations[-1]) if t < 6 else np.float32([0.7])]
        observations.append(env.step(actions[t])[0])
    assert_same(grandchild["observation"], np.array(observations))
    assert_same(list(grandchild._rows("action")), actions)
    assert_same(grandchild.read("action", 1, 8), np.array(actions[1:8]))
    found = db.sql("select action from steps order by t", runs=grandchild.run).fetchall()
    assert [action for (action,) in found] == np.array(actions).tolist()
    chosen = {"where": "run_id = ?", "params": [grandchild.run.id]}
    with pytest.warns(rollbook.DataWarning, match="leaves out 'reset_options'"):
        db.export(tmp_path / "steps.npz", format="npz", **chosen)
    db.export(tmp_path / "steps-v0", format="minari", **chosen)
    assert_same(np.load(tmp_path / "steps.npz")["action"], np.array(actions))
    assert_same(db.import_(tmp_path / "steps-v0")[0]["action"], np.array(actions))
    db.render(grandchild)
    assert len(grandchild["frame"]) == 10 and grandchild.run.provenance["env_kwargs"] == {"g": 5.0}


def test_frames_cover_the_whole_episode(db):
    stored = db.record(Counter(), "random", seed=1, frames=True)[0]
    assert_same(db.branch(stored, 2, "random", env=Counter(), frames=True)[0]["frame"], stored["frame"])


def test_a_vectors_episode_keeps_the_registered_time_limit(db):
    stored = db.record(gym.make_vec("MountainCar-v0", 1, "sync"), "random", seed=0)[0]
    assert len(db.branch(stored, 199, "random")[0]) == 200


class Drifting(Counter):
    """From its `fails`-th reset on, step 2 gives something else."""

    def __init__(self, fails, what):
        super().__init__(5)
        self.fails, self.what = fails, what

    def reset(self, **arguments):
        self.fails -= 1
        return super().reset(**arguments)

    def step(self, action):
        result = list(super().step(action))
        if self.t == 3 and self.fails <= 0:
            result[self.what] += 1
        return tuple(result)


@pytest.mark.parametrize("fails", [1, 3])
@pytest.mark.parametrize(
    ("what", "message"), [(0, "step 2: the observation"), (1, "step 2: the reward is 2.0"), (2, "ended after 3 steps")]
)
def test_a_replay_that_departs_is_refused_and_leaves_no_run(db, fails, what, message):
    stored = db.record(Counter(5), "random", name="parent")[0]
    with pytest.raises(rollbook.Error, match=f"episode 0 of run 'parent' diverged.*{message}"):
        db.branch(stored, 3, "random", env=Drifting(fails, what), episodes=4, name="child")
    assert [run.name for run in db.runs()] == ["parent"] and not leftovers(db)
    assert len(db.branch(stored, 2, "random", env=Drifting(fails, what), name="child")) == 1


def test_an_environment_that_may_differ_after_the_step_is_warned_of(db):
    stored = db.record(gym.wrappers.ClipReward(gym.make("CartPole-v1", max_episode_steps=4), 0, 0.5), "random")[0]
    with pytest.warns(rollbook.DataWarning, match="lacks the wrappers 'ClipReward'"):
        db.branch(stored, 0, "random")
    stored = db.record(gym.make("CartPole-v1", max_episode_steps=4), "random")[0]
    with pytest.warns(rollbook.DataWarning, match="another 'max_episode_steps'"):
        db.branch(stored, 0, "random", env="CartPole-v1")


@pytest.mark.parametrize(
    ("env", "step", "action", "message"),
    [
        ("CartPole-v1", 3, None, "step 3 is past the end .* 0 to 2"),
        ("CartPole-v1", -1, None, "step must be a whole number"),
        ("CartPole-v1", 1, 2, r"the action 2 is illegal on step 1: it is outside Discrete\(2\)"),
        ("CartPole-v1", 1, 0.5, "with no fraction"),
        ("CartPole-v1", 1, "left", "takes one number"),
        ("Pendulum-v1", 1, [2.5], "outside Box"),
        ("Pendulum-v1", 1, [np.nan], "outside Box"),
        ("Pendulum-v1", 1, 1.0, r"shape \(1,\)"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(db, env, step, action, message):
    stored = db.record(env, "random", max_steps=3, seed=0)[0]
    with pytest.raises(rollbook.Error, match=message):
        db.branch(stored, step, "random", action=action)
    assert len(db.runs()) == 1 and not leftovers(db)


def test_a_branch_that_fails_keeps_its_finished_episodes_and_cannot_be_resumed(db):
    stored, calls = db.record(Counter(), "random")[0], iter([0] * 4)
    with pytest.raises(StopIteration):
        db.branch(stored, 1, lambda _: next(calls), env=Counter(), episodes=2, name="child")
    assert (len(db.run("child")), db.run("child").complete) == (1, False)
    with pytest.raises(rollbook.Error, match="is a branch, so it cannot be resumed"):
        db.record(Counter(), "random", episodes=2, name="child", resume=True)


def test_a_parallel_game(db):
    make = pytest.importorskip("pettingzoo.classic.rps_v2").parallel_env
    stored = db.record(lambda: make(max_cycles=5), "random", seed=0)[0]
    episode = db.branch(stored, 2, lambda _: Decision(2, sure=1), action={"player_1": 1}, env=make(max_cycles=5))[0]
    env, returns = make(max_cycles=5), 0
    env.reset(seed=0)
    plays = {agent: [*stored.agent(agent)["action"][:2], 2, 2, 2] for agent in env.agents}
    plays["player_1"][2] = 1
    for t in range(5):
        observations, rewards, *_ = env.step({agent: actions[t] for agent, actions in plays.items()})
        returns += rewards["player_0"]
        for agent, actions in plays.items():
            track = episode.agent(agent)
            assert (track["t"][t], track["action"][t], track["observation"][t + 1]) == (
                t,
                actions[t],
                observations[agent],
            )
    assert episode.agent("player_0").total_reward == returns
    assert [episode.agent(agent)["sure"].count() for agent in plays] == [3, 2]
    for action, message in [(1, "a dict by agent"), ({"red": 1}, "'red', which does not act on step 2")]:
        with pytest.raises(rollbook.Error, match=message):
            db.branch(stored, 2, "random", action=action, env=make(max_cycles=5))


def test_a_turn_based_game(db):
    make = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env

    def lowest(observation):
        return int(np.flatnonzero(observation["action_mask"])[0])

    stored = db.record(make, lowest, seed=0)[0]
    env, moves, returns = make(), [], {}
    env.reset(seed=0)
    for agent in env.agent_iter():
        observation, reward, *ends, _ = env.last()
        returns[agent] = returns.get(agent, 0) + reward
        moves += [] if any(ends) else [4 if len(moves) == 3 else lowest(observation)]
        env.step(None if any(ends) else moves[-1])
    for action in (4, {"player_2": 4}):
        episode = db.branch(stored, 3, lowest, action=action, env=make)[0]
        for first, agent in enumerate(returns):
            track = episode.agent(agent)
            assert (track["action"].tolist(), track.total_reward) == (moves[first::2], returns[agent])
            assert (
                track["t"].tolist() == list(range(first, len(moves), 2)) and track["action_mask"].sum(1)[0] == 9 - first
            )
    with pytest.raises(
        rollbook.Error, match="illegal for agent 'player_2' on step 3: the action mask allows only 3, 4"
    ):
        db.branch(stored, 3, lowest, action=0, env=make)
    with pytest.raises(rollbook.Error, match="whole episode"):
        db.branch(stored.agent("player_1"), 1, lowest, env=make)


class Gusty(gym.Wrapper):
    """Its rewards come from NumPy's global generator."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, np.random.rand(), *rest


@pytest.mark.parametrize(("num_envs", "workers"), [(1, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize("draws", [False, True])
def test_several_steps_equal_a_branch_from_each(db, num_envs, workers, draws):
    env = Gusty if draws and workers == 1 else lambda: gym.make("CartPole-v1")
    [parent] = db.record(env, "random", seed=3, max_steps=30)
    sizes, steps = [], [7, 0, 3]

    def policy(observations, context):
        sizes.append(len(observations))
        return np.array([np.random.randint(2) if draws else one.rng.integers(2) for one in context])

    policy = rollbook.batched(policy)
    run = db.branch(
        parent, np.array(steps), policy, env=env, action=1, episodes=2, seed=5, num_envs=num_envs, workers=workers
    )
    assert run.complete and [episode.annotations for episode in run] == [
        {"branch_step": step} for step in np.repeat(steps, 2)
    ]
    assert workers > 1 or max(sizes) == num_envs
    for number, episode in enumerate(run):
        assert_plays(episode, db.branch(parent, steps[number // 2], policy, env=env, action=1, seed=5 + number)[0])
    assert db.sql("select parent.episode, parent.step from settings", runs=run).fetchall() == [(0, None)]


@pytest.mark.filterwarnings("ignore:labels names")
@pytest.mark.parametrize("options", [{"num_envs": 2}, {"workers": 2}])
def test_a_replay_that_departs_in_a_batch_or_a_worker_leaves_no_run(db, parent, options):
    def halved():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward / 2)

    with pytest.raises(rollbook.Error, match="diverged, so no branch was stored"):
        db.branch(parent[0], [0, 2], "random", env=halved, episodes=2, **options)
    assert db.runs() == [parent] and not leftovers(db)


@pytest.mark.filterwarnings("ignore:labels names")
@pytest.mark.parametrize(
    ("steps", "message"), [([], "at least one"), ([1, 1], "none twice"), (range(10**9), "past the end")]
)
def test_bad_lists_of_steps(db, parent, steps, message):
    with pytest.raises(rollbook.Error, match=message):
        db.branch(parent[0], steps, "random")
