"""The worker for Stable-Baselines3 and for SBX, which has its interface. Both run on the CPU, where MLPs are faster."""

import importlib
import importlib.util
import statistics
import time
import timeit
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed import worker, workloads
from benchmarks.speed.worker import Result, Trainer
from benchmarks.speed.workloads import Work

IS_SBX = importlib.util.find_spec("sbx") is not None  # Each has an environment of its own.
library = importlib.import_module("sbx" if IS_SBX else "stable_baselines3")


def start(work: Work) -> Result:
    """Give PyTorch the number of threads with which an epoch is fastest."""
    if IS_SBX:
        importlib.import_module("jax").devices()
        return {"version": library.__version__}
    model, seconds = build(work._replace(num_epochs=1)), {}
    model.learn(work.steps_per_update)
    for threads in {worker.cores(), *(2**k for k in range(5) if 2**k < worker.cores())}:
        torch.set_num_threads(threads)
        seconds[threads] = min(timeit.repeat(lambda: model.learn(work.steps_per_update), number=1, repeat=3))
    torch.set_num_threads(min(seconds, key=seconds.__getitem__))
    return {"version": library.__version__, "threads": torch.get_num_threads()}


def build(work: Work, seed: int = 0) -> Any:
    """Both default to a separate actor and critic of 64 × 64 with tanh, and for SAC to ReLU."""
    if work.sac_width:
        return library.SAC(
            "MlpPolicy",
            make_vec_env(work.env, work.num_envs, seed),
            work.learning_rate,
            learning_starts=workloads.SAC_WARM_UP
            - 1,  # It learns once it is past this, and we once we have reached it.
            policy_kwargs={"net_arch": [work.sac_width] * 2},
            train_freq=work.rollout_length,
            gradient_steps=work.steps_per_update,
            seed=seed,
            device="cpu",
            **workloads.SAC,
        )
    if work.activation != "tanh":
        raise ValueError(f"activation={work.activation!r} is not set up for this peer; use tanh.")
    return library.PPO(
        "MlpPolicy",
        make_vec_env(work.env, work.num_envs, seed),
        work.learning_rate,
        n_steps=work.rollout_length,
        batch_size=work.batch_size,
        n_epochs=work.num_epochs,
        ent_coef=workloads.ENTROPY_COEFFICIENT,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        seed=seed,
        device="cpu",
    )


def make_trainer(work: Work) -> Trainer:
    model = build(work)
    return lambda updates: model.learn(updates * work.steps_per_update)


def solve(work: Work, seed: int, most_seconds: float) -> Result:
    began, model = time.perf_counter(), build(work, seed)
    monitors, is_solved = model.get_env().envs, False
    while not is_solved and model.num_timesteps < workloads.MOST_SOLVE_STEPS:
        before = [len(monitor.get_episode_rewards()) for monitor in monitors]
        model.learn(work.updates * work.steps_per_update, reset_num_timesteps=False)
        returns = [
            value
            for monitor, old in zip(monitors, before, strict=True)
            for value in monitor.get_episode_rewards()[old:]
        ]
        is_solved = statistics.fmean(returns) >= workloads.SOLVED
        if time.perf_counter() - began > most_seconds:
            break
    return {"seconds": time.perf_counter() - began, "steps": model.num_timesteps if is_solved else None}


if __name__ == "__main__":
    worker.serve(start, make_trainer, solve=solve)
