"""Attention masks for driving: a mask network decides what the driver of racing.py may see.

    python examples/attention.py fit DRIVER mask.pt
    python examples/attention.py record lab [--driver DRIVER] [--checkpoint mask.pt] [--episodes N]
    python examples/attention.py analyze lab out

`analyze` needs neither torch nor gymnasium. DRIVER is the checkpoint of racing.py, and `fit` learns a sparse mask
under which it keeps its actions. A network whose file is not given is untrained, and the run says so.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import racing

import rollbook
from rollbook import analysis

SPARSITY = 0.3  # What a mask of all ones costs, in nats of change to the driver's probabilities.


def load_mask_network(checkpoint):
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(  # Frames [N, 4, 96, 96] to a mask [N, 1, 96, 96], from 0 to 1.
        *(nn.AvgPool2d(2), nn.BatchNorm2d(4), nn.Conv2d(4, 12, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, padding=2, dilation=2), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=4, dilation=4)),
        *(nn.ReLU(), nn.Conv2d(12, 1, 3, padding=1), nn.Upsample(scale_factor=4, mode="bilinear"), nn.Sigmoid()),
    )
    nn.init.constant_(net[-3].bias, 2)  # It starts by hiding little.
    if checkpoint:
        net.load_state_dict(torch.load(checkpoint, weights_only=True, map_location="cpu"))
    return net.eval()


def as_policy(driver, mask_network=None):
    """The driver may be any callable: it is only ever shown the observation times the mask."""

    def masked(frames):
        mask = mask_network(frames)
        return *driver(frames * mask), mask[:, 0]

    if mask_network is None:
        return rollbook.TorchPolicy(driver, output=("probs", "value"), actions=racing.ACTIONS)
    return rollbook.TorchPolicy(masked, output=("probs", "value", "mask"), actions=racing.ACTIONS)


def fit(args):
    import torch

    driver, net = racing.load_network(args.driver).requires_grad_(False), load_mask_network(None).train()
    with tempfile.TemporaryDirectory() as folder, rollbook.open(folder) as db:
        run = db.record(racing.make_env, as_policy(driver), episodes=args.episodes, seed=1000, max_steps=args.max_steps)
        seen = torch.as_tensor(np.concatenate([episode["observation"][:-1] for episode in run]))
        wanted = torch.as_tensor(run.read("probs"))
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(args.updates):
        rows = torch.randint(len(seen), (32,))
        frames = seen[rows].float()
        mask = net(frames)
        probs, _ = driver(frames * mask)
        change = torch.nn.functional.kl_div((probs + 1e-8).log(), wanted[rows], reduction="batchmean")
        optimiser.zero_grad()
        (change + SPARSITY * mask.mean()).backward()
        optimiser.step()
    print(f"On the last batch, the mask's mean was {mask.mean():.2f}, and it moved the driver by {change:.3f} nats.")
    torch.save(net.state_dict(), args.checkpoint)


def record(args):
    db, driver = rollbook.open(args.database), racing.load_network(args.driver)
    for name, mask_network, checkpoint in (
        ("plain", None, args.driver),
        ("masked", load_mask_network(args.checkpoint), args.checkpoint),
    ):
        run = db.record(
            racing.make_env,
            as_policy(driver, mask_network),
            episodes=args.episodes,
            seed=args.seed,
            name=name + ("" if args.driver and checkpoint else "-untrained"),
            max_steps=args.max_steps,
            labels={"probs": racing.LABELS},
            checkpoint=checkpoint,
        )
        print(run)


def analyze(args):
    db = rollbook.open(args.database)
    db.sql("pivot episodes on run using round(first(total_reward), 1) group by seed order by seed").show()
    db.sql("select run, round(avg(total_reward), 1) as mean_return from episodes group by run order by run").show()
    best = db.episodes("run like 'masked%'", order_by="total_reward desc", limit=1)[0]
    analysis.video(best, args.output / "attention.mp4", panels=["attention"], fps=40, overwrite=True)
    panels = ["observation", "mask", "masked", "attention"]
    stills = analysis.snapshots(best, args.output / "snapshots", every=25, panels=panels, overwrite=True)
    print(f"Wrote attention.mp4 and {len(stills)} snapshots in {args.output} for {best}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    halves = parser.add_subparsers(required=True)
    fitting, recording, analyzing = map(halves.add_parser, ("fit", "record", "analyze"))
    fitting.add_argument("driver", type=Path)
    fitting.add_argument("checkpoint", type=Path)
    fitting.add_argument("--updates", type=int, default=1000)
    fitting.set_defaults(half=fit)
    recording.add_argument("database")
    recording.add_argument("--driver", type=Path)
    recording.add_argument("--checkpoint", type=Path)
    recording.add_argument("--seed", type=int, default=0)
    recording.set_defaults(half=record)
    for driving in (fitting, recording):
        driving.add_argument("--episodes", type=int, default=3)
        driving.add_argument("--max-steps", type=int, default=1000)
    analyzing.add_argument("database")
    analyzing.add_argument("output", type=Path)
    analyzing.set_defaults(half=analyze)
    args = parser.parse_args()
    try:
        args.half(args)
    except rollbook.Error as error:
        parser.exit(1, f"error: {error}\n")
