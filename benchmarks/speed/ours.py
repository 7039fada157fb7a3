"""One measurement of jaxrl, through its public functions, in a process of its own."""

import importlib.metadata
import statistics
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl
from benchmarks.speed import kernels, workloads
from benchmarks.speed.workloads import Work
from jaxrl import ppo


def build(work: Work, **settings: Any) -> Any:
    if work.devices is not None:
        jaxrl.use_all_cores(work.devices or None)
    sizes = {name: getattr(work, name) for name in ("num_envs", "rollout_length", "num_minibatches", "num_epochs")}
    if work.has_images:
        settings["network"] = jaxrl.Network(hidden=(128,), activation="relu", shared_critic=False)
    return ppo.standard(("gymnasium:" if work.on_host else "gymnax:" * work.has_images) + work.env, **sizes, **settings)


def throughput(work: Work) -> dict[str, Any]:
    agent, quiet = build(work), {"progress": False, "log_every": work.steps}
    train, sweep = jaxrl.train, jaxrl.sweep  # Imports are not compiling.
    jax.devices()
    if work.seeds == 1:
        return workloads.measure(work, lambda: train(agent, work.steps, **quiet))
    return workloads.measure(work, lambda: sweep(agent, work.steps, range(work.seeds), **quiet))


def long_run(work: Work) -> dict[str, Any]:
    """One run with the default logs and checkpoints, and what a checkpoint of its end costs."""
    with tempfile.TemporaryDirectory() as folder:
        run, seconds = jaxrl.train(build(work), work.steps, out=folder, progress=False), []
        for _ in range(5):
            began = time.perf_counter()
            run.save(folder, overwrite=True)
            seconds.append(time.perf_counter() - began)
    return {"seconds": float(run.metrics["seconds"][-1]), "checkpoint_seconds": statistics.median(seconds)}


def count_kernels(work: Work) -> dict[str, Any]:
    agent = build(work)
    state = jax.eval_shape(jaxrl.init, agent, jax.random.key(0))
    return kernels.count(jax.jit(jaxrl.step).lower(agent, state).compile().as_text(), work.rollout_length)


def solve(work: Work) -> dict[str, Any]:
    """Seconds until the sampled policy scores 475, compiling included. `work.seeds` is the seed."""
    agent, step, began = build(work, learning_rate=workloads.SOLVE_RATE), jax.jit(jaxrl.step), time.perf_counter()
    state = jaxrl.init(agent, jax.random.key(work.seeds))
    for _ in range(workloads.MOST_SOLVE_ROUNDS):
        for _ in range(workloads.SOLVE_UPDATES):
            state, _ = step(agent, state)
        returns = jaxrl.evaluate(jaxrl.Run(agent, state).policy, work.env, workloads.SOLVE_EPISODES, sample=True)
        if returns.mean() >= workloads.SOLVED:
            return {"seconds": time.perf_counter() - began, "steps": int(state.steps)}
    return {"seconds": None}


def machine(_: Work) -> dict[str, Any]:
    """The devices, and the best rate at which they multiply large float32 matrices."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, multiply, seconds = jnp.ones((side, side)), jax.jit(lambda x: jnp.matmul(x, x, precision="highest")), []
    for _repeat in range(30):
        began = time.perf_counter()
        multiply(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return {
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in jax.devices()],
        "peak_flops": 2 * side**3 / min(seconds) * jax.device_count(),
        "versions": {name: importlib.metadata.version(name) for name in ("jaxrl-bridge", "jax", "flax", "gymnasium")},
    }


if __name__ == "__main__":
    workloads.serve(
        {"throughput": throughput, "long_run": long_run, "kernels": count_kernels, "solve": solve, "machine": machine}
    )
