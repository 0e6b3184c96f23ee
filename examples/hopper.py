"""Records an RL Zoo Hopper agent, and then makes a video of its worst episode from two cameras.

    python examples/hopper.py record lab Hopper-v3.zip
    python examples/hopper.py analyze lab worst.mp4

`record` needs the extras sb3 and mujoco, and the files of https://huggingface.co/sb3/ppo-Hopper-v3. It stores no
frames. `analyze` draws the stored scene, and needs MuJoCo but neither gymnasium nor torch.
"""

import sys

import rollbook
from rollbook import analysis

command, database, path = sys.argv[1:]
db = rollbook.open(database)

if command == "record":
    print(db.record("Hopper-v5", rollbook.load_sb3(path), episodes=10, seed=0, name="hopper"))
else:
    [worst] = db.episodes(order_by="total_reward", limit=1)
    side = analysis.View("track", size=(400, 400), title="from the side")
    ahead = analysis.View({"body": "torso", "azimuth": 160, "distance": 3}, size=(400, 400), title="from ahead")
    # The last 100 steps show the fall.
    print(worst, analysis.video(worst, path, panels=[side, ahead, "value"], start=-100, fps=30, overwrite=True))
