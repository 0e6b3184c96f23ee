"""`Database.wrap`: recording a loop that the user runs."""

import copy
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollbook
from reference_envs import InTurn, Solo, Together, assert_episode, parallel_loop, replaying, solo_loop, turn_loop
from support import Counter, Scripted, assert_same, python


@pytest.mark.parametrize(("world", "loop"), [(Solo, solo_loop), (Together, parallel_loop), (InTurn, turn_loop)])
def test_it_stores_what_the_loop_saw_and_changes_nothing(db, world, loop):
    def act(observation, context):
        return {"action": int(np.flatnonzero(context.action_mask)[-1])}

    env = db.wrap(world("rich"), frames=2)
    references = [loop(env, act, seed, frames=seed < 2) for seed in range(4)]
    env.close()
    assert env.run.complete and [episode.seed for episode in env.run] == [0, 1, 2, 3]
    for episode, notes in zip(env.run, references, strict=True):
        assert_episode(episode, notes)
        assert_episode(episode, loop(world("rich"), replaying(episode), episode.seed, frames=episode.seed < 2))


def test_logs_early_resets_and_idle_resets(db):
    inner = Counter()
    env, probs = db.wrap(inner, name="mine"), np.zeros(2)
    env.reset()
    for steps in (3, 1, 3):
        env.reset()
        for t in range(steps):
            probs[:] = t
            if t != 1:
                env.log(probs=probs)
            probs[:] = -1
            env.step(0)
    env.reset()
    assert len(env.run) == 2 and inner.last_seed is None
    env.close()
    assert [(one.index, one.seed) for one in env.run] == [(0, None), (2, None)] and inner.closed
    assert env.run[2]["probs"].tolist() == [[0, 0], [None, None], [2, 2]]
    assert [len(one) for one in env.run.interrupted] == [1] and env.run.complete


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector(db, mode):
    env = db.wrap(SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode))
    observations, _ = env.reset(seed=5)
    for _ in range(12):
        env.log(value=10 * observations[:, 0])
        observations, _, terminated, _, _ = env.step(np.array([1, 2]))
        if mode is AutoresetMode.DISABLED and terminated.any():
            observations, _ = env.reset(options={"reset_mask": terminated})
    env.close()
    assert len(env.run) == (7 if mode is AutoresetMode.NEXT_STEP else 10) and env.run[1].seed == 6
    for episode in env.run:
        assert episode["observation"].ravel().tolist() == list(range(episode["action"][0] + 2))
        assert episode["value"].tolist() == list(range(0, 10 * len(episode), 10))


def test_under_stable_baselines3(db):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    training = Monitor(db.wrap(gym.make("CartPole-v1"), name="training"))
    model = PPO("MlpPolicy", training, n_steps=256, n_epochs=1, seed=0, device="cpu").learn(256)
    training.close()
    run = db.run("training")
    assert [episode.total_reward for episode in run] == training.get_episode_rewards()
    assert sum(map(len, [*run, *run.interrupted])) == 256

    evaluation = Monitor(db.wrap(gym.make("CartPole-v1"), name="evaluation"))
    returns, _ = evaluate_policy(model, evaluation, n_eval_episodes=3, return_episode_rewards=True)
    evaluation.close()
    run = db.run("evaluation")
    assert [episode.total_reward for episode in run] == returns and not run.interrupted
    assert_same(run[0]["action"], model.predict(run[0]["observation"][:-1], deterministic=True)[0])


def test_steps_after_the_end_are_left_out_with_a_warning(db):
    env = db.wrap(Counter(1))
    env.reset()
    env.step(0)
    with pytest.warns(rollbook.DataWarning, match="outside an episode"):
        env.step(0)
    env.close()
    assert [len(episode) for episode in env.run] == [1]


