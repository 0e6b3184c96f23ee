import hashlib
import os
import random
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollbook
from support import Counter, Scripted, assert_same, plain_loop, shards


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4", "LunarLander-v3"])
@pytest.mark.parametrize("num_envs", [1, 3])
def test_recordings_equal_a_plain_loop(db, env_id, num_envs):
    run = db.record(env_id, "random", episodes=4, seed=7, max_steps=30, frames=1, num_envs=num_envs)
    for number, episode in enumerate(run):
        actions = iter(episode["action"])
        env = gym.make(env_id, render_mode="rgb_array")
        expected = plain_loop(env, lambda _, actions=actions: next(actions), 7 + number, number == 0, 30)
        assert_same({name: episode[name] for name in expected}, expected)
        assert ("frame" in episode) == (number == 0) and episode.seed == 7 + number
        assert episode.total_reward == np.cumsum(expected["reward"])[-1]
    discounted = [sum(0.99**t * r for t, r in enumerate(episode["reward"])) for episode in run]
    assert [row[0] for row in db.sql("select discounted_return from episodes").fetchall()] == pytest.approx(discounted)


def test_short_episodes_are_not_favoured(db):
    run = db.record(lambda: Counter(lambda seed: 10 if seed % 2 else 2), "random", episodes=4, seed=0, num_envs=2)
    assert [len(episode) for episode in run] == [2, 10, 2, 10]
    assert run.read("observation").ravel().tolist() == [*range(3), *range(11)] * 2


def test_an_episode_depends_on_its_seed_alone(db):
    def policy(observation, context):
        draws = [context.rng.random(), random.random(), np.random.random(), torch.rand(1).item()]
        return rollbook.Decision(0, draws=draws)

    first, second = (db.record(Counter(), policy, episodes=3 - i, seed=2**64 - 3 + i) for i in range(2))
    assert_same(first[1]["draws"], second[0]["draws"])
    assert len(np.unique(first.read("draws"))) == 36
    assert first[0]["draws"][0, 0] != np.random.default_rng(2**64 - 3).random()  # The environment's stream.
    assert db.sql("select max(seed) from episodes").fetchall() == [(2**64 - 1,)]


def test_global_generators_are_restored_even_after_an_error(db):
    def draws():
        return random.random(), np.random.normal(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1), draws()

    seed()
    expected = draws()
    seed()
    db.record(Counter(), "random")
    with pytest.raises(ZeroDivisionError):
        db.record(Counter(), lambda _: 1 / 0)
    assert draws() == expected


def test_a_drawn_seed_is_stored_and_repeats_the_run(db):
    first = db.record("CartPole-v1", "random", episodes=3)
    again = db.record("CartPole-v1", "random", episodes=3, seed=np.int64(first.provenance["seed"]), num_envs=2)
    assert 0 <= first[0].seed < 2**31 and first.name == f"CartPole-v1-{first.id[:8]}"
    assert_same(again.read("observation"), first.read("observation"))


def test_the_context(db):
    class Telling(Counter):
        def tell(self):
            return {"at": self.t, "action_mask": np.int8([1, self.t % 2, 0])}

    contexts = []

    def policy(observation, *, context):
        contexts.append(context)
        context.memory["calls"] = context.memory.get("calls", 0) + 1
        context.action_mask[:] = 9
        return rollbook.Decision(0, calls=context.memory["calls"])

    run = db.record(Telling(2), policy, episodes=2)
    assert [(context.t, context.agent, context.info["at"]) for context in contexts] == [(0, "", 0), (1, "", 1)] * 2
    assert run.read("calls").tolist() == [1, 2, 1, 2]
    assert run[0]["action_mask"].tolist() == [[1, 0, 0], [1, 1, 0]]
    assert run[0]["info.at"].tolist() == [1, 2]


