"""How well MAPPO and IPPO learn simple_spread: train with the real command, export each actor, and play `mpe2`.

    python -m benchmarks.mappo_learning mappo ippo

It goes on where it stopped. Give another --out, or delete the folder, after changing the code.
"""

import argparse
import warnings
from pathlib import Path

import torch
from mpe2 import simple_spread_v4

from benchmarks.maddpg_learning import EPISODES, actors_of, play, summary, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithms", nargs="+", choices=("mappo", "ippo"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/mappo-learning"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "`torch.jit")  # TorchScript is deprecated upstream, and works.
    for algorithm in arguments.algorithms:
        runs = [train(arguments.out, "simple_spread", "--algo", algorithm, "--seed", k) for k in arguments.seeds]
        with torch.no_grad():
            scores = [play(simple_spread_v4.parallel_env(), actors_of(run)).sum() / EPISODES for run in runs]
        print(f"{algorithm} at {runs[0].steps:,} steps, team return in mpe2: {summary(scores)}", flush=True)


if __name__ == "__main__":
    main()