def test_a_turn_based_episode_is_finished_without_the_final_steps_with_none(db):
    script = """
import sys, rollbook
from pettingzoo.classic.tictactoe import tictactoe
env = rollbook.open(sys.argv[1]).wrap(tictactoe.env(), name="games")
for game in range(3):
    env.reset()
    for agent in env.agent_iter():
        seen, _, terminated, truncated, _ = env.last()
        if terminated and game < 2:
            print(len(env.run))
        if terminated and game:
            break
        env.step(None if terminated else seen["action_mask"].argmax())
"""
    done = python("-c", script, db.path)
    assert done.stdout.split() == ["1", "1", "2"] and "outside an episode" not in done.stderr
    run = db.run("games")
    assert [(len(game), game.agent("player_1").total_reward) for game in run] == [(7, 1)] * 3 and not run.interrupted


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize(
    ("moves", "where"),
    [(7, "terminate()"), (7, "env.last(); env.step(None); terminate()"), (7, "inside"), (6, "terminate()")],
)
def test_sigterm_keeps_a_finished_game_whose_last_steps_are_not_made(db, moves, where):
    script = f"""
import os, signal, sys, rollbook
from pettingzoo.classic.tictactoe import tictactoe
terminate = lambda: os.kill(os.getpid(), signal.SIGTERM)
env = rollbook.open(sys.argv[1]).wrap(tictactoe.env(), name="games")
env.reset()
for _ in range({moves}):
    env.step(env.last()[0]["action_mask"].argmax())
if {where == "inside"}:
    step = env.unwrapped._was_dead_step
    env.unwrapped._was_dead_step = lambda action: (terminate(), step(action))
    env.step(None)
{where}
"""
    assert python("-c", script, db.path, check=False).returncode == -signal.SIGTERM
    games = [
        (len(game), game.terminated, [game.agent(a).total_reward for a in game.agents]) for game in db.run("games")
    ]
    assert games == [(7, True, [1, -1])] * (moves == 7)


def test_an_id_is_refused(db):
    with pytest.raises(rollbook.Error, match="an environment that you have made"):
        db.wrap("CartPole-v1")


@pytest.mark.parametrize("info", [{}, {"word": "text", "n": 1}])
def test_ctrl_c_at_any_line_of_storing_a_step_loses_no_finished_episode(db, info):
    def interrupter(lines):
        def trace(frame, event, argument):
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace if frame.f_globals.get("__name__", "").startswith("rollbook.schema.write.") else None

        return trace

    env = db.wrap(Scripted([np.zeros(1)] * 4, infos=[info] * 4))
    for finished in itertools.count(1):
        env.reset()
        for _ in range(3):
            env.step(0)
        env.reset()
        env.step(0)
        sys.settrace(interrupter(iter(range(finished - 1))))
        try:
            env.step(0)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
    env.close()
    assert finished > 5 and [len(episode) for episode in env.run] == [3] * finished and db.verify() == []


def test_a_program_that_ends_without_close_keeps_its_episodes(db):
    script = "e = rollbook.open('lab').wrap(gymnasium.make('CartPole-v1'), name='r'); e.reset(); e.step(0); 1 / 0"
    assert python("-c", f"import gymnasium, rollbook; {script}", cwd=db.path.parent, check=False).returncode == 1
    assert [len(episode) for episode in db.run("r").interrupted] == [1] and not db.run("r").complete


def counters():
    return SyncVectorEnv([lambda: Counter(2)] * 2)


@pytest.mark.parametrize(("make", "action"), [(lambda: Counter(2), 0), (counters, np.zeros(2, int))])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: cloudpickle.loads(cloudpickle.dumps(env))])
def test_a_copy_records_nothing(db, make, action, duplicate):
    env = db.wrap(make())
    env.reset()
    env.step(action)
    planner = duplicate(env)
    planner.log(value=action)
    assert np.all(planner.step(action)[2])
    planner.reset()
    planner.close()
    with pytest.raises(rollbook.Error, match="records nothing"):
        _ = planner.run
    env.step(action)
    env.close()
    assert [len(episode) for episode in env.run] == [2] * np.size(action) and not env.run.interrupted


def test_threads_take_turns(db):
    env = db.wrap(SyncVectorEnv([lambda: Counter(3)] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    env.reset()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(env.step, [np.zeros(2, int)] * 120))
    env.close()
    assert [episode["observation"].ravel().tolist() for episode in env.run] == [[0, 1, 2, 3]] * 80


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_harms_nothing(db):
    env = db.wrap(Counter(1))
    env.reset()
    env.step(0)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(rollbook.Error, match="forked"):
                env.reset()
            env.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    env.close()
    assert len(env.run) == 1 and env.run.complete and db.verify() == []