def test_random_is_uniform_over_legal_actions(db):
    env = Scripted([0] * 3001, infos=[{"action_mask": [1, 0, 1, 1]}] * 3001, action_space=spaces.Discrete(4, start=-1))
    actions, counts = np.unique(db.record(env, "random", seed=0)[0]["action"], return_counts=True)
    assert actions.tolist() == [-1, 1, 2] and counts.min() > 900
    env = Scripted([0] * 3001, action_space=spaces.Box(np.float32([-1, 5]), np.float32([1, 6])))
    actions = db.record(env, "random", seed=0)[0]["action"]
    assert actions.dtype == np.float32 and all(action in env.action_space for action in actions)
    assert actions.mean(axis=0) == pytest.approx([0, 5.5], abs=0.05)


@pytest.mark.parametrize("form", ["array", "decision", "list"])
def test_batched_policies(db, form):
    sizes = []

    def policy(observations, context):
        sizes.append(len(observations))
        assert [one.t for one in context] == observations[:, 0].tolist()
        actions = observations[:, 0].astype(int) % 3
        if form == "list":
            return [rollbook.Decision(a, seen={"o": o}) for a, o in zip(actions, observations, strict=True)]
        return actions if form == "array" else rollbook.Decision(actions, seen={"o": observations})

    run = db.record(lambda: Counter(lambda seed: 2 + seed), rollbook.batched(policy), episodes=3, seed=0, num_envs=2)
    assert sizes == [2, 2, 2, 1, 1, 1]
    assert run.read("action").tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 0]
    if form != "array":
        assert run.read("seen.o").ravel().tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3]


def test_outputs_may_come_and_go(db):
    decisions = iter([0, rollbook.Decision(1, a=1.5), rollbook.Decision(2, a=None, b="x"), 0])
    episode = db.record(Counter(4), lambda _: next(decisions))[0]
    assert (episode["a"].tolist(), episode["b"].tolist()) == ([None, 1.5, None, None], [None, None, "x", None])


def test_provenance(db, tmp_path):
    (tmp_path / "w.pt").write_bytes(b"weights")

    def make(g):
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1", g=g), lambda reward: reward)

    run = db.record(make, "random", env_kwargs={"g": 3.0}, checkpoint=tmp_path / "w.pt", tags={"n": np.int8(2)})
    provenance = rollbook.open(db.path).run(run.id).provenance
    assert (provenance["env"], provenance["env_kwargs"], provenance["fps"], run.tags) == (
        "Pendulum-v1",
        {"g": 3.0},
        30,
        {"n": 2},
    )
    assert provenance["checkpoint_sha256"] == hashlib.sha256(b"weights").hexdigest()
    assert [wrapper["name"] for wrapper in provenance["wrappers"]][-2:] == ["TimeLimit", "TransformReward"]
    assert provenance["spaces"][""]["action"]["high"] == 2 and provenance["versions"]["gymnasium"] == gym.__version__


def test_only_what_rollbook_made_is_closed(db):
    own, made = Counter(), []
    db.record(own, "random")
    db.record(lambda: made.append(Counter()) or made[-1], "random", episodes=2, num_envs=5)
    assert [env.closed for env in (own, *made)] == [False, True, True]


