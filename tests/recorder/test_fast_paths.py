"""The fast paths store the same episodes, digests included, as the general one."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st

import rollbook
from rollbook.recorder.policies.device_transfer import copy_to_device, copy_to_host
from rollbook.schema.write.buffer.plain_rows import PlainRows
from rollbook.schema.write.spill_file import SpillFile
from support import Scripted, assert_same, assert_same_runs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CHANGES = {
    "none": {},
    "wider": {"observation": np.float64([0.1, 0.2])},
    "longer": {"observation": np.float32([1, 2, 3])},
    "swapped": {"observation": np.array([1, 2], ">f4")},
    "vector reward": {"reward": np.ones(2)},
    "info": {"info": {"lives": 2}},
    "mask": {"info": {"action_mask": np.int8([1, 1, 0])}},
    "narrower output": {"output": np.float16},
}


def assert_identical(got, want):
    assert_same_runs(got, want)
    assert got._current_snapshot().finished.rows[["digest", "total_reward"]].tolist() == [
        (bytes(one._row["digest"]), one.total_reward) for one in want
    ]


def record_on_both_paths(db, env, policy, **options):
    fast = db.record(env, policy, seed=0, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PlainRows, "begin", lambda *arguments: None)
        assert_identical(fast, db.record(env, policy, seed=0, **options))
    return fast


@given(st.sampled_from(list(CHANGES)), st.integers(0, 4), st.sampled_from(["random", "bare", "outputs", "box"]))
def test_a_change_of_type_on_any_step(tmp_path_factory, change, step, kind):
    changed = CHANGES[change]

    def env():
        observations, rewards, infos = [np.float32([t, -t]) for t in range(5)], [0.1, 2, np.float32(0.3), 4], [{}] * 5
        observations[step], infos[step] = changed.get("observation", observations[step]), changed.get("info", {})
        rewards[step - 1] = changed.get("reward", rewards[step - 1])
        return Scripted(observations, rewards, infos, action_space=spaces.Box(0, 9, (2,)) if kind == "box" else None)

    def act(observations, context):
        t = np.array([one.t for one in context])
        if kind == "bare":
            return np.int32(t % 3)
        value = (t / 3).astype(changed.get("output", np.float32) if t[0] == step else np.float32)
        return rollbook.Decision(np.float32([t, t]).T if kind == "box" else t % 3, value=value, odd=t[:, None] % 2 > 0)

    with rollbook.open(tmp_path_factory.mktemp("lab")) as db:
        record_on_both_paths(db, env, "random" if kind == "random" else rollbook.batched(act), episodes=6, num_envs=2)


@pytest.mark.parametrize("steps", [61, 62, 63, 64, 130])
def test_episodes_around_the_length_at_which_rows_go_to_disk(db, steps):
    observations = np.random.default_rng(0).random((steps + 1, 512))
    run = record_on_both_paths(db, lambda: Scripted(list(observations)), "random", episodes=3)
    with db.writer() as writer:
        for one in run:
            writer.add_episode(
                observations, one["action"], one["reward"], terminated=True, truncated=False, seed=one.seed
            )
    assert_identical(writer.run, run)
    assert_same(run[2]["observation"], observations)


def test_gathered_episodes_go_to_disk_in_order_with_the_others(db, monkeypatch):
    """Every seventh episode is too long to be gathered, so both kinds share the shard's arrays."""
    observations = np.random.default_rng(0).random((200, 512))

    class Shifted(Scripted):
        def reset(self, *, seed=None, options=None):
            Scripted.__init__(self, list(observations[seed : seed + (11 if seed % 7 else 101)]))
            return super().reset(seed=seed, options=options)

    spilled, submit = [], SpillFile.submit
    monkeypatch.setattr(
        SpillFile, "submit", lambda self, parts, *more: spilled.extend(map(type, parts)) or submit(self, parts, *more)
    )
    run = record_on_both_paths(db, lambda: Shifted(list(observations)), "random", episodes=60)
    assert memoryview in spilled
    for seed, episode in enumerate(run):
        assert_same(episode["observation"], observations[seed : seed + (11 if seed % 7 else 101)])


@pytest.mark.parametrize("device", DEVICES)
def test_one_buffer_carries_any_arrays_there_and_back(device):
    rng = np.random.default_rng(0)
    arrays = [rng.random(3) > 0.5, rng.random((2, 3)).T, np.float16([0.1]), np.empty((2, 0)), np.array(2**53 + 1)]
    sent = copy_to_device(arrays, torch.device(device))
    assert len({tensor.untyped_storage().data_ptr() for tensor in sent}) == 1
    third = torch.tensor([[1 / 3]], dtype=torch.bfloat16, device=device).expand(2, 1)
    *back, thirds = copy_to_host([*sent, third])
    assert_same([tensor.numpy() for tensor in back], arrays)
    assert thirds.dtype == torch.bfloat16 and thirds.tolist() == [[171 / 512]] * 2


@pytest.mark.cuda
def test_a_batch_is_one_copy_each_way(db):
    net = torch.nn.Linear(4, 3).cuda()
    policy = rollbook.TorchPolicy(lambda x: net(x).split([2, 1], dim=1), output=("logits", "value"), device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        db.record("CartPole-v1", policy, episodes=8, num_envs=8, max_steps=5, seed=0)
    names = [event.name for event in profile.events()]
    assert [sum(way in name for name in names) for way in ("HtoD (Pinned", "DtoH (Device -> Pinned")] == [5, 5]
