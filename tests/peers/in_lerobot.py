"""Runs in LeRobot's own environment. It loads an export, and saves what the loader gave as an npz file."""

import json
import sys

import numpy as np
import torch

kind, root, out, offsets = *sys.argv[1:4], json.loads(sys.argv[4])
if kind == "robomimic":
    from robomimic.utils import dataset, obs_utils

    keys = [name.removeprefix("observation.") for name in offsets if name != "action"]
    obs_utils.initialize_obs_modality_mapping_from_dict({"low_dim": keys})
    data = dataset.SequenceDataset(root, keys, ["actions", "rewards", "dones"], seq_length=len(offsets["action"]))
    items = [data[index] for index in range(len(data))]
    items = [{"action": one["actions"]} | {f"observation.{key}": one["obs"][key] for key in keys} for one in items]
    np.savez(out, **{name: np.stack([item[name] for item in items]) for name in items[0]})
    sys.exit()

from lerobot.configs import FeatureType  # noqa: E402
from lerobot.datasets.lerobot_dataset import LeRobotDataset  # noqa: E402
from lerobot.policies.act.configuration_act import ACTConfig  # noqa: E402
from lerobot.policies.act.modeling_act import ACTPolicy  # noqa: E402
from lerobot.policies.act.processor_act import make_act_pre_post_processors  # noqa: E402
from lerobot.utils.feature_utils import dataset_to_policy_features  # noqa: E402

if kind == "lerobot2":
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    convert_dataset("local/export", root=root, push_to_hub=False)
fps = LeRobotDataset("local/export", root).fps
times = {name: [offset / fps for offset in own] for name, own in offsets.items()}
items = list(LeRobotDataset("local/export", root, delta_timestamps=times))
saved = {"task": [item["task"] for item in items]}
for name in (*offsets, *(f"{name}_is_pad" for name in offsets)):
    rows = [item[name] for item in items]
    saved[name] = np.stack([(row * 255).round().byte().movedim(-3, -1) if row.ndim > 2 else row for row in rows])

data = LeRobotDataset("local/export", root, delta_timestamps={"action": times["action"]})
features = dataset_to_policy_features(data.meta.features)
outputs = {name: features.pop(name) for name, one in list(features.items()) if one.type is FeatureType.ACTION}
small = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "pretrained_backbone_weights": None}
sizes = dict.fromkeys(("chunk_size", "n_action_steps"), len(times["action"]))
config = ACTConfig(input_features=features, output_features=outputs, device="cpu", **small, **sizes)
torch.manual_seed(0)
policy, (prepare, _) = ACTPolicy(config), make_act_pre_post_processors(config, data.meta.stats)
optimiser, saved["losses"] = torch.optim.Adam(policy.parameters(), 1e-3), []
batch = prepare(next(iter(torch.utils.data.DataLoader(data, 2, shuffle=True))))
for _ in range(4):
    optimiser.zero_grad()
    (loss := policy(batch)[0]).backward()
    optimiser.step()
    saved["losses"].append(loss.item())
np.savez(out, **saved)
