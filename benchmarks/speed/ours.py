"""The worker for jaxrl. It uses only public functions, so that it can measure an older release too."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl
from benchmarks.speed import kernels, worker, workloads
from benchmarks.speed.worker import Result, Trainer
from benchmarks.speed.workloads import Work
from jaxrl import ppo, sweep, train


def start(work: Work) -> Result:
    jaxrl.use_all_cores(work.devices)
    return {
        "version": jaxrl.__version__,
        "jax": jax.__version__,
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in jax.devices()],
        "root": str(Path(jaxrl.__file__).resolve().parents[1]),
    }


def build(work: Work) -> Any:
    env = ("gymnasium:" if work.on_host else "gymnax:" * work.has_images) + work.env
    if work.sac_width:
        sizes = {name: getattr(work, name) for name in ("num_envs", "rollout_length", "learning_rate")}
        network = jaxrl.Network(hidden=(work.sac_width,) * 2)
        return jaxrl.sac.standard(env, network=network, learning_starts=workloads.SAC_WARM_UP, **workloads.SAC, **sizes)
    names = ("num_envs", "rollout_length", "num_minibatches", "num_epochs", "learning_rate")
    hidden = (128,) if work.has_images else (64, 64)
    return ppo.standard(
        env,
        network=jaxrl.Network(hidden=hidden, activation=work.activation, shared_critic=False),
        max_grad_norm=workloads.MAX_GRAD_NORM,
        entropy_coefficient=workloads.ENTROPY_COEFFICIENT,
        **{name: getattr(work, name) for name in names},
    )


def make_trainer(work: Work) -> Trainer:
    agent = build(work)

    def trainer(updates: int) -> object:
        steps = updates * work.steps_per_update
        if work.seeds == 1:
            return train(agent, steps, progress=False, log_every=steps)
        return sweep(agent, steps, range(work.seeds), progress=False, log_every=steps)

    return trainer


def solve(work: Work, seed: int, most_seconds: float) -> Result:
    began, solved = time.perf_counter(), {}

    def stop_when_solved(metrics: dict[str, float]) -> None:
        if metrics["episode_return"] >= workloads.SOLVED:
            solved["steps"] = metrics["steps"]
        if solved or time.perf_counter() - began > most_seconds:
            raise jaxrl.StopTraining

    watching = {"log_every": work.updates * work.steps_per_update, "callback": stop_when_solved}
    train(build(work), workloads.MOST_SOLVE_STEPS, seed, progress=False, **watching)
    return {"seconds": time.perf_counter() - began, "steps": solved.get("steps")}


def long_run(work: Work) -> Result:
    """One run with the default logs and checkpoints, and what a checkpoint of its end costs."""
    with tempfile.TemporaryDirectory() as folder:
        run, seconds = train(build(work), work.updates * work.steps_per_update, out=folder, progress=False), []
        for _ in range(5):
            began = time.perf_counter()
            run.save(folder, overwrite=True)
            seconds.append(time.perf_counter() - began)
    return {"seconds": float(run.metrics["seconds"][-1]), "checkpoint_seconds": statistics.median(seconds)}


def count_kernels(work: Work) -> Result:
    agent = build(work)
    state = jax.eval_shape(jaxrl.init, agent, jax.random.key(0))
    return kernels.count(jax.jit(jaxrl.step).lower(agent, state).compile().as_text(), work.rollout_length)


def peak_flops(_: Work) -> Result:
    """The best rate at which the machine multiplies large float32 matrices."""
    is_cpu = jax.default_backend() == "cpu"
    side = 1024 if is_cpu else 8192
    matrix, multiply, seconds = jnp.ones((side, side)), jax.jit(lambda x: jnp.matmul(x, x, precision="highest")), []
    for _repeat in range(30):
        began = time.perf_counter()
        multiply(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    # On a CPU, one device's product already uses every core.
    return {"peak_flops": 2 * side**3 / min(seconds) * (1 if is_cpu else jax.device_count())}


if __name__ == "__main__":
    worker.serve(start, make_trainer, solve=solve, long_run=long_run, kernels=count_kernels, peak_flops=peak_flops)
