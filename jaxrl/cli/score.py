"""`jaxrl eval`."""

import json
from typing import Any

import numpy as np

import jaxrl
from jaxrl.cli import assembly, layers, limits, process, scalars, sources
from jaxrl.cli.scalars import Scalar
from jaxrl.envs import registry
from jaxrl.errors import NonFiniteError, UsageError


def run(source: str, env: str | None, episodes: str, seed: str, as_json: bool, index: str | None, hints: list[str]) -> None:
    with process.plain_warnings():
        process.use_compile_cache()
        count = limits.check("episodes", scalars.count("episodes", Scalar(episodes)))
        first_seed = scalars.count("seed", Scalar(seed), minimum=0)
        of_env = [hint for hint in hints if hint.lstrip().startswith("env.")]
        options = layers.nest(map(layers.assignment, of_env)).get("env", {})
        named = None if env is None else assembly.make_env(options | {"id": env})
        for found in sources.from_flags(source, index, [hint for hint in hints if hint not in of_env]):
            if named is None and found.agent is None:
                raise UsageError(f"{source} does not hold its env; name one with --env.")
            chosen = assembly.with_options(found.agent.env, options) if named is None else named
            returns = jaxrl.evaluate(found.policy, chosen, count, first_seed).astype(np.float64)
            if not np.isfinite(returns).all():
                raise NonFiniteError(f"The return of episode {np.isfinite(returns).argmin()} is not finite.")
            print(_report(found, registry.describe(chosen), returns, as_json))


def _report(source: sources.Source, spec: Any, returns: np.ndarray, as_json: bool) -> str:
    if as_json:
        facts = {"env": spec.name, "episodes": len(returns), "mean": returns.mean(), "std": returns.std()}
        member = {} if source.member is None else {"run": source.member}
        return json.dumps(member | facts | {"returns": returns.tolist()})
    return (
        f"{source.label}{spec.name}: {'team ' * (len(spec.agents) > 1)}return {returns.mean():.2f} ± {returns.std():.2f} over "
        f"{len(returns)} episodes (from {returns.min():.2f} to {returns.max():.2f})."
    )
