"""One measurement of Stable-Baselines3 or of SBX, which has its interface, in the peers' environment."""

import functools
import importlib
from typing import Any

from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed import workloads
from benchmarks.speed.workloads import Work


def throughput(package: str, work: Work) -> dict[str, Any]:
    """Both default to a separate actor and critic of 64 × 64 with tanh."""
    module, batch_size = importlib.import_module(package), work.num_envs * work.rollout_length // work.num_minibatches
    sizes = {"n_steps": work.rollout_length, "batch_size": batch_size, "n_epochs": work.num_epochs}
    model = module.PPO("MlpPolicy", make_vec_env(work.env, work.num_envs, seed=0), **sizes, seed=0)
    return workloads.measure(work, lambda: model.learn(work.steps)) | {"version": module.__version__}


if __name__ == "__main__":
    workloads.serve({name: functools.partial(throughput, name) for name in ("stable_baselines3", "sbx")})
