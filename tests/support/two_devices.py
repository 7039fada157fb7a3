"""Checks that need two devices, which JAX only makes before its first use. `test_devices` runs them by name."""

import sys

import jax
import numpy as np
import optax

import jaxrl
from jaxrl import maddpg, ppo
from jaxrl.addons import GAIL, RND, BehaviorCloning, Demonstrations
from jaxrl.backend import sharding
from jaxrl.core.stepping import state_shapes
from jaxrl.training import engines, planning
from tests.support import agents as toys
from tests.support.agents import assert_close, cartpole, drifting
from tests.support.crews import Shifts
from tests.support.frames import Settling
from tests.support.teams import zeros


def compare(agent):
    """With plain gradient descent at rate 1, the change of the weights is the gradient."""
    start, ends = jax.device_get(jaxrl.init(agent, jax.random.key(0))), []
    for count in (1, 2):
        engine = engines.Compiled(agent, start, None, count)
        engine.advance(1)
        with toys.compilations() as compiled:
            engine.clear_tally()
            engine.advance(0)
        assert not compiled
        ends.append((engine.fetch_state(copy=True), engine.read().tally))
    assert_close(*ends)
    before, one, two = (agent.policy(state) for state in (start, ends[0][0], ends[1][0]))
    grads = [np.concatenate(jax.tree.leaves(jax.tree.map(lambda a, b: np.ravel(a - b), before, p))) for p in (one, two)]
    assert np.abs(grads[0]).max() > 1e-3
    np.testing.assert_allclose(*grads, atol=1e-5 * max(np.abs(grads[0]).max(), 1))
    with jax.set_mesh(engine._mesh):
        assert "all-reduce" in toys.step.lower(engine.agent, engine.state).compile().as_text()


DESCENT = {"optimizer": optax.sgd, "learning_rate": 1.0, "max_grad_norm": None}


def ppo_gradients():
    compare(cartpole(num_epochs=1, **DESCENT))


def recurrent_gradients():
    agent = toys.every_algorithm()["ppo"]
    compare(ppo.standard("CueRecall", num_envs=4, rollout_length=8, num_epochs=1, num_minibatches=1, **DESCENT,
                         network=agent.network, addons=agent.addons))  # fmt: skip


def loss_term_gradients():
    compare(toys.every_algorithm()["ppo-mushroom"].replace(optimizer=optax.sgd, learning_rate=0.01))


def imitation_gradients():
    expert = Demonstrations(np.eye(4), [0, 1, 1, 0])
    addons = {"gail": GAIL(expert, feature_size=2), "rnd": RND(feature_size=2), "bc": BehaviorCloning(expert)}
    compare(cartpole(num_epochs=1, addons=addons, **DESCENT))


def own_loss_gradients():
    own = {"policy_loss": toys.worst_half_loss, "advantage_estimator": toys.one_step_advantages}
    compare(cartpole(num_epochs=1, **DESCENT, **own))


def own_parts_with_memory_gradients():
    own = {"policy_loss": toys.worst_half_loss, "advantage_estimator": toys.one_step_advantages}
    own |= {"network": jaxrl.Network(hidden=(8,), memory_size=4), "addons": {"head": toys.ReturnHead()}}
    compare(cartpole(num_epochs=1, sequence_length=4, **DESCENT, **own))


def empty_arrays():
    rows = {"full": np.float32(np.arange(8).reshape(2, 4)), "empty": np.zeros((2, 4, 0), np.int32)}

    def count(_, rows):
        assert rows["empty"].shape == (2, 2, 0)
        return rows

    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), (sharding.ENVS,))):
        mapped = jax.jit(lambda rows: sharding.map_steps(count, np.zeros(0), rows))
        toys.assert_identical(mapped(rows), rows)


def resets_where_needed():
    agent = ppo.standard(Settling(), num_envs=4, rollout_length=8, network=toys.TINY)
    state = zeros(state_shapes(agent))
    expected = jaxrl.collect(agent.replace(env=Settling(expensive_reset=False)), state)
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), (sharding.ENVS,))):
        assert_close(jaxrl.collect(agent, state), expected)


def maddpg_gradients():
    sizes = {"num_envs": 2, "rollout_length": 8, "buffer_size": 64, "batch_size": 16, "update_period": 16}
    compare(maddpg.standard("simple_speaker_listener", **sizes, **DESCENT, network=toys.TINY))


def sac_gradients():
    sizes = {"num_envs": 2, "rollout_length": 8, "buffer_size": 64, "batch_size": 16, "update_period": 16}
    compare(jaxrl.sac.standard("Pendulum-v1", **sizes, **DESCENT, learning_starts=0, network=toys.TINY))


def mappo_gradients():
    sizes = {"num_envs": 2, "rollout_length": 10, "num_epochs": 1, "num_minibatches": 1, "network": toys.TINY}
    compare(ppo.multiagent(Shifts(), shared=False, **sizes, **DESCENT))


def global_statistics():
    agent = drifting()
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (sharding.ENVS,))
    by_env = jax.NamedSharding(mesh, jax.P(None, sharding.ENVS))
    obs = jax.device_put(np.broadcast_to(np.float32([[0], [10]]), (8, 2, 2)), by_env)
    with jax.set_mesh(mesh):
        (normalizer,) = jaxrl.update(agent, state, rollout.replace(obs=obs))[0].normalizers
    for array, expected in [(normalizer.mean, [5, 5]), (normalizer.variance, [25, 25])]:
        assert [shard.data.tolist() for shard in array.addressable_shards] == [expected] * 2


def sweep_of_three():
    runs = jaxrl.sweep(cartpole(), 64, range(3), progress=False)
    assert_close(runs[2].state, jaxrl.train(cartpole(), 64, seed=2, progress=False).state)


def choice_of_devices():
    for num_envs, expected in [(4, 1), (32, 1), (48, 2), (128, 2), (129, 1)]:
        agent = ppo.standard("CartPole-v1", num_envs=num_envs)
        assert planning.devices_for(agent, state_shapes(agent)) == expected


if __name__ == "__main__":
    jaxrl.use_all_cores(2)
    for name in sys.argv[1:]:
        globals()[name]()
