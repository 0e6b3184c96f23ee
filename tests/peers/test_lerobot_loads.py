"""Exports in the real LeRobot and robomimic, whose items must be those of a TorchDataset."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rollbook
from support import real

PYTHON = os.environ.get("ROLLBOOK_LEROBOT")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="`make lerobot` runs these"),
    pytest.mark.filterwarnings("ignore::rollbook.DataWarning"),
]


def loaded(db, tmp_path, format, offsets):
    root = db.export(tmp_path / "export", format=format, where="run = 'cut'")
    command = [PYTHON, Path(__file__).with_name("in_lerobot.py"), format, root, tmp_path / "out", json.dumps(offsets)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "PYTHONPATH": ""}
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return np.load(tmp_path / "out.npz")


@pytest.mark.parametrize("format", ["lerobot", "lerobot2"])
@pytest.mark.parametrize(("name", "camera"), [("v3-piper", "top"), ("v2-gr00t", "ego_view")])
def test_lerobot_gives_every_row_and_trains(db, tmp_path, format, name, camera):
    run, camera = db.import_(real(f"lerobot-{name}")), f"observation.images.{camera}"
    cut = db.copy([run[0], run[-1]], name="cut", start=7, stop=30)
    offsets = {camera: [-1, 0], "observation.state": [-2, 0], "action": list(range(16))}
    theirs, ours = loaded(db, tmp_path, format, offsets), list(rollbook.TorchDataset(cut, offsets, pad=True))
    for column in ours[0]:
        errors = np.abs(np.stack([item[column] for item in ours]).astype(float) - theirs[column])
        assert errors.mean() < 2 if column == camera else errors.max() < 1e-5  # LeRobot gives float32.
    assert theirs["task"].tolist() == cut.read("info.task").tolist()
    assert theirs["losses"][-1] < theirs["losses"][0]


def test_robomimic_gives_every_row(db, tmp_path):
    cut = db.copy(db.import_(real("robomimic-reach/bctraj_10train_1valid.hdf5"))[:3], name="cut", start=5)
    offsets = dict.fromkeys(["action", *(f"observation.{key}" for key in cut[0]["observation"])], (0, 1, 2, 3))
    theirs, ours = loaded(db, tmp_path, "robomimic", offsets), list(rollbook.TorchDataset(cut, offsets, pad=True))
    for column in offsets:
        assert theirs[column].ravel() == pytest.approx(np.stack([item[column] for item in ours]).ravel(), abs=1e-6)
