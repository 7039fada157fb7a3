"""`jaxrl train`. All input is checked before a folder is made or a program is compiled."""

import dataclasses
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxrl
from jaxrl import presets
from jaxrl._base import UsageError, checks, records, x64
from jaxrl.backend import devices
from jaxrl.cli import config, export, process
from jaxrl.config import assembly, layers, limits, mlagents, mlagents_start, paths, scalars, sources
from jaxrl.config.layers import Layer
from jaxrl.config.scalars import Scalar
from jaxrl.core import Agent, builders, stepping
from jaxrl.envs import AnyEnv, registry, stored_ids
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.folder import Folder
from jaxrl.training.watching import OwnEnv, Watching

DEFAULT_STEPS = 1_000_000


class Request(NamedTuple):
    """The command line, as text."""

    env: str | None = None
    algo: str | None = None
    steps: str | None = None
    seed: str | None = None
    seeds: str | None = None
    out: str | None = None
    config: str | None = None
    behavior: str | None = None
    assignments: tuple[str, ...] = ()
    no_preset: bool = False
    resume: bool = False
    export: str | None = None
    eval_every: str | None = None
    log_every: str | None = None
    checkpoint_seconds: str | None = None
    tensorboard: bool = False
    distributed: bool = False
    eval_env: str | None = None
    eval_episodes: str | None = None
    eval_max_steps: str | None = None


class Plan(NamedTuple):
    """What to train. `sweep` has the seeds and lists for `jaxrl.sweep`, and is None for a single run."""

    agent: Agent
    steps: int
    seed: int | None
    sweep: dict[str, Any] | None
    options: dict[str, Any]
    notices: list[str]


@x64.off
def run(request: Request) -> None:
    if request.distributed:
        process.join_cluster()
    agent, steps, seed, sweep, options, notices = plan(request)
    if devices.is_writer():
        for notice in notices:
            print(notice, file=sys.stderr)
    result: Any
    if sweep is None:
        result = jaxrl.train(agent, steps, seed, request.out, request.resume, **options)
    else:
        result = jaxrl.sweep(agent, steps, out=request.out, resume=request.resume, **options, **sweep)
    if devices.is_writer():
        trained = [sources.of_run(result)] if sweep is None else sources.members(result)
        for source in trained:
            print(_summary(source))
        if request.out is not None:
            print(f"Saved in {request.out}.")
        if request.export is not None:
            export.save(trained, paths.of("--export", request.export))


def plan(request: Request) -> Plan:
    """Check the request and build the agent, without writing anything."""
    options, stored = _options(request), _stored(request)
    algorithm, settings, env, notices = _settings(request, stored)
    steps = scalars.count("steps", settings.get("steps", DEFAULT_STEPS))
    seed = scalars.count("seed", settings["seed"], minimum=0) if "seed" in settings else None
    sweep = _sweep(request, seed, stored)
    agent = assembly.make_agent(algorithm, settings, env)
    options = _with_eval_env(request, options, agent, stored)
    process.cache_traces(agent)
    limits.check_memory(agent, 1 if sweep is None else len(sweep["seeds"]))
    if request.export is not None:
        file = paths.to_write("--export", request.export)
        if request.out is not None and paths.of("--out", request.out).resolve().is_relative_to(file.resolve()):
            raise UsageError(f"--export {file} is also the folder of --out; name another file.")
        export.check(jax.eval_shape(agent.policy, stepping.state_shapes(agent)), agent, file)
    elif request.out is None:
        notices.append("Nothing will be saved; give --out DIR or --export FILE to keep the result.")
    return Plan(agent, steps, seed, sweep, options, notices)


def _options(request: Request) -> dict[str, Any]:
    """The keywords of `train` that change what is shown and stored, but not what is learned."""
    if request.out is None and (request.resume or request.tensorboard):
        raise UsageError(f"{'--resume' if request.resume else '--tensorboard'} needs the run's folder; give --out DIR.")
    counts = {name: getattr(request, name) for name in ("eval_every", "eval_episodes", "eval_max_steps", "log_every")}
    options: dict[str, Any] = {name: scalars.count(name, Scalar(n)) for name, n in counts.items() if n is not None}
    if request.checkpoint_seconds is not None:
        seconds = scalars.setting("checkpoint_seconds", Scalar(request.checkpoint_seconds))
        options["checkpoint_seconds"] = checks.number("checkpoint_seconds", seconds)
    return options | {"tensorboard": request.tensorboard}


def _with_eval_env(
    request: Request, options: dict[str, Any], agent: Agent, stored: Checkpoint | None
) -> dict[str, Any]:
    """Add the evaluation env to `options`, and check them together with those stored in a resumed run."""
    before = Watching() if stored is None else Watching.from_checkpoint(stored)
    if request.eval_env is not None:
        options = options | {"eval_env": assembly.named_env(request.eval_env, {}, before.eval_env)}
    elif isinstance(before.eval_env, OwnEnv):
        raise UsageError(f"The run in {request.out} is evaluated in your own code; name another env with --eval-env.")
    else:
        stored_ids.check_is_registered(before.eval_env, "give --eval-env {}")
    for name in ("eval_env", "eval_episodes", "eval_max_steps"):
        if name in options and not (request.eval_every or before.eval_every):
            raise UsageError(
                f"--{name.replace('_', '-')} has no effect unless the run is evaluated; give --eval-every."
            )
    dataclasses.replace(before, **options).check(agent, request.out is not None)
    return options


