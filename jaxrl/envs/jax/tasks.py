"""Small tasks that each need one feature: deep exploration, memory with hybrid actions, or a choice of goals."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from jaxrl._base import checks, records
from jaxrl._base.settings import count
from jaxrl.envs.protocol import Env, StepResult


@records.register("deep_sea")
class DeepSea(Env):
    """A diver sinks through a `size` × `size` grid, and only going right at every step finds the treasure.

    After Osband et al. 2020 (arXiv 1908.03568). Going right costs 0.01 / size and the treasure pays 1, so the best
    return is 0.99 and random play finds it once in 2^size episodes. Which action means right is drawn for each cell
    from `layout_seed`. The observation marks the diver's cell, and is blank once the episode is over.
    """

    size: int = count(20, "the side of the grid.", limit=2**12)
    layout_seed: int = 0

    action_space = spaces.Discrete(2)

    @property
    def observation_space(self) -> spaces.Box:
        # With bounds of 0 and 1 a large grid would be read as a picture, whose convolutions blur the cells.
        return spaces.Box(0, np.inf, (self.size, self.size))

    def reset(self, key: Array) -> tuple[Array, Array]:
        cell = jnp.zeros(2, jnp.int32)
        return cell, self._observe(cell)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array, Array, bool]:
        row, column = state
        layout = np.random.RandomState(self.layout_seed).randint(2, size=(self.size, self.size))
        right = action == jnp.asarray(layout, jnp.int32)[row, column]
        reward = (right & (column == self.size - 1)) - right * (0.01 / self.size)
        cell = jnp.stack([row + 1, jnp.clip(column + 2 * right - 1, 0, self.size - 1)])
        return cell, self._observe(cell), reward, row + 1 == self.size, False

    def _observe(self, cell: Array) -> Array:
        return jax.nn.one_hot(cell[0] * self.size + cell[1], self.size**2).reshape(self.size, self.size)


@records.register("cue_recall")
class CueRecall(Env):
    """See a cue, wait `delay` steps, then open the cue's door and turn the dial to the cue's side.

    The observation is [cue (±1 on the first step, then 0), whether it is time to answer]. `door` 0 waits, and is all
    that the mask allows until the last step, where only doors 1 (cue −1) and 2 (cue +1) are. The right door pays ½,
    and the `dial` pays ½·(1 − |dial − cue| / 2). So the best return is 1, and every policy without memory expects ½.
    A forbidden door costs 100.
    """

    delay: int = 4

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict({"dial": spaces.Box(-1, 1, (1,)), "door": spaces.Discrete(3)})

    def reset(self, key: Array) -> tuple[tuple[Array, Array], Array]:
        checks.count("delay", self.delay)
        cue = jax.random.rademacher(key, (), jnp.float32)
        return (cue, jnp.zeros((), jnp.int32)), jnp.stack([cue, jnp.float32(0)])

    def step(self, key: Array, state: tuple[Array, Array], action: dict[str, Array]) -> StepResult:
        cue, time = state
        answering = time == self.delay
        score = 0.5 * (action["door"] == 1 + (cue > 0)) + 0.5 * (1 - abs(action["dial"][0] - cue) / 2)
        reward = answering * score - 100.0 * ~self.action_mask(state)[action["door"]]
        return (cue, time + 1), jnp.array([0.0, time + 1 == self.delay]), reward, answering, False

    def action_mask(self, state: tuple[Array, Array]) -> Array:
        answering = state[1] == self.delay
        return jnp.stack([~answering, answering, answering])


@records.register("two_goals")
class TwoGoals(Env):
    """Walk left (0) or right (1) along a corridor with a goal at each end.

    The near goal, `near` cells to the left, pays 1. The far one, `far` cells to the right, pays `far_reward`. The
    observation is the cell, counted from the left goal.
    """

    near: int = 3
    far: int = 6
    far_reward: float = 0.8
    max_episode_steps: int = 30

    action_space = spaces.Discrete(2)

    @property
    def observation_space(self) -> spaces.Discrete:
        return spaces.Discrete(checks.count("near", self.near) + checks.count("far", self.far) + 1)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(self.near), jnp.int32(self.near)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array, Array, bool]:
        cell = state + 2 * action - 1
        at_near, at_far = cell == 0, cell == self.near + self.far
        return cell, cell, at_near + self.far_reward * at_far, at_near | at_far, False
