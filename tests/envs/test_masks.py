"""An action mask is obeyed by whichever convention it comes, or an error names it."""

import functools
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import jaxrl
from jaxrl import Network, maddpg, ppo, spaces
from jaxrl.spaces import masks
from tests.support.ordinary_envs import Showing, Turns
from tests.support.policies import random_policy

SIZES = {"rollout_length": 12, "num_epochs": 1, "num_minibatches": 1}
CONVENTIONS = [
    "info.action_mask",  # Gymnasium, and some of PettingZoo
    "info.action_masks",
    "obs.action_mask",  # PettingZoo and RLlib
    "obs.mask",  # Tianshou
    "env.action_masks",  # sb3-contrib
    "env.action_mask",  # The wrapper of PettingZoo's tutorials
]


def agent_for(env, **network):
    sizes = SIZES if hasattr(env, "num_envs") else {**SIZES, "num_envs": 2}
    return ppo.standard(env, **sizes, network=Network(hidden=(4,), **network))


def collected(agent):
    state = jaxrl.init(agent, jax.random.key(0))
    _, rollout = jaxrl.collect(agent, state)
    agent.source.close()
    return state, rollout


def share_allowed(env, **network):
    """`Turns` pays 1 for an allowed action."""
    _, rollout = collected(agent_for(env, **network))
    return rollout.reward[rollout.valid].mean()


@pytest.mark.filterwarnings("ignore:obs.mask has the size")
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_mask_is_obeyed_in_training_and_in_evaluation(convention):
    make = functools.partial(Turns, convention)
    agent = agent_for(make)
    state, rollout = collected(agent)
    assert (rollout.reward == 1).all()
    assert jaxrl.evaluate(agent.policy(state), make, 2, sample=True).tolist() == [4, 4]
    assert f"mask comes from {'the env' if convention == CONVENTIONS[0] else convention}" in agent.reading


def test_learning_sees_the_mask_in_the_observation():
    agent = agent_for(lambda: Turns("obs.action_mask"))
    _, metrics = jaxrl.step(agent, jaxrl.init(agent, jax.random.key(0)))
    assert (metrics["entropy"], metrics["approx_kl"], metrics["empty_masks"]) == (0, 0, 0)


@pytest.mark.parametrize("convention", ["info.action_masks", "env.action_masks"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_gives_its_masks_in_every_autoreset_mode(convention, mode):
    assert share_allowed(SyncVectorEnv([lambda: Turns(convention)] * 2, autoreset_mode=mode)) == 1


def test_masks_come_through_a_list_of_infos_and_from_other_processes():
    assert share_allowed(DictInfoToList(SyncVectorEnv([lambda: Turns("info.action_mask")] * 2))) == 1
    assert share_allowed(jaxrl.envs.make(functools.partial(Turns, "env.action_masks"), subprocesses=True)) == 1


def test_a_mask_under_another_name_can_be_named_and_stays_with_the_policy():
    for source in ["info.legal", "obs.legal", "env.legal"]:
        make = functools.partial(Turns, source)
        assert share_allowed(make) < 1
        agent = agent_for(make, action_mask=source)
        policy = agent.policy(collected(agent)[0])
        assert jaxrl.evaluate(policy, make, 2, sample=True).tolist() == [4, 4]
        assert ppo.standard(make, init_from=policy).network.action_mask == source
    with pytest.warns(UserWarning, match="trained with the mask env.legal, and acts without one"):
        jaxrl.evaluate(policy, lambda: Showing(Box(0, 9, (1,))), 1)


@pytest.mark.parametrize("convention", CONVENTIONS[::2])
def test_a_mask_can_be_ignored(convention):
    assert share_allowed(lambda: Turns(convention), action_mask=False) < 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("legal", "must say where the mask is"),
        ("obs.actoin_mask", "did you mean 'obs.action_mask'"),
        ("obs.observation", "has 1 entries, but the action Discrete.3. has 3"),
        ("info.legal", r'gives no info\["legal"\]'),
        ("env.legal", "has no legal"),
    ],
)
def test_a_mask_that_is_not_where_it_is_said_to_be_is_refused_by_the_builder(source, message):
    with pytest.raises(ValueError, match=message):
        agent_for(lambda: Turns("obs.action_mask"), action_mask=source)