def _stored(request: Request) -> Checkpoint | None:
    """The run to resume, if there is one."""
    if request.out is None:
        return None
    folder = Folder(paths.of("--out", request.out))
    paths.check_writable(folder.path, f"--out {folder.path}")
    if request.resume and folder.has_checkpoint:
        return folder.read()
    if request.resume and request.env is None and request.config is None:
        raise UsageError(f"There is no run in {folder.path} to resume; name an ENV to start one there.")
    folder.refuse_if_used("add --resume to continue it")
    return None


def _settings(request: Request, stored: Checkpoint | None) -> tuple[str, Layer, AnyEnv | None, list[str]]:
    """The algorithm, the merged settings, the env if it was needed to pick a preset, and notices for the user."""
    named = {"env": request.env, "algorithm": request.algo, "steps": request.steps, "seed": request.seed}
    pairs = [(name, Scalar(value)) for name, value in named.items() if value is not None]
    flags = layers.nest([*pairs, *map(layers.assignment, request.assignments)])
    file = _file(request, flags)
    given, notices = layers.stack(file.layer, flags), list(file.notices)
    if file.kind == "mlagents":
        given = mlagents_start.settled(given, file.layer, resumes=stored is not None)
    if layers.replaces_env(file.layer, flags):
        notices.append(f"{layers.env_id(flags)} takes the place of the env in {request.config}, and of its options.")

    base = {} if stored is None else config.of_run(stored.description, lambda: stored.arrays)
    algorithm, implied = builders.resolve(scalars.interpret((base | given).get("algorithm", "ppo")))
    given = layers.stack(implied, given)
    if file.kind == "mlagents" and algorithm != mlagents.ALGORITHM:
        raise UsageError(f"{request.config} is an ML-Agents file, which trains {mlagents.ALGORITHM}; leave --algo out.")
    if stored is not None and algorithm != base["algorithm"]:
        raise UsageError(f"The run in {request.out} was trained with {base['algorithm']}, not with {algorithm}.")
    if stored is not None and layers.env_id(base) is None and layers.env_id(flags) is None:
        raise UsageError(
            f"The env of the run in {request.out} is your own code; give it as ENV, as in module:Name, or resume "
            "the run in Python."
        )
    if layers.env_id(flags) is None:
        _refuse_imports(layers.env_id(layers.stack(base, file.layer)))
    try:
        assembly.check_names(algorithm, file.layer)
    except UsageError as error:
        raise UsageError(f"{request.config}: {error}") from error

    env = None
    if stored is None and file.kind == "settings" and not request.no_preset:
        changed, env_id = _changed(given), str(layers.env_id(given))
        base, name = presets.find(algorithm, env_id, changed), env_id
        if not base and presets.has_kinds(algorithm):
            assembly.check_names(algorithm, given)  # Before the env is opened, which may take long.
            env = assembly.make_env(given.get("env"))
            num_envs = scalars.count("num_envs", given["num_envs"]) if "num_envs" in changed else None
            name, base = presets.for_kind(algorithm, registry.describe(env), changed, num_envs)
        if base:
            notices.append(f"Using the {algorithm} preset for {name}; --no-preset turns it off.")
    return algorithm, layers.stack(base, given), env, notices


def _changed(given: Layer) -> list[str]:
    """The names of the settings that have a value. The network's fields are listed too, as in network.hidden."""
    network = given["network"] if isinstance(given.get("network"), dict) else {}
    values = given | {f"network.{name}": value for name, value in network.items()}
    return [name for name, value in values.items() if not scalars.is_nothing(value)]


def _refuse_imports(env_id: object) -> None:
    """Refuse an id that imports a module. Settings files and stored runs must not run code."""
    if env_id is not None and registry.imports_module(env_id := scalars.text("env", env_id)):
        raise UsageError(f"A file may not choose a module to import, as {env_id!r} does; give it as ENV too.")


def _file(request: Request, flags: Layer) -> config.Config:
    if request.config is None:
        if request.behavior is not None:
            raise UsageError("--behavior picks from an ML-Agents trainer file; give it with --config.")
        return config.Config({})
    num_envs = scalars.count("num_envs", flags["num_envs"]) if "num_envs" in flags else None
    return config.read(paths.of("--config", request.config), request.behavior, num_envs)


def _sweep(request: Request, seed: int | None, stored: Checkpoint | None) -> dict[str, Any] | None:
    grid = None if stored is None else records.decode(stored.description["sweep"], stored.arrays)
    if grid is None and request.seeds is None:
        return None
    if grid is None and stored is not None:
        raise UsageError(f"{request.out} holds a single run; leave --seeds out to resume it.")
    seeds, lists = ((0,), {}) if grid is None else (grid.seeds, dict(grid.lists))
    if request.seeds is not None or seed is not None:
        count = len(seeds) if request.seeds is None else scalars.count("seeds", Scalar(request.seeds))
        first = seeds[0] if seed is None else seed
        seeds = range(first, first + count)
    return {"seeds": seeds, **lists}


def _summary(source: sources.Source) -> str:
    assert source.run is not None
    returns = source.run.metrics["episode_return"][-1:]
    ended = returns.size and np.isfinite(returns[0])
    score = f"the last episodes returned {returns[0]:.4g}" if ended else "no episode has ended yet"
    return f"{source.label}Trained for {source.run.steps:,} steps; {score}."
