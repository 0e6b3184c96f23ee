"""What wrote the databases tests/schema/format-1, format-2 and format-3, and the values that they hold.

They stand for users' stored data, so none of their files is ever written again. From format 2 on, each function made
the run of its name. Format 3 starts with the runs of the two earlier ones.
"""

import collections
import contextlib
import json
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from scene_envs import MODEL, Changing

import rollbook
from support import Counter, Scripted, assert_same, plain_reader, write

Point = collections.namedtuple("Point", "x y")
IMAGES = (np.arange(4 * 40 * 30) % 251).astype(np.uint8).reshape(4, 40, 30)
ROWS = {
    "observation": [{"image": IMAGES[t], "pair": (np.float16(t / 4), Point(t, t > 1))} for t in range(4)],
    "action": ["a", "go left", "é→\0"],
    "reward": [1.5, 0.0, -1.0],
    "reward_vector": [np.float32([1, 0.5]), np.float32([2, -2]), np.float32([0, -1])],
    "info": [
        {"mixed": 1, "ragged": np.ones((1, 2)), "raw": b"\xff\0"},
        {"mixed": "two", "ragged": np.zeros((0, 3)), "list": ["x", None, {"deep": 2j}]},
        {"nested": {7: np.uint64(2**64 - 1)}},
    ],
    "reset_info": [{"level": 3}],
    "value": [np.float32(0.1), None, np.float32("-inf")],
}
SEQUENCES = [(), (1,), (2, 3, 4)]


