"""Episodes recorded in other processes."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook.recorder.workers.local_process import visible_gpus, worker_environment
from support import Counter, assert_same, assert_same_runs


def noisy():
    """A closure, which is pickled by value as a notebook's functions do."""
    return lambda observation, context: rollbook.Decision(int(context.rng.integers(2)), noise=np.random.rand())


def dying_once(marker):
    """The first worker to begin an episode with a high draw kills its own process."""
    act = noisy()

    def policy(observation, context):
        if context.t == 0 and observation[0] > 0.04 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return act(observation, context)

    return policy


@pytest.fixture
def single_process_run(db):
    return db.record("CartPole-v1", noisy(), episodes=40, seed=0, name="alone", frames=1)


def test_workers_record_what_one_process_does_under_one_bar(db, single_process_run, capsys):
    run = db.record("CartPole-v1", noisy(), episodes=40, seed=0, frames=1, workers=2, progress=True)
    assert_same_runs(run, single_process_run)
    [bar] = capsys.readouterr().err.strip().splitlines()
    assert f"40/40 episodes, {len(single_process_run.read('reward')):,} steps" in bar


def test_a_torch_policy_and_an_environment_registered_here_reach_the_workers(db, monkeypatch):
    import torch

    monkeypatch.setitem(gym.registry, "Local-v0", gym.envs.registration.EnvSpec("Local-v0", Counter))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    net = torch.nn.Linear(1, 3)

    def module(observations):
        return net(observations), torch.full((len(observations),), torch.get_num_threads())

    policy = rollbook.TorchPolicy(module, output=("logits", "threads"))
    here, there = (db.record("Local-v0", policy, episodes=6, seed=0, workers=workers) for workers in (1, 2))
    assert_same_runs(there, here, but="threads")
    assert there.read("threads").max() <= max(1, os.cpu_count() // 2)


def test_a_function_may_make_an_async_vector_of_an_id_that_was_registered_here(db, monkeypatch):
    """The vector's own processes must also end on SIGTERM and Ctrl-C, which the worker itself disregards."""

    class Reporting(gym.Wrapper):
        def step(self, action):
            handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
            return *self.env.step(action)[:4], {"obeys": handlers == (signal.SIG_DFL, signal.default_int_handler)}

    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: Reporting(gym.make("CartPole-v1")), max_episode_steps=5)
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    monkeypatch.setitem(gym.registry, "Unsent-v0", gym.envs.registration.EnvSpec("Unsent-v0", threading.Lock().locked))
    plain = db.record("CartPole-v1", "random", episodes=4, seed=0, max_steps=5)
    run = db.record(lambda: gym.make_vec("Mine-v0", 2, "async"), "random", episodes=4, seed=0, workers=2)
    assert_same(run.read("observation"), plain.read("observation"))
    assert run.read("info.obeys").all()


def test_workers_derive_what_one_process_does(db, single_process_run, capsys):
    db.delete([single_process_run[3]])
    db.derive(single_process_run, noisy(), name="here")
    run = db.derive(single_process_run, noisy(), name="there", workers=2, progress=True)
    assert "39/39" in capsys.readouterr().err and db.verify() == []
    for column in ("action", "noise"):
        assert_same(run.read(f"derived.there.{column}"), run.read(f"derived.here.{column}"))


def test_derive_on_an_executor_raises_the_policys_error_and_can_be_completed(db, single_process_run, client):
    def critic(limit):
        return lambda observation: rollbook.Decision(None, value=observation[0] + 0 // int(observation[0] < limit))

    options = {"name": "critic", "executor": client}
    with pytest.raises(ZeroDivisionError):
        db.derive(single_process_run, critic(-9), **options)
    run = db.derive(single_process_run, critic(9), **options)
    assert_same(run.read("derived.critic.value"), np.concatenate([episode["observation"][:-1, 0] for episode in run]))


def test_any_executor_will_do(db, single_process_run):
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        run = db.record("CartPole-v1", noisy(), episodes=40, seed=0, frames=1, executor=executor, workers=2)
        assert executor.submit(abs, -1).result() == 1
    assert_same_runs(run, single_process_run)


def test_threads_are_refused_because_they_share_the_global_generators(db):
    with concurrent.futures.ThreadPoolExecutor(2) as executor, pytest.raises(rollbook.Error, match="threads"):
        db.record("CartPole-v1", noisy(), episodes=4, executor=executor)
    assert not db.path.exists()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    import distributed

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    folder = tmp_path_factory.mktemp("dask")
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, local_directory=folder, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_dask_cluster_outlives_a_killed_worker(db, single_process_run, client, tmp_path):
    policy = dying_once(tmp_path / "died")
    run = db.record("CartPole-v1", policy, episodes=40, seed=0, frames=1, executor=client.get_executor())
    assert (tmp_path / "died").exists() and run.complete and db.verify() == []
    assert_same_runs(run, single_process_run)


def test_a_dead_local_worker_is_named_and_resume_completes(db, single_process_run, tmp_path):
    options = {"episodes": 40, "seed": 0, "frames": 1, "name": "shared", "workers": 2, "resume": True}
    with pytest.raises(rollbook.Error, match="a worker died"):
        db.record("CartPole-v1", dying_once(tmp_path / "died"), **options)
    assert_same_runs(db.record("CartPole-v1", dying_once(tmp_path / "died"), **options), single_process_run)


def test_an_exception_in_a_worker_keeps_its_type_its_traceback_and_the_finished_episodes(db):
    def policy(observation):
        return 1 // int(observation[0] < 3)

    with pytest.raises(ZeroDivisionError) as failure:
        db.record(lambda: Counter(lambda seed: 3 + (seed == 1)), policy, episodes=20, seed=0, name="r", workers=2)
    assert "in policy" in str(failure.value.__cause__)
    assert db.run("r")[0].total_reward == 3 and 1 in [episode.index for episode in db.run("r").interrupted]


def test_what_cannot_be_pickled_is_named_and_leaves_no_run(db):
    lock = threading.Lock()
    with pytest.raises(rollbook.Error, match="cannot be sent to a worker"):
        db.record(Counter, lambda observation: int(lock.locked()), episodes=2, workers=2, name="r")
    assert len(db.record(Counter, "random", name="r")) == 1


def test_workers_divide_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    found = [worker_environment(slot, 4, 16, ["3", "5", "6"]) for slot in range(4)]
    assert [one["CUDA_VISIBLE_DEVICES"] for one in found] == ["3,5,6", "5,6,3", "6,3,5", "3,5,6"]
    assert (found[0]["OMP_NUM_THREADS"], found[0]["MKL_NUM_THREADS"]) == ("2", "4")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_gpus_are_found_without_torch_unless_they_are_hidden(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: B (UUID: GPU-b)'\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == []
    program.chmod(0o755)
    assert visible_gpus() == ["0", "1"]
    for listed, found in (("", []), ("4,2", ["4", "2"])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        assert visible_gpus() == found
