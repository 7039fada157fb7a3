"""Plays a build through the real `mlagents_envs`, and pickles what it reads. It runs in that package's own environment.

Its arguments are the build, the port, the seed, the number of steps and the file to write.
"""

import pickle
import sys

import numpy as np

RESET_AT = 20


def choose(first_obs, mask, continuous_size, branches):
    """Actions that depend on each agent's own row: its first observation's numbers, and its last allowed choices."""
    continuous = first_obs.reshape(len(first_obs), -1)[:, :continuous_size].clip(-1, 1)
    parts = np.split(mask, np.cumsum(branches)[:-1], 1) if branches else []
    discrete = [[np.flatnonzero(part[row])[-1] for part in parts] for row in range(len(first_obs))]
    return continuous, np.array(discrete, np.int32)


def _rows(steps, masks):
    return [
        {
            "id": int(steps.agent_id[row]),
            "obs": [each[row] for each in steps.obs],
            "reward": steps.reward[row],
            "group_reward": steps.group_reward[row],
            "grouped": steps.group_id[row] != 0,
            "interrupted": hasattr(steps, "interrupted") and steps.interrupted[row],
            "mask": None if masks is None else masks[row],
        }
        for row in range(len(steps))
    ]


def _play(env, stats):
    from mlagents_envs.base_env import ActionTuple

    recorded = [(tag, value, how.name) for tag, each in stats.get_and_reset_stats().items() for value, how in each]
    seen = {"endings": {}, "decisions": {}, "stats": recorded}
    for brain, spec in env.behavior_specs.items():
        (decisions, endings), name = env.get_steps(brain), brain.partition("?")[0]
        masks = ~np.concatenate(decisions.action_mask, 1) if decisions.action_mask else None
        for kind, rows in (("endings", _rows(endings, None)), ("decisions", _rows(decisions, masks))):
            if rows:
                seen[kind].setdefault(name, []).extend(rows)
        if len(decisions):
            env.set_actions(brain, ActionTuple(*choose(decisions.obs[0], masks, *spec.action_spec)))
    return seen


def main(build, port, seed, count, out):
    from grpc._server import _Server
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
    from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

    bind = _Server.add_insecure_port  # The original listens on every interface.
    _Server.add_insecure_port = lambda server, address: bind(server, f"127.0.0.1:{port}")
    engine, parameters, stats = (
        EngineConfigurationChannel(),
        EnvironmentParametersChannel(),
        StatsSideChannel(),
    )
    engine.set_configuration(EngineConfig(64, 48, 2, 7.5, 30, 50))
    parameters.set_float_parameter("gravity", 4.5)
    parameters.set_uniform_sampler_parameters("mass", 0.5, 2.0, 11)
    parameters.set_gaussian_sampler_parameters("scale", 1.0, 0.25, 12)
    parameters.set_multirangeuniform_sampler_parameters("wind", [(1.0, 2.0), (4.0, 8.0)], 13)
    flags = {"base_port": int(port), "seed": int(seed), "no_graphics": True, "num_areas": 3}
    env = UnityEnvironment(build, side_channels=[engine, parameters, stats], **flags)
    try:
        steps = []
        for time in range(int(count)):
            env.reset() if time in (0, RESET_AT) else env.step()
            steps.append(_play(env, stats))
    finally:
        env.close()
    with open(out, "wb") as file:
        pickle.dump(steps, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
