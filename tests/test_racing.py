"""Workflow 1, and the quickstart."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rollbook
from support import assert_same, example, pictures_in, plain_loop, real


def test_the_quickstart_lands(tmp_path):
    assert "mean_return" in example("quickstart.py", cwd=tmp_path)
    db = rollbook.open(tmp_path / "out/quickstart/lab")
    returns = [episode.total_reward for episode in db.run("ppo")]
    assert np.mean(returns) > 200  # LunarLander counts as solved from here.
    assert pictures_in(tmp_path / "out/quickstart/worst.mp4")[0] == len(db.run("ppo")[int(np.argmin(returns))]) + 1
    assert (tmp_path / "out/quickstart/worst.png").exists()


def test_racing_without_a_checkpoint(tmp_path):
    example("racing.py", "record", "lab", "--episodes", 1, "--max-steps", 10, cwd=tmp_path)
    assert "sampled-untrained" in example("racing.py", "analyze", "lab", "out", cwd=tmp_path, laptop=True)
    assert pictures_in(tmp_path / "out/racing.mp4") == (11, 1200, 50)


def test_racing_on_the_real_checkpoint(tmp_path):
    checkpoint = real("carracing/policy-params-final-baseline.dl")
    example("racing.py", "record", "gpu-box", "--checkpoint", checkpoint, "--greedy", cwd=tmp_path)
    run = rollbook.open(tmp_path / "gpu-box").run("greedy")
    assert [episode.total_reward for episode in run] == pytest.approx([849.8, 889.1, 213.4], abs=0.05)

    weights = torch.load(checkpoint, weights_only=True, map_location="cpu")["params"]
    table = np.float32([[0, 0.3, 0], [0, 0.1, 0], [0, 0, 0.5], [0, 0, 0.2]] + [[-1, 0, 0.05]] * 3 + [[1, 0, 0.05]] * 3)

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def act(observation):
        x = torch.tensor(observation[None], dtype=torch.float32)
        for name, options in (("pipeline.0", {"stride": 2, "padding": 1}), ("pipeline.3", {}), ("pipeline.6", {})):
            x = F.max_pool2d(F.conv2d(x, *layer(name), **options).relu(), 2)
        x = F.linear(F.linear(x.flatten(1), *layer("pipeline.10")).relu(), *layer("pipeline.12")).relu()
        probs = F.linear(x, *layer("actor_head")).softmax(-1)[0].numpy()
        return {"action": table[probs.argmax()], "choice": probs.argmax(), "probs": probs}

    env = gym.make("CarRacing-v3", render_mode="rgb_array")
    env = gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(env), 4)
    for name, expected in plain_loop(env, act, seed=1, frames=True).items():
        assert_same(run[1][name], expected)

    shutil.copytree(tmp_path / "gpu-box", tmp_path / "laptop")
    printed = example("racing.py", "analyze", "laptop", "out", cwd=tmp_path, laptop=True)
    assert all(value in printed for value in ("849.8", "889.1", "213.4"))
    assert pictures_in(tmp_path / "out/racing.mp4") == (len(run[1]) + 1, 1200, 50)
    assert (tmp_path / "out/racing.png").exists()