class Giving(Showing):
    """Its `info` has `masks[time]`, and nothing where that is an ellipsis."""

    def __init__(self, *masks, acted=None):
        super().__init__(acted=acted, length=len(masks) - 1)
        self.masks = masks

    def info(self):
        return {} if self.masks[self.time] is ... else {"action_mask": self.masks[self.time]}


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[0, 1, 0], ..., [0, 1, 0]], r'gives no info\["action_mask"\] after one of its steps'),
        ([np.zeros(3), np.array([0, -np.inf, -np.inf]), np.zeros(3)], "holds -inf, but a mask has 1"),
        ([np.float32([0, -1e9, -1e9])] * 2, "holds -1000000000.0, but a mask has 1"),
        ([[0, 1, 2], [0, 2], [0, 2]], "has 2 entries, but its discrete actions have 3"),
        ([None, [0, 1, 0], None], "in step but not in reset"),
        ([{"move": [0, 1, 0]}] * 2, "is a dict with the keys .'move'., but the action is Discrete"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_named(given, message, as_vector):
    make = functools.partial(Giving, *given)
    with pytest.raises(ValueError, match=message):
        collected(agent_for(SyncVectorEnv([make] * 2) if as_vector else make))


@pytest.mark.parametrize("as_vector", [False, True])
def test_a_dict_of_masks_serves_a_dict_action_and_the_last_step_needs_none(as_vector):
    acted = Dict([("tool", Discrete(2)), ("push", Box(-1, 1, (1,))), ("grid", MultiDiscrete([2, 3]))])
    mask = {"grid": (np.int8([1, 0]), np.int8([0, 0, 1])), "push": None, "tool": np.int8([0, 1])}
    make = functools.partial(Giving, mask, mask, ..., acted=acted)
    _, rollout = collected(agent_for(SyncVectorEnv([make] * 2) if as_vector else make))
    assert (rollout.action["tool"][rollout.valid] == 1).all()
    assert (rollout.action["grid"][rollout.valid] == [0, 2]).all()


@pytest.mark.parametrize(
    ("acted", "mask", "flat"),
    [
        (MultiDiscrete([2, 3]), [[1, 0], [0, 1, 1]], [1, 0, 0, 1, 1]),
        (MultiDiscrete([2, 2]), np.array([[1, 0], [0, 1]]), [1, 0, 0, 1]),
        (Tuple([Box(0, 1), Discrete(2), Discrete(2)]), (None, None, [0, 1]), [1, 1, 0, 1]),
        (Tuple([Discrete(1), Discrete(1)]), [1, 0], [1, 0]),
        (Discrete(4), np.array([[True, False], [False, True]]), [1, 0, 0, 1]),
    ],
)
def test_nested_masks_are_joined_in_the_order_of_the_actions(acted, mask, flat):
    assert masks.flatten(spaces.from_gymnasium(acted), mask, "mask").tolist() == flat


def test_the_last_of_a_stack_of_masks_counts():
    assert share_allowed(lambda: gymnasium.wrappers.FrameStackObservation(Turns("obs.action_mask"), 2)) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.wrappers.FlattenObservation(Turns("obs.action_mask")), "before a wrapper flattens"),
        (lambda: Turns("env.valid_action_mask"), "seems to have an action mask in env.valid_action_mask"),
        (lambda: Turns("info.legal_actions"), "in info.legal_actions, which is not obeyed"),
        (lambda: Turns("obs.mask"), "obs.mask has the size of an action mask, and is obeyed as one"),
    ],
)
def test_what_only_looks_like_a_mask_is_named_until_the_user_decides(make, message):
    with pytest.warns(UserWarning, match=message):
        agent_for(make)
    with warnings.catch_warnings(action="error"):
        agent_for(make, action_mask=False)


