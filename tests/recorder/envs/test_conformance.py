"""Every kind of environment, with every kind of policy, against a plain loop: bit for bit."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rollbook
from reference_envs import InTurn, Solo, Together, assert_episode, parallel_loop, replaying, solo_loop, turn_loop
from support import assert_same

SEED, EPISODES, NUM_ENVS = 40, 8, 3


class Kind(NamedTuple):
    world: Any
    loop: Any
    num_envs: int = 1
    vector: Any = None
    mode: Any = None

    def make(self, style):
        # Under same-step autoreset, Gymnasium itself lets the reset overwrite a reused final observation.
        return self.world(style, reuse=self.mode is not AutoresetMode.SAME_STEP)

    def record(self, db, style, policy, **options):
        options = {"episodes": EPISODES, "seed": SEED, "num_envs": self.num_envs} | options
        make = functools.partial(self.make, style)
        if self.vector is None:
            return db.record(make, policy, **options)
        with contextlib.closing(self.vector([make] * NUM_ENVS, autoreset_mode=self.mode)) as vector:
            return db.record(vector, policy, **options)

    def check(self, run, style, act_for, frames=0, max_steps=None):
        """An episode that a vector began by itself has no seed, and follows the last one in its sub-environment."""
        sub_envs = [self.make(style) for _ in range(NUM_ENVS)]
        expected = []
        for number, episode in enumerate(run):
            seeded = self.mode in (None, AutoresetMode.DISABLED) or number < NUM_ENVS
            assert episode.index == number and episode.seed in (SEED + number, SEED + number if seeded else None)
            env = sub_envs[number % NUM_ENVS] if self.vector else self.make(style)
            expected.append(self.loop(env, act_for(episode), episode.seed, number < frames, max_steps))
            assert_episode(episode, expected[-1])
        return expected


VECTORS = {
    "sync": SyncVectorEnv,
    "sync-uncopied": functools.partial(SyncVectorEnv, copy=False),
    "async": AsyncVectorEnv,
    "async-piped": functools.partial(AsyncVectorEnv, shared_memory=False),
}
KINDS = {
    "single": Kind(Solo, solo_loop),
    "single-x3": Kind(Solo, solo_loop, NUM_ENVS),
    "parallel": Kind(Together, parallel_loop),
    "parallel-x3": Kind(Together, parallel_loop, NUM_ENVS),
    "turns": Kind(InTurn, turn_loop),
    "turns-x3": Kind(InTurn, turn_loop, NUM_ENVS),
} | {
    f"{name}-{mode.value}": Kind(Solo, solo_loop, 1, vector, mode)
    for name, vector in VECTORS.items()
    for mode in AutoresetMode
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
IN_PROCESS = {name: kind for name, kind in KINDS.items() if not name.startswith(("async", "sync-uncopied"))}
quick_kinds = pytest.mark.parametrize("kind", IN_PROCESS.values(), ids=list(IN_PROCESS))


def state_in(observation):
    state = observation["state"] if isinstance(observation, dict) else observation
    return state.ravel()[:3].astype(np.float32)


def act(observation, context):
    """Uses every field of the context. Environments with image observations take continuous actions."""
    trace = context.memory["trace"] = context.memory.get("trace", 0) / 2 + state_in(observation)
    scores = np.sin(trace + context.t + len(context.agent) + float(context.info.get("nested", {}).get("luck", 0)))
    if getattr(observation, "ndim", 0) == 3:
        return {"action": scores[:2], "trace": trace}
    legal = True if context.action_mask is None else context.action_mask
    return {"action": np.where(legal, scores, -9).argmax(), "scores": scores, "trace": trace, "who": context.agent}


class ArrayReusingPolicy:
    """`act` as a policy that returns the same arrays on every call."""

    def __init__(self):
        self.buffers = {}

    def reused(self, name, value):
        if not isinstance(value, np.ndarray):
            return value
        buffer = self.buffers.setdefault((name, value.shape), value.copy())
        buffer[...] = value
        return buffer

    def one(self, observation, context):
        return rollbook.Decision(**{name: self.reused(name, v) for name, v in act(observation, context).items()})

    def many(self, observations, context):
        if isinstance(observations, dict):
            observations = [{"state": state} for state in observations["state"]]
        rows = [act(*pair) for pair in zip(observations, context, strict=True)]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return rollbook.Decision(**{n: c.tolist() if n == "who" else self.reused(n, c) for n, c in columns.items()})


@every_kind
def test_everything_at_once(db, kind):
    frames = 0 if kind.mode is AutoresetMode.SAME_STEP else 5
    run = kind.record(db, "rich", ArrayReusingPolicy().one, frames=frames)
    expected = kind.check(run, "rich", lambda _: act, frames)
    assert len(run) == EPISODES and run.complete and not run.interrupted and db.verify() == []
    assert len({notes.length for notes in expected}) > 2
    assert {(True, False), (False, True)} <= {track.ending for notes in expected for track in notes.tracks.values()}


@every_kind
@pytest.mark.parametrize("max_steps", [1, 3])
def test_max_steps(db, kind, max_steps):
    frames = 0 if kind.mode is AutoresetMode.SAME_STEP else EPISODES
    run = kind.record(db, "rich", rollbook.batched(ArrayReusingPolicy().many), max_steps=max_steps, frames=frames)
    assert len(kind.check(run, "rich", lambda _: act, frames, max_steps)) == EPISODES


@quick_kinds
@pytest.mark.parametrize("style", ["plain", "image"])
@pytest.mark.parametrize("batched", [False, True])
def test_decisions(db, kind, style, batched):
    run = kind.record(db, style, rollbook.batched(ArrayReusingPolicy().many) if batched else ArrayReusingPolicy().one)
    assert len(kind.check(run, style, lambda _: act)) == EPISODES


@quick_kinds
@pytest.mark.parametrize("batched", [False, True])
def test_bare_actions(db, kind, batched):
    policy = rollbook.batched(lambda batch: batch.argmax(axis=1)) if batched else lambda state: int(state.argmax())
    run = kind.record(db, "plain", policy)
    assert len(kind.check(run, "plain", lambda _: lambda state, _: {"action": state.argmax()})) == EPISODES


@quick_kinds
@pytest.mark.parametrize("style", ["plain", "rich"])
def test_a_torch_module(db, kind, style):
    weights = np.float32([[1, -2, 0], [0, 1, 3], [2, 0, -1]])

    class Linear(torch.nn.Module):
        def forward(self, batch):
            state = batch["state"] if isinstance(batch, dict) else batch
            return state @ torch.from_numpy(weights) + 0.125, state[:, 0]

    def greedy(observation, context):
        q_values = state_in(observation) @ weights + 0.125
        legal = True if context.action_mask is None else context.action_mask
        action = np.where(legal, q_values, -np.inf).argmax()
        return {"action": action, "q_values": q_values, "value": state_in(observation)[0]}

    run = kind.record(db, style, rollbook.TorchPolicy(Linear(), output=("q_values", "value")))
    assert len(kind.check(run, style, lambda _: greedy)) == EPISODES


@quick_kinds
@pytest.mark.parametrize("style", ["plain", "image", "rich"])
def test_the_random_policy(db, kind, style):
    assert len(kind.check(kind.record(db, style, "random"), style, replaying)) == EPISODES


@quick_kinds
def test_fewer_episodes_than_environments(db, kind):
    assert len(kind.check(kind.record(db, "rich", ArrayReusingPolicy().one, episodes=2), "rich", lambda _: act)) == 2


@quick_kinds
def test_draws_follow_from_the_episode_and_the_agent(db, kind):
    def policy(observation, context):
        return rollbook.Decision(0, draw=context.rng.random())

    run = kind.record(db, "plain", policy)
    alone = db.record(kind.world, policy, episodes=EPISODES, seed=SEED)
    draws = []
    for episode, other in zip(run, alone, strict=True):
        for agent in (agent for agent in episode.agents if len(episode.agent(agent))):
            got, want = episode.agent(agent)["draw"], other.agent(agent)["draw"]
            assert_same(got[: len(want)], want[: len(got)])
            draws += got.tolist()
    assert len(set(draws)) == len(draws) > EPISODES


@quick_kinds
def test_sampling_does_not_depend_on_num_envs(db, kind):
    for policy in "random", rollbook.TorchPolicy(torch.nn.Identity(), output="logits"):
        alone = db.record(kind.world, policy, episodes=EPISODES, seed=SEED)
        for episode in (episode for episode in kind.record(db, "plain", policy) if episode.seed is not None):
            for agent in episode.agents:
                assert_same(episode.agent(agent)["action"], alone[episode.index].agent(agent)["action"])


@quick_kinds
def test_the_tables(db, kind):
    expected = kind.check(kind.record(db, "rich", ArrayReusingPolicy().one, gamma=0.5), "rich", lambda _: act)
    steps, agents, episodes = [], [], []
    for number, notes in enumerate(expected):
        for agent, track in sorted(notes.tracks.items()):
            rewards = [float(row["reward"]) for row in track.rows] or [track.early]
            returns = sum(rewards), sum(reward / 2**i for i, reward in enumerate(rewards))
            agents.append((number, agent, len(track.rows), *returns, *track.ending))
            for i, row in enumerate(track.rows):
                states = [observation["state"].tolist() for observation in track.observations[i : i + 2]]
                ending = track.ending if row is track.rows[-1] else (False, False)
                steps.append((number, agent, row["t"], *states, row["action"], row["reward"], *ending))
                steps[-1] += (row["info"].get("word"), row["action_mask"].tolist(), row["scores"].tolist())
        own = [row for row in agents if row[0] == number]
        episodes.append((number, notes.length, *(pytest.approx(sum(row[i] for row in own)) for i in (3, 4))))

    def table(columns, name, order):
        return db.sql(f"select episode, {columns} from {name} order by {order}").fetchall()

    totals = "length, total_reward, discounted_return"
    assert table(totals, "episodes", "1") == episodes
    assert table(f"agent, {totals}, terminated, truncated", "agent_episodes", "1, 2") == agents
    moves = "agent, t, observation.state, next_observation.state, action, reward, terminated, truncated"
    assert table(f"{moves}, info.word, action_mask, scores", "steps", "1, 2, 3") == steps


@quick_kinds
def test_a_failure_keeps_every_step_taken(db, kind):
    careless = ArrayReusingPolicy()

    def policy(observation, context):
        if context._seat.play.number >= EPISODES - NUM_ENVS and context.t > 1:
            raise ZeroDivisionError
        return careless.one(observation, context)

    whole = kind.record(db, "rich", ArrayReusingPolicy().one)
    with pytest.raises(ZeroDivisionError):
        kind.record(db, "rich", policy, name="broken")
    broken = db.run("broken")
    assert len(broken) and broken.interrupted and not broken.complete and db.verify() == []
    for episode in [*broken, *broken.interrupted]:
        assert (len(episode) == len(whole[episode.index])) == (episode in list(broken))
        for agent in (agent for agent in episode.agents if len(episode.agent(agent))):
            got, want = episode.agent(agent), whole[episode.index].agent(agent)
            assert_same(got["observation.state"], want["observation.state"][: len(got) + 1])
            for column in "t", "action", "reward", "scores":
                assert_same(got[column], want[column][: len(got)])
