"""`jaxrl eval`."""

import json
from typing import NamedTuple

import numpy as np

import jaxrl
from jaxrl._base import NonFiniteError, UsageError
from jaxrl.cli import assembly, layers, paths, scalars, sources
from jaxrl.cli.scalars import Scalar
from jaxrl.envs import EnvSpec, registry


class Request(NamedTuple):
    """The command line, as text."""

    source: str
    env: str | None
    episodes: str
    seed: str
    as_json: bool
    video: str | None
    member: str | None
    best: bool
    hints: tuple[str, ...]


def run(request: Request) -> None:
    episodes = scalars.count("episodes", Scalar(request.episodes))
    seed = scalars.count("seed", Scalar(request.seed), minimum=0)
    video = None if request.video is None else paths.to_write("--video", request.video)
    hints = layers.nest(map(layers.assignment, request.hints))
    options = scalars.mapping("env", hints.pop("env", None))
    if "id" in options:
        raise UsageError("--set changes only the env's options; name another env with --env.")
    named = None if request.env is None else assembly.make_env(options | {"id": request.env})
    for found in sources.from_flags(request.source, request.member, request.best, hints):
        env = named if named or found.agent is None else assembly.with_options(found.agent.env, options)
        if env is None:
            raise UsageError(f"{request.source} does not hold its env; name one with --env.")
        file = video and paths.labelled(video, found.member)
        returns = jaxrl.evaluate(found.policy, env, episodes, seed, video=file).astype(np.float64)
        if not np.isfinite(returns).all():
            raise NonFiniteError(f"The return of episode {np.isfinite(returns).argmin()} is not finite.")
        print((_as_json if request.as_json else _as_text)(found, registry.describe(env), returns))
        if file and not request.as_json:
            print(f"Wrote {file}.")


def _as_json(source: sources.Source, spec: EnvSpec, returns: np.ndarray) -> str:
    member = {} if source.member is None else {"run": source.member}
    facts = {"env": spec.name, "episodes": len(returns), "mean": returns.mean(), "std": returns.std()}
    return json.dumps(member | facts | {"returns": returns.tolist()})


def _as_text(source: sources.Source, spec: EnvSpec, returns: np.ndarray) -> str:
    kind = "team return" if len(spec.agents) > 1 else "return"
    if len(returns) == 1:
        return f"{source.label}{spec.name}: {kind} {returns[0]:.2f} in one episode."
    return (
        f"{source.label}{spec.name}: {kind} {returns.mean():.2f} ± {returns.std():.2f} over {len(returns)} episodes "
        f"(from {returns.min():.2f} to {returns.max():.2f})."
    )