def test_a_policy_that_was_stored_without_a_mask_is_evaluated_without_it():
    policy = random_policy(Box(0, 9, (1,)), Discrete(3), hidden=(), action_mask=None)
    with pytest.warns(UserWarning, match="action mask in env.action_masks, which is not obeyed"):
        assert jaxrl.evaluate(policy, lambda: Turns("env.action_masks"), 1) < 4


def test_a_mask_of_none_throughout_is_no_mask():
    assert collected(agent_for(lambda: Giving(None, None, None)))[1].mask is None


def test_something_else_of_a_masks_name_is_refused_or_left_alone():
    def make(key, part):
        return lambda: Showing(Dict({"state": Box(0, 1, (2,)), key: part}))

    assert agent_for(make("mask", MultiBinary(10))).network.action_mask is None  # Of padding, for attention.
    assert agent_for(make("avail_actions", Box(-10, 10, (3, 2)))).network.action_mask is None  # RLlib's embeddings.
    with pytest.raises(ValueError, match="obs.action_mask has 10 entries.*action_mask=False"):
        agent_for(make("action_mask", MultiBinary(10)))
    with pytest.raises(ValueError, match="The mask obs.action_mask of Showing holds -"):
        collected(agent_for(make("action_mask", Box(-1e9, 0, (3,)))))

    class Wider(Turns):
        def allowed(self):
            return np.ones(5)

    with pytest.raises(ValueError, match="env.action_masks of Wider has 5 entries.*action_mask=False"):
        agent_for(lambda: Wider("env.action_masks"))
    assert not agent_for(lambda: Wider("env.action_masks"), action_mask=False).env_spec.masked


@pytest.mark.parametrize(
    ("convention", "network"),
    [("info.action_mask", {}), *((each, {"action_mask": each}) for each in ("obs.action_mask", "env.action_masks"))],
)
def test_maddpg_refuses_the_usual_mask_and_one_that_is_asked_for(convention, network):
    with pytest.raises(ValueError, match="has action masks, which MADDPG cannot learn with"):
        maddpg.standard(lambda: Turns(convention), network=jaxrl.Network(**network))


@pytest.mark.parametrize("convention", ["obs.action_mask", "env.action_masks", "info.action_masks"])
def test_maddpg_says_that_it_ignores_a_mask_that_did_not_stop_release_0_1(convention):
    with pytest.warns(UserWarning, match=f"ignores {convention} of Turns, and may take forbidden actions"):
        agent = maddpg.standard(lambda: Turns(convention))
    assert agent.network.action_mask is False and not agent.env_spec.masked


def test_a_policy_that_does_not_obey_the_mask_in_its_observation_is_named_in_evaluation():
    env = Turns("obs.action_mask")
    with pytest.warns(UserWarning, match="obs.action_mask of Turns looks like an action mask"):
        jaxrl.evaluate(random_policy(env.observation_space, env.action_space), lambda: env, 1)


class InJax(jaxrl.Env):
    observation_space = Dict(observation=Box(0, 9, (1,)), action_mask=Box(0, 1, (3,), bool))
    action_space = Discrete(3)
    max_episode_steps = 4

    def reset(self, key):
        return jnp.int32(0), self.observe(jnp.int32(0))

    def step(self, key, time, action):
        return time + 1, self.observe(time + 1), action == time % 3, False, False

    def observe(self, time):
        return {"observation": time[None], "action_mask": jnp.arange(3) == time % 3}


def test_a_jax_env_can_have_its_mask_in_the_observation():
    assert share_allowed(InJax()) == 1


def test_an_additive_mask_is_refused_for_a_jax_env_and_for_a_policy():
    class Additive(InJax):
        def action_mask(self, time):
            return jnp.where(jnp.arange(3) == time % 3, 0.0, -jnp.inf)

    with pytest.raises(ValueError, match=r"is \[0.0, -inf, -inf\] after a reset"):
        agent_for(Additive())
    with pytest.raises(ValueError, match="mask holds -inf"):
        random_policy(Box(0, 1, (1,)), Discrete(2)).act(np.zeros((1, 1)), mask=np.array([[0, -np.inf]]))