def test_progress_goes_to_stderr(db, capsys):
    db.record(Counter(), "random", episodes=4, name="[bold]x", progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "[bold]x" in err and "4/4 episodes, 12 steps" in err
    db.record(Counter(), "random")
    assert capsys.readouterr() == ("", "")


class CannotRender(Counter):
    def render(self):
        return None


@pytest.mark.parametrize(
    ("env", "policy", "options", "message"),
    [
        ("CartPol-v1", "random", {}, "no environment 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ("LunarLander-v2", "random", {}, "Did you mean 'LunarLander-v3'"),
        ("nowhere:Env-v0", "random", {}, "cannot import 'nowhere'"),
        ("CartPole-v1", "random", {"env_kwargs": {"wind": 1}}, "does not take these env_kwargs.*'wind'"),
        (42, "random", {}, "env must be"),
        (Counter(), "random", {"num_envs": 2, "episodes": 2}, "num_envs needs an id or a function"),
        (Counter(), "random", {"env_kwargs": {"steps": 2}}, "already made"),
        (Counter(render_mode=None), "random", {"frames": True}, "render_mode='rgb_array'"),
        (CannotRender(), "random", {"frames": True}, r"render\(\) returned None"),
        (Counter(), "greedy", {}, "a policy is 'random' or a function"),
        (Counter(), lambda _: [0, 1], {}, r"episode 0, step 0: .*\[0, 1\].*takes a single number"),
        (Counter(), lambda _: None, {}, "action is None"),
        (Counter(), lambda _: 0.7, {}, "takes an integer"),
        ("Pendulum-v1", lambda _: np.zeros((1, 1)), {}, r"shape \(1, 1\).*shape \(1,\)"),
        (Counter(), rollbook.batched(lambda _: [0, 0]), {}, "'action' has 2 rows, but must have 1"),
        (Counter(), lambda _: rollbook.Decision(0, Reward=1), {}, "'Reward' is taken by a built-in"),
        (Counter(), lambda _: rollbook.Decision(0, _x=1), {}, "must be an identifier"),
        (Counter(), lambda _: rollbook.Decision(0, **{"a b": 1}), {}, "must be an identifier"),
        (Counter(), lambda _: rollbook.Decision(0, v=1, V=2), {}, "differ only in case"),
        (Counter(), lambda _: rollbook.Decision(0, probs=[1.0]), {"labels": {"probs": "ab"}}, "labels must"),
        (Counter(), lambda _: rollbook.Decision(0, probs=[1.0]), {"labels": {"probs": ["a", "b"]}}, "1 choices"),
        (Counter(), "random", {"episodes": 0}, "episodes must be a whole number"),
        (Counter(), "random", {"seed": -1}, "seed must be"),
        (Counter(), "random", {"seed": 2**64 - 1, "episodes": 2}, "below 2"),
        (Counter(), "random", {"gamma": 1.5}, "gamma must be"),
        (Counter(), "random", {"flush_every": 0}, "flush_every must be"),
        (Counter(), "random", {"tags": {"f": print}}, "tags.f is"),
        (Counter(), "random", {"constants": {"f": print}}, "'constants.f' holds"),
        (Counter(), "random", {"checkpoint": "missing.pt"}, "missing.pt is not a file"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_name_free(db, env, policy, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(env, policy, name="try", **options)
    db.record(Counter(), "random", name="try")
    assert len(db.runs()) == 1


def test_a_name_is_used_once_and_checked_first(db):
    db.record(Counter(), "random", name="a")
    with pytest.raises(rollbook.Error, match="'a' already exists"):
        db.record(lambda: pytest.fail("the environment was made"), "random", name="a")


def test_labels_for_no_column_are_pointed_out(db):
    with pytest.warns(rollbook.DataWarning, match="labels names 'prob'.*Did you mean 'probs'"):
        db.record(Counter(), lambda _: rollbook.Decision(0, probs=[1.0]), labels={"prob": ["a"]})


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("culprit", ["policy", "step", "render"])
def test_a_failure_keeps_finished_episodes_and_sets_the_last_apart(db, failure, culprit):
    class Failing(Counter):
        def fail(self, where, t):
            if where == culprit and (self.last_seed, self.t) == (2, t):
                raise failure

        def step(self, action):
            self.fail("step", 2)
            return super().step(action)

        def render(self):
            self.fail("render", 3)
            return super().render()

    env = Failing(4)
    with pytest.raises(failure) as caught:
        db.record(env, lambda _: env.fail("policy", 2) or 1, episodes=5, seed=0, name="cut", frames=True)
    assert "2 finished and 1 interrupted" in caught.value.__notes__[0]
    run = rollbook.open(db.path).run("cut")
    [cut] = run.interrupted
    assert (len(run), run.complete, cut.index, len(cut), cut.total_reward) == (2, False, 2, 2, 2)
    assert [len(cut[name]) for name in ("observation", "frame", "action", "reward")] == [3, 3, 2, 2]
    with pytest.warns(rollbook.DataWarning, match="'cut' is incomplete: it has 2 of 5"):
        counts = "select (select count(*) from steps), (select sum(length) from interrupted_episodes)"
        assert db.sql(counts).fetchall() == [(8, 2)]


def test_an_output_that_changes_shape_is_named_and_nothing_is_lost(db):
    sizes = iter([2] * 4 + [(3, 1)])
    with pytest.raises(rollbook.Error, match=r"episode 1, step 1: column 'b' changed shape from \(2,\) to \(3, 1\)"):
        db.record(Counter(), lambda _: rollbook.Decision(0, a=1, b=np.ones(next(sizes))), episodes=2, name="r")
    assert len(db.run("r")) == 1 and db.run("r").interrupted[0]["a"].tolist() == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_ctrl_c_at_any_line_of_the_recorder_leaves_whole_episodes(tmp_path, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def record(path, interrupt_at):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_globals.get("__name__", "").startswith("rollbook."):
                return None
            lines += bool(started) and event == "line"
            if lines == interrupt_at and event == "line" and callable(handler := signal.getsignal(signal.SIGINT)):
                handler(signal.SIGINT, frame)
            return trace

        started = []

        def policy(observation):
            started.append(env.last_seed)
            return rollbook.Decision(0, note="x" * env.t)

        env = Counter(3)
        sys.settrace(trace)
        try:
            rollbook.open(path).record(env, policy, episodes=3, seed=0, name="r", frames=True)
        except KeyboardInterrupt:
            return lines, started[-1], True
        finally:
            sys.settrace(None)
        return lines, 3, False

    record(tmp_path / "first", -1)  # It runs more lines than later ones, which find imports and caches ready.
    total, _, _ = record(tmp_path / "whole", -1)
    for line in np.random.default_rng(0).choice(total, 80, replace=False) + 1:
        _, ended_before, interrupted = record(tmp_path / str(line), line)
        runs = rollbook.open(tmp_path / str(line)).runs()
        assert interrupted and sum(map(len, runs)) >= ended_before
        for episode in [episode for run in runs for episode in (*run, *run.interrupted)]:
            steps = range(len(episode) + 1)
            assert episode["observation"].ravel().tolist() == list(steps)
            assert episode["note"].tolist() == ["x" * t for t in steps[:-1]]
            assert episode["frame"][:, 0, 0, 0].tolist() == [(100 * episode.index + 20 * t) % 256 for t in steps]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_real_ctrl_c_on_the_command_line(db, request):
    command = f"-m rollbook record {db.path} CartPole-v1 --episodes 99999999 --seed 0 --name r --flush-every 0.05"
    process = subprocess.Popen(
        [sys.executable, *command.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    )
    request.addfinalizer(process.kill)
    while not shards(db) and process.poll() is None:
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGINT)
    message = process.communicate(timeout=60)[1]
    run = db.run("r")
    assert process.returncode == 130 and "Traceback" not in message and f"{len(run):,} finished" in message
    assert [episode.index for episode in run] == list(range(len(run)))


def test_a_wrapper_that_passes_on_a_loaded_policys_attributes_keeps_its_checkpoint(db, tmp_path):
    loaded = rollbook.batched(lambda observations: [0] * len(observations))
    loaded._checkpoint = tmp_path / "model.zip"
    loaded._checkpoint.write_bytes(b"weights")

    class Wrapper:
        def __call__(self, observation):
            return loaded([observation])[0]

        def __getattr__(self, name):
            return getattr(loaded, name)

    run = db.record("CartPole-v1", Wrapper(), episodes=1)
    assert run.provenance["checkpoint_sha256"] == hashlib.sha256(b"weights").hexdigest()
