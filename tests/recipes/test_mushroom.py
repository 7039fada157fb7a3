"""What `ppo.mushroom` does beyond the recordings: the critic's early stop and sizes that follow a schedule."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl
from jaxrl import ppo, spaces
from jaxrl._base.counter import Counter
from jaxrl.ppo.batch import Batch
from jaxrl.schedules import Linear
from tests.support.parity.harness import StandIn, dense

KEY, ROWS = jax.random.key(0), 20
ENV = StandIn(spaces.Box((3,)), spaces.Box((1,)))


def build(**settings):
    return ppo.mushroom(ENV, num_envs=1, rollout_length=ROWS, network=jaxrl.Network((8,), "tanh"), **settings)


@pytest.mark.parametrize(
    ("updates", "epochs", "expected"),
    [
        (0, 0, [[14, 6], [12, 8], [10, 10]]),
        (1, 3, [[8, 8, 4], [6, 6, 6, 2]]),
        (9, 20, [[6, 6, 6, 2]]),
    ],
)
def test_scheduled_epochs_count_updates_and_a_scheduled_batch_size_counts_epochs(updates, epochs, expected):
    agent = build(num_epochs=Linear(4, 1, 3), batch_size=Linear(16, 6, 5))
    state = jaxrl.init(agent, KEY)
    phases = {"policy": state.phases["policy"].replace(epochs=Counter.of(epochs))}
    batch = Batch(None, None, None, None, np.zeros((1, ROWS)))
    order = jax.jit(
        lambda: (
            agent.phases(state.replace(updates=Counter.of(updates), phases=phases), batch, ROWS, KEY)["policy"].order
        )
    )()
    order = np.asarray(order)
    sizes = [[size for size in epoch if size] for epoch in (order >= 0).sum(-1)]
    assert [epoch for epoch in sizes if epoch] == expected
    for epoch in order[: len(expected)]:
        assert_array_equal(np.sort(epoch[epoch >= 0]), np.arange(ROWS))


def test_an_open_horizon_is_the_whole_run_on_the_settings_own_clock():
    open_ended = {name: Linear(0.5) for name in ("learning_rate", "gae_lambda", "clip_range", "entropy_coefficient")}
    agent = build(num_epochs=3, batch_size=8, **open_ended).with_horizon(10 * ROWS)
    assert [getattr(agent, name).horizon for name in open_ended] == [10 * ROWS, 10, 10 * 3 * 3, 10 * 3 * 3]


@pytest.mark.heavy
def test_early_stopping_and_scheduled_epochs_go_as_in_the_real_mushroomrl():
    """Three fits on whole batches, whose order does not matter."""
    import torch
    from mushroom_rl.core import MDPInfo
    from mushroom_rl.utils.parameters import LinearParameter
    from mushroom_rl.utils.spaces import Box

    from benchmarks.originals import mushroom_agent

    class Rounded(LinearParameter):
        """The original hands a schedule's value to `range`, which takes no float."""

        def __call__(self):
            return int(super().__call__() + 1e-9)

    def weights_of(original):
        actor, critic = (
            {name: tensor.numpy().copy() for name, tensor in regressor.model.network.state_dict().items()}
            for regressor in (original.policy._mu, original._V)
        )
        return {
            "actor": {"dense_0": dense(actor, "0")},
            "action": {"mean": dense(actor, "2"), "log_std": original.policy._log_sigma.detach().numpy().copy()},
            "critic": {"dense_0": dense(critic, "0")},
            "value": dense(critic, "2"),
        }

    rng, last = np.random.default_rng(0), np.arange(ROWS) % 7 == 6
    for split in (1.0, 0.72):
        critic = {"critic_tolerance": 0.01, "critic_patience": 2, "critic_validation_split": split}
        agent = build(
            num_epochs=Linear(5, 1, 3), batch_size=ROWS, critic_epochs=60, critic_learning_rate=0.02, **critic
        )
        torch.manual_seed(0)
        info = MDPInfo(Box(-np.inf, np.inf, (3,)), Box(-np.inf, np.inf, (1,)), agent.gamma, 7)
        original = mushroom_agent(agent, info, n_epochs_policy=Rounded(5, 1, 3))
        state = jaxrl.init(agent, KEY).replace(params=weights_of(original))
        for _ in range(3):
            obs, next_obs, action = (np.float32(rng.normal(size=(ROWS, width))) for width in (3, 3, 1))
            columns = obs, action, obs[:, 0], next_obs, last, last
            original.fit(list(zip(*columns, strict=True)))
            state, _ = jaxrl.update(agent, state, jaxrl.Rollout(*(column[:, None] for column in columns)))
        for name, optimizer in [("critic", original._V.model._optimizer), ("policy", original._optimizer)]:
            assert int(state.phases[name].steps) == int(next(iter(optimizer.state.values()))["step"])
        assert 3 * 3 < int(state.phases["critic"].steps) < 3 * 60
        jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-4, atol=1e-4), state.params, weights_of(original))
