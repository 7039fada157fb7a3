"""Playing an exported file in Gymnasium, gymnax or MuJoCo Playground, through each library's own interface."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
import torch

import jaxrl
from examples.score import play


def score(file: Path, policy: jaxrl.Policy, env_id: str, episodes: int) -> dict[str, list[float]]:
    """The `returns` of the TorchScript `file`; in a JAX library also `jax_returns` of `policy`, from equal starts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit")
        module = torch.jit.load(file)
    library, _, name = env_id.rpartition(":")
    if not library:
        with gymnasium.make(name) as env:
            return {"returns": [play(module, env, seed) for seed in range(episodes)]}

    @torch.no_grad()
    def exported(obs: Any) -> np.ndarray:
        return module(jax.tree.map(lambda part: torch.from_numpy(np.array(part)), obs)).numpy()

    simulator = {"gymnax": _gymnax, "playground": _playground}[library](name)
    return {
        "returns": _play_together(exported, *simulator, episodes),
        "jax_returns": _play_together(lambda obs: policy.act(obs)[0], *simulator, episodes),
    }


def _play_together(act: Callable[[Any], Any], reset: Any, step: Any, limit: int, episodes: int) -> list[float]:
    """The first episode of each of `episodes` envs."""
    keys = jax.random.split(jax.random.key(0), episodes)
    state, obs = reset(keys)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    for time in range(limit):
        state, obs, reward, ended = step(keys, np.full(episodes, time, np.int32), state, act(obs))
        returns += np.where(running, reward, 0.0)
        running &= ~np.asarray(ended)
        if not running.any():
            break
    return returns.tolist()


@functools.cache
def _gymnax(name: str) -> tuple[Any, Any, int]:
    import gymnax

    env, params = gymnax.make(name)

    def step(key: jax.Array, time: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, _ = env.step(jax.random.fold_in(key, time), state, action, params)
        return state, obs, reward, terminated | truncated

    reset = jax.jit(jax.vmap(lambda key: env.reset(key, params)[::-1]))
    return reset, jax.jit(jax.vmap(step)), params.max_steps_in_episode


@functools.cache
def _playground(name: str) -> tuple[Any, Any, int]:
    from mujoco_playground import registry

    env = registry.load(name, config_overrides={"impl": "jax"})

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, state.obs

    def step(key: jax.Array, time: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done != 0

    return jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step)), registry.get_default_config(name).episode_length
