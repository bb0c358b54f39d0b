"""Trains a quadruped to follow a joystick, exports the policy, and rehearses it.

python examples/quadruped/walk.py [MODEL.xml] [--out runs/quadruped]
"""

import argparse
import subprocess
import sys
import sysconfig
from pathlib import Path

from td3_train import export, train

HERE = Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", type=Path, default=HERE / "robot.xml")
parser.add_argument("--out", type=Path, default=Path("runs/quadruped"))
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--video", help="also film the rehearsal, as .mp4, .webm or .gif")
options = parser.parse_args()

run = train(
    f"{HERE / 'env.py'}:Quadrupeds",
    config=HERE / "settings.toml",
    env_kwargs={"model": str(options.model.resolve())},
    steps=options.steps,
    out=options.out,
)
policy = export(run, options.out / "policy.onnx")
rehearsal = ["sim", str(policy), str(options.model), "--command", "0.8,0,0.3", "--delay", "0.02"]
rehearsal += ["--push", "30", *(["--video", options.video] if options.video else [])]
sys.exit(subprocess.call([Path(sysconfig.get_path("scripts"), "td3"), *rehearsal]))
