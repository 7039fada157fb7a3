"""`jaxrl eval`."""

import json
import sys
from typing import NamedTuple

import numpy as np

from jaxrl._base import NonFiniteError, UsageError, x64
from jaxrl.config import assembly, layers, paths, scalars, sources
from jaxrl.config.scalars import Scalar
from jaxrl.envs import AnyEnv, EnvSpec, registry, stored_ids
from jaxrl.experience import Scores, Trial
from jaxrl.training import evaluation

_MAX_STEPS = 100_000


class Request(NamedTuple):
    """The command line, as text."""

    source: str
    env: str | None
    episodes: str
    seed: str
    max_steps: str | None
    as_json: bool
    video: str | None
    member: str | None
    best: bool
    hints: tuple[str, ...]


@x64.off
def run(request: Request) -> None:
    episodes = scalars.count("episodes", Scalar(request.episodes))
    seed = scalars.count("seed", Scalar(request.seed), minimum=0)
    max_steps = _MAX_STEPS if request.max_steps is None else scalars.count("max_steps", Scalar(request.max_steps))
    video = None if request.video is None else paths.to_write("--video", request.video)
    hints = layers.nest(map(layers.assignment, request.hints))
    options = scalars.mapping("env", hints.pop("env", None))
    if "id" in options:
        raise UsageError("--set changes only the env's options; name another env with --env.")
    for found in sources.from_flags(request.source, request.member, request.best, hints):
        env, file = _env(request, options, found), video and paths.labelled(video, found.member)
        spec, agent = registry.describe(env), found.agent
        # The env is known to work with as many parallel instances as it was trained with.
        num_envs = agent.num_envs if agent is not None and agent.env_spec.name == spec.name else 1
        scores = evaluation.score(found.policy, env, Trial(episodes, seed, False, max_steps, num_envs=num_envs), file)
        if not (is_finite := np.isfinite(scores.returns).all(1)).all():
            raise NonFiniteError(f"The return of episode {is_finite.argmin()} is not finite.")
        if not scores.ended.all():
            print(found.label + evaluation.cut_notice(spec.name, scores, max_steps, "--max-steps"), file=sys.stderr)
        print((_as_json if request.as_json else _as_text)(found, spec, scores))
        if file and not request.as_json:
            print(f"Wrote {file}.")


def _env(request: Request, options: layers.Layer, found: sources.Source) -> AnyEnv:
    stored = found.env
    if request.env is not None:
        return assembly.named_env(request.env, options, stored)
    if not isinstance(stored, AnyEnv):
        raise UsageError(f"{request.source} does not hold its env; name one with --env.")
    stored_ids.check_is_registered(stored, "give --env {}")
    return assembly.with_options(stored, options)


def _as_json(source: sources.Source, spec: EnvSpec, scores: Scores) -> str:
    member = {} if source.member is None else {"run": source.member}
    report = member | {"env": spec.name, "episodes": len(scores.ended)} | _facts(scores.returns.sum(1))
    if spec.agents:
        report["agents"] = dict(zip(spec.agents, map(_facts, scores.returns.T), strict=True))
    if not scores.ended.all():
        report["cut"] = np.flatnonzero(~scores.ended).tolist()
    return json.dumps(report)


def _facts(returns: np.ndarray) -> dict[str, object]:
    returns = returns.astype(np.float64)
    return {"mean": returns.mean(), "std": returns.std(), "returns": returns.tolist()}


def _as_text(source: sources.Source, spec: EnvSpec, scores: Scores) -> str:
    kind = "team return" if len(spec.agents) > 1 else "return"
    lines = [f"{source.label}{spec.name}: {kind} {_spread(scores.returns.sum(1))}"]
    if len(spec.agents) > 1:
        lines += [f"  {name}: {_spread(own)}" for name, own in zip(spec.agents, scores.returns.T, strict=True)]
    return "\n".join(lines)


def _spread(returns: np.ndarray) -> str:
    returns = returns.astype(np.float64)
    if len(returns) == 1:
        return f"{returns[0]:.2f} in one episode."
    return (
        f"{returns.mean():.2f} ± {returns.std():.2f} over {len(returns)} episodes "
        f"(from {returns.min():.2f} to {returns.max():.2f})."
    )
