"""From the agents' messages to a behaviour's spaces, and to its arrays for all builds together."""

import numpy as np

from jaxrl import spaces
from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import decoding
from jaxrl.envs.unity.build import Team, malformed
from jaxrl.envs.unity.messages import Message
from jaxrl.envs.unity.steps import Behavior, Reports

_VARIABLE_LENGTH = 4


def behavior(team: Team) -> Behavior:
    """The spaces, from the team's brain and its first agent."""
    agent = (team.ended + team.deciding)[0]
    for sensor in agent.observations:
        if sensor.is_goal or _VARIABLE_LENGTH in sensor.axis_properties:
            kind = "a goal signal" if sensor.is_goal else "an entity list (a BufferSensor)"
            raise UsageError(
                f"The observation {sensor.name!r} of the behaviour {team.behavior!r} is {kind}, which jaxrl cannot "
                "train on yet; make it an ordinary observation, or train this game with mlagents-learn."
            )
    try:
        return Behavior(team.behavior, decoding.observation_space(agent), decoding.action_space(team.brain, 1.0))
    except UsageError as error:
        raise malformed(f"The behaviour {team.behavior!r}", error) from None


def check_agrees(known: Behavior, other: Behavior) -> None:
    """One policy serves all teams and builds."""
    for kind, first, second in zip(("observations", "actions"), known[1:], other[1:], strict=True):
        if first != second:
            raise GameError(
                f"The agents of the behaviour {known.name!r} have different {kind}, {spaces.describe(first)} and "
                f"{spaces.describe(second)}; give each kind of agent a behaviour name of its own."
            )


def read(behavior: Behavior, agents: list[Message], numbers: list[int]) -> Reports:
    """What `agents` report, which the trainer knows by their `numbers`."""
    width = sum(spaces.branches(behavior.action_space))
    try:
        obs = decoding.observations(agents, behavior.observation_space)
        mask = decoding.masks(agents, width) if width else None
    except UsageError as error:
        raise malformed(f"The behaviour {behavior.name!r}", error) from None
    reward = np.array([agent.reward for agent in agents], np.float32)
    group_reward = np.array([agent.group_reward for agent in agents], np.float32)
    for position, values in enumerate((*obs, reward, group_reward)):
        if not np.isfinite(values).all():
            raise _not_finite(behavior, agents, position, values)
    grouped = np.array([agent.group_id for agent in agents], bool)
    interrupted = np.array([agent.interrupted for agent in agents], bool)
    return Reports(numbers, obs, reward, group_reward, grouped, interrupted, mask)


def _not_finite(behavior: Behavior, agents: list[Message], position: int, values: np.ndarray) -> GameError:
    """`values` [n, ...] are those at `position` among the observations, the reward and the group's reward."""
    rows = values.reshape(len(agents), -1)
    row, entry = np.argwhere(~np.isfinite(rows))[0]
    places = [f"entry {entry} of its observation {sensor.name!r}" for sensor in agents[row].observations]
    place = (*places, "its reward", "its group's reward")[position]
    value = "NaN" if np.isnan(rows[row, entry]) else rows[row, entry]
    return GameError(
        f"An agent of the behaviour {behavior.name!r} has sent {value} as {place}; mend the script that computes it."
    )