class Pair(ParallelEnv):
    """a leaves after one step, and b after two."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.t, self.agents = self.t + 1, self.agents[1:]
        ended = {agent: agent not in self.agents for agent in actions}
        return dict.fromkeys(actions, self.t), dict.fromkeys(actions, 2.0), ended, dict.fromkeys(actions, False), {}


def make_format_1(db):
    options = {"tags": {"lr": 0.1}, "constants": {"c": np.int8([1, -2])}, "gamma": 0.5, "env": "Made-v0", "fps": 12}
    with db.writer("first name", **options) as writer:
        columns = {name: ROWS[name] for name in ("observation", "action", "info", "value")}
        columns |= {"reward": ROWS["reward_vector"], "reset_info": ROWS["reset_info"][0], "frame": IMAGES}
        writer.add_episode(**columns, seed=2**64 - 1, terminated=True, truncated=True)
    db.rename(writer.run, "kinds")
    env = Scripted(SEQUENCES, observation_space=spaces.Sequence(spaces.Discrete(5)))
    db.record(env, lambda observation: 1, name="sequences", seed=0)
    db.record(Pair, lambda observation: observation, name="team", seed=0)
    actions = iter([0] * 10)
    with pytest.raises(StopIteration):
        db.record(lambda: Counter(size=(2, 2)), lambda observation: next(actions), name="later", episodes=5, seed=0)
    db.derive("later", lambda observation: rollbook.Decision(2, value=-observation[0]), name="critic")
    db.render(db.run("later")[2], lambda: Counter(size=(2, 2)))
    db.delete([db.run("later")[1], write(db, "gone")])


# The second episode starts inside the first chunk, and ends in the second, which is padded.
PROMPTS = [[f"{t} é→\0" + "go left. " * 1000 for t in range(rows)] for rows in (3, 120)]
OPTIONS = [{"goal": np.float32([[0.1, 2]]), "cell": (1, np.int8(2)), "by": {3: "é"}}, None]
SHARED_OPTIONS = {"flags": np.array([True, False]), "names": np.array(["é", "abc"]), "odd": [{"$type": np.inf}, None]}


class Steered(Counter):
    action_space = spaces.Box(-1, 1, (1,), np.float64)


def text(db):
    with db.writer("text") as writer:
        for prompts in PROMPTS:
            steps = len(prompts) - 1
            info = [{"raw": b"\xff" * t, "words": ["a", ""]} if t % 2 else {} for t in range(steps)]
            writer.add_episode(prompts, [""] * steps, np.ones(steps), info=info, terminated=True, truncated=False)


def plain(db):
    write(db, "plain")


def notes(db):
    episode = write(db, "notes")[0]
    db.note(episode, "first")
    db.note(episode, "é→ second")
    db.note(episode, "removed", step=1)
    db.note(episode, None, step=1)
    db.note(episode, "last step", step=2)


def seeds(db):
    db.record(Counter(), "random", seeds=[2**64 - 1, 0, 7], name="seeds")


def reset_options(db):
    db.record(Counter(), "random", reset_options=OPTIONS, seed=0, name="reset_options")


def branch(db):
    parent = db.record(Counter(), lambda _: 0, seed=4, name="parent of branch")[0]
    db.branch(parent, 1, lambda _: rollbook.Decision(1, sure=0.5), action=2, env=Counter(), seed=9, name="branch")


def without_rewards(db):
    with db.writer("without_rewards") as writer:
        for reward in (None, [1.0, np.nan], [1.0, 2.0]):
            writer.add_episode([0, 1, 2], [5, 6], reward, terminated=True, truncated=False)


def precisions(db):
    options = {"seed": 1, "reset_options": SHARED_OPTIONS, "name": "parent of precisions"}
    parent = db.record(Steered(), lambda _: np.float32([0.1]), **options)[0]
    db.branch(parent, 2, lambda _: np.float64([0.1]), env=Steered(), seed=0, name="precisions")


def additions(db):
    """Every other kind of file, in a run whose files hold a hash of its seeds."""
    constants = {"rules": PROMPTS[1][0] * 10}
    run = db.record(lambda: Counter(size=(2, 2)), lambda _: 0, seeds=[5, 3, 1], constants=constants, name="additions")
    db.derive(run, lambda _: rollbook.Decision(1, reason=PROMPTS[1][0] * 10), name="critic")
    db.render(run[2], lambda: Counter(size=(2, 2)))
    db.note(run[1], "goes with its episode")
    db.delete(run[1])


def rollout(db):
    """Without rewards, a final observation or a final frame, and with a note on its interrupted episode."""
    steps = np.arange(3)[:, None]
    with db.writer("rollout") as writer:
        frames = np.full((3, 1, 2, 2, 3), 7, np.uint8)
        writer.add_rollout(steps, steps + 5, None, terminated=steps == 1, truncated=steps < 0, frame=frames)
    db.note(writer.run.interrupted[0], "cut short")


def closings(db):
    for name in ("job", "deleted job"):
        for part in range(2):
            db.record(Counter(), lambda _: 0, seeds=[8, 9], part=(part, 2), name=name)
    db.rename("job", "closings")
    db.delete("deleted job")


RUNS = (seeds, reset_options, branch, text, plain, notes, without_rewards, precisions, additions, rollout, closings)


def make_format_2(db):
    for add in RUNS:
        add(db)


ANNOTATIONS = {"success": True, "count": -(2**62), "cost": -0.1, "kind": "é→ crash"}
SHADES = [20 + 30 * t for t in range(8)]
SLIDE = [[0.0, 0], [0.25, 0], [0.5, 0], [1.0, 0]]


def annotations(db):
    first, second = run = write(db, "annotations", lengths=(3, 2))
    db.annotate(run, cost=9.5, removed=1)
    db.annotate(first, **ANNOTATIONS)
    db.annotate(run, removed=None)
    db.note(second, "beside the annotations", step=1)


def versions(db):
    """Columns and frames that replace others, and columns that were deleted."""
    run = db.record(lambda: Counter(size=(2, 2)), lambda _: 0, episodes=2, seed=0, frames=1, name="versions")
    db.add_columns(run, lambda one: {"r": one["reward"], "dropped": one["reward"]}, name="kept")
    db.add_columns(run, lambda one: {"r": one["reward"] * (one.index + 2)}, name="kept", overwrite=True)
    db.add_columns(run, lambda one: {"r": one["reward"]}, name="gone")
    db.delete_columns(run, "gone")
    db.render(run, lambda: Counter(size=(1, 3)), overwrite=True)


def scenes(db):
    db.record(Changing, lambda _: np.float32([1]), episodes=2, seed=0, name="scenes")
    run = write(db, "added scene")
    model = Changing().mujoco.MjModel.from_xml_string(MODEL)
    db.add_scene(run, model, qpos=lambda _: np.ones((4, 2)))
    db.add_scene(run, model, qpos=lambda _: SLIDE, overwrite=True)


def video(db):
    """A LeRobot camera whose pictures are stored out of order, and a copy that starts between two keyframes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("video/meta/episodes/chunk-000").mkdir(parents=True)
        with av.open("video/top.mp4", "w") as container:
            stream = container.add_stream("libx264", 10, {"g": "4", "bf": "2", "x264-params": "b-adapt=0:scenecut=0"})
            stream.width, stream.height, stream.pix_fmt = 16, 16, "yuv420p"
            for shade in SHADES:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), shade, np.uint8))))
            container.mux(stream.encode())
        info = {"codebase_version": "v3.0", "fps": 10, "data_path": "data.parquet", "video_path": "top.mp4"}
        info["features"] = {"observation.top": {"dtype": "video"}}
        Path("video/meta/info.json").write_text(json.dumps(info))
        listed = {"episode_index": [0], "length": [8]}
        listed |= {f"{of}/{key}_index": [0] for of in ("data", "videos/observation.top") for key in ("chunk", "file")}
        listed |= {"videos/observation.top/from_timestamp": [0.0], "videos/observation.top/to_timestamp": [0.8]}
        for name, table in {
            "data": {"action": np.arange(8.0), "episode_index": [0] * 8, "task_index": [0] * 8},
            "meta/tasks": {"task_index": [0], "task": ["look"]},
            "meta/episodes/chunk-000/file-000": listed,
        }.items():
            pq.write_table(pa.table(table), f"video/{name}.parquet")
        db.copy(db.import_("video"), name="copy", start=2, stop=7)


def branches(db):
    parent = db.record(Counter(), lambda _: 0, seed=4, name="parent of branches")[0]
    with pytest.warns(rollbook.DataWarning, match="all the same"):
        db.branch(parent, [0, 2], lambda _: 1, env=Counter(), episodes=2, seed=0, name="branches")


def plans(db):
    db.record(Counter(), rollbook.chunked(lambda _: np.array([2, 1, 0]), execute=2), seed=0, name="plans")


def make_format_3(db):
    for add in (make_format_1, make_format_2, annotations, versions, scenes, video, branches, plans):
        add(db)


def assert_the_plain_reader_agrees(db):
    read_run, runs = plain_reader()["read_run"], {run.id: run for run in db.runs()}
    for folder in (db.path / "runs").iterdir():
        found, run = read_run(folder), runs.get(folder.name, ())
        assert sorted(found) == [episode.index for episode in run]
        for episode in run:
            assert {name for _, name in found[episode.index]} >= set(episode.columns)
            for (agent, name), rows in found[episode.index].items():
                if name != "_scene":
                    assert_same(rows, list((episode.agent(agent) if agent else episode)._rows(name)))
