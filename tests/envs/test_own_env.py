"""A user's own JAX env, and the usual mistakes in one."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from tests.support.crews import Shifts


class Walk(jaxrl.Env):
    stride: float = 1.0
    goal: int = 3

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return {"x": 0.0}, [0.0]

    def step(self, key, state, action):
        x = state["x"] + self.stride
        return {"x": x}, x[None], 1, x >= self.goal, False


def agent_for(env):
    network = jaxrl.Network((), initializer="torch")
    return ppo.standard(env, num_envs=1, rollout_length=4, num_minibatches=1, num_epochs=1, network=network)


def test_python_scalars_and_a_changed_parameter_trace_once():
    traces = []

    @jax.jit
    def step(agent, state):
        traces.append(1)
        return jaxrl.step(agent, state)

    state, lengths = jaxrl.init(agent_for(Walk), jax.random.key(0)), []
    for stride in (1.0, 3.0, 3.0):
        state, metrics = step(agent_for(Walk(stride)), state)
        lengths.append(float(metrics["episode_length"]))
    assert len(traces) == 1 and (lengths[0], lengths[2]) == (3, 1)


def test_a_plain_object_with_the_same_methods_is_an_env():
    class Plain:
        stride, goal, max_episode_steps = 1.0, 9, 2
        observation_space, action_space, reset, step = Walk.observation_space, Walk.action_space, Walk.reset, Walk.step

    agent = agent_for(Plain())
    _, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    assert np.ravel(rollout.next_obs).tolist() == [1, 2, 1, 2]
    assert np.ravel(rollout.truncated).tolist() == [False, True, False, True]


def test_a_plain_object_is_asked_which_agents_are_present():
    shifts = Shifts(leaves=3.0)
    names = "agents", "observation_space", "action_space", "max_episode_steps", "reset", "step", "agents_present"
    plain = type("Plain", (), {name: getattr(shifts, name) for name in names} | {"expensive_reset": True})()
    env = jaxrl.envs.make(plain)
    assert [env.agents_present(time).tolist() for time in (2, 3)] == [[True, True], [False, True]]
    assert env.expensive_reset is True


def test_a_float_field_with_a_whole_default_takes_a_fraction():
    class Short(Walk):
        stride: float = 1

    assert jaxrl.envs.make(Short, stride=-0.5).stride == -0.5
    with pytest.raises(jaxrl.UsageError, match=r"goal=2\.5 must be a whole number"):
        jaxrl.envs.make(Short, goal=2.5)


def stepping(**changes):
    def step(self, key, state, action):
        parts = dict(
            zip(("state", "obs", "reward", "terminated", "truncated"), Walk.step(self, key, state, action), strict=True)
        )
        return tuple((parts | changes).values())

    return {"step": step}


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"action_space": None}, "Faulty has no action_space"),
        ({"max_episode_steps": 0}, "max_episode_steps=0"),
        ({"reset": jaxrl.Env.reset}, "Faulty has no reset"),
        ({"reset": lambda self, key: jnp.zeros(2)}, r"reset must return \(state, obs\)"),
        (
            {"reset": lambda self, key: ({"x": 0}, [0.0])},
            r"state\['x'\] of Faulty is int32\[\] after reset but float32",
        ),
        ({"reset": lambda self, key: ({"x": "start"}, [0.0])}, "state of Faulty holds a str"),
        ({"step": lambda self, key, state, action: (state, [0.0], 0, False)}, "step must return"),
        ({"step": lambda self, key, state, action: 1 if action else 0}, "jnp.where"),
        ({"action_mask": lambda self, state: jnp.ones(3)}, r"action mask of Faulty has shape \(3,\), but \(2,\)"),
        (stepping(state={"y": 0.0}), "another structure"),
        (stepping(state={"x": np.zeros(2, np.float32)}), r"float32\[\] after reset but float32\[2\]"),
        (stepping(obs=np.zeros(2)), r"observation of Faulty has shape \(2,\), but \(1,\)"),
        (stepping(obs={"x": 0.0}), "pass one array"),
        (stepping(reward=np.zeros(1)), r"reward of Faulty has shape \(1,\)"),
        (stepping(reward=None), "reward of Faulty holds a NoneType"),
        (stepping(terminated=np.zeros(1, bool)), "terminated flag"),
        (stepping(truncated={}), "truncated flag of Faulty holds a dict"),
    ],
)
def test_a_mistake_is_named_before_anything_compiles(attributes, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        agent_for(type("Faulty", (Walk,), attributes))


def test_an_episode_that_never_ends_is_reported_in_evaluation():
    agent = agent_for(Walk)
    policy = agent.policy(jaxrl.init(agent, jax.random.key(0)))
    with pytest.raises(jaxrl.UsageError, match="did not end in 50 steps"):
        jaxrl.evaluate(policy, Walk(stride=0.0), episodes=1, max_steps=50)
