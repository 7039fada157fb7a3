"""The work that is timed. It is the same for jaxrl and for every peer."""

from typing import NamedTuple

SOLVED = 475
"""CartPole is solved when the training episodes that ended in the last `SOLVE.updates` updates average this."""
MOST_SOLVE_STEPS = 512_000
MAX_GRAD_NORM, ENTROPY_COEFFICIENT = 0.5, 0.01
SAC = {"buffer_size": 10_000, "batch_size": 256}
SAC_WARM_UP = 260


class Work(NamedTuple):
    """PPO in float32, with a separate actor and critic: 64 × 64, or for images a convolution and 128 × 128.

    Attributes:
        sac_width: if it is given, SAC in place of PPO: two layers so wide, and a gradient step for each env step.
        updates: of each seed, in one call. A call that proves too short gets more.
        seeds: how many runs train at once.
        devices: how many CPU devices jaxrl makes. None is one for each core.
    """

    env: str = "CartPole-v1"
    num_envs: int = 4
    rollout_length: int = 128
    num_minibatches: int = 4
    num_epochs: int = 4
    activation: str = "tanh"
    learning_rate: float = 2.5e-4
    updates: int = 600
    seeds: int = 1
    on_host: bool = False
    devices: int | None = None
    sac_width: int = 0

    @property
    def steps_per_update(self) -> int:
        """Of each seed."""
        return self.num_envs * self.rollout_length

    @property
    def batch_size(self) -> int:
        return self.steps_per_update // self.num_minibatches

    @property
    def has_images(self) -> bool:
        return self.env.endswith("MinAtar")


SMALL = Work()
RELU = Work(activation="relu", updates=700)
WIDE = Work(num_envs=1024, rollout_length=32, num_minibatches=8, updates=20)
SWEEP = Work(seeds=32, updates=40)
PENDULUM = Work("Pendulum-v1")
PENDULUM_RELU = RELU._replace(env="Pendulum-v1")
BREAKOUT = Work("Breakout-MinAtar", num_envs=64, num_minibatches=8, activation="relu", updates=2)
HOST_CARTPOLE = Work(on_host=True, updates=30)
HOST_HOPPER = Work("Hopper-v5", 1, 2048, 32, 10, updates=2, on_host=True)
SAC_PENDULUM = Work("Pendulum-v1", 1, 20, activation="relu", learning_rate=1e-3, updates=50, sac_width=256)
SAC_HOST = SAC_PENDULUM._replace(env="HalfCheetah-v5", on_host=True)
SAC_SMALL = SAC_PENDULUM._replace(sac_width=64, updates=200)
SAC_HOST_SMALL = SAC_SMALL._replace(on_host=True)
COMPILE = Work(updates=20)
SOLVE = Work(learning_rate=1e-3, updates=20)
