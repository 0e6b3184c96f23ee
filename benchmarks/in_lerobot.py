"""Runs in LeRobot's own environment, and prints the seconds that LeRobot takes to load or to write a dataset."""

import json
import sys
import time

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

task, root, given = *sys.argv[1:3], json.loads(sys.argv[3])
source = LeRobotDataset("local/source", root, video_backend="torchcodec")
if task == "write":
    own = {name: one for name, one in source.features.items() if name.startswith(("observation", "action"))}
    rows = [source[index] for index in range(source.meta.episodes[0]["length"])]
    rows = [
        {
            name: (row[name].movedim(0, -1) * 255).byte().numpy() if "image" in name else row[name].numpy()
            for name in own
        }
        for row in rows
    ]
    own = {name: {key: one[key] for key in ("dtype", "shape", "names")} for name, one in own.items()}
    start, written = time.perf_counter(), LeRobotDataset.create("local/new", source.fps, own, root=given["out"])
    for _ in range(given["episodes"]):
        for row in rows:
            written.add_frame(row | {"task": "push"})
        written.save_episode()
    written.finalize()
else:
    times = {name: np.divide(own, source.fps).tolist() for name, own in given["offsets"].items()}
    data = LeRobotDataset("local/source", root, delta_timestamps=times, video_backend="torchcodec")
    loader = torch.utils.data.DataLoader(data, 32, sampler=given["items"], num_workers=given["workers"])
    start = time.perf_counter()
    for _ in loader:
        pass
print(time.perf_counter() - start)
