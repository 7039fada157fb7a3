"""MAPPO and IPPO: what they equal, what their critics see, and what they refuse."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces

import export
import jaxrl
from jaxrl import UsageError, ppo, presets
from jaxrl.addons import ICM, AttractionKL
from jaxrl.core import stepping
from jaxrl.networks import Model
from jaxrl.policies import Team
from jaxrl.policies.groups import Groups
from jaxrl.ppo import central_critic
from jaxrl.schedules import Linear
from tests.support import command
from tests.support.agents import TINY, ReturnHead, assert_close, assert_identical, step, untimed
from tests.support.crews import Secret, Solo
from tests.support.teams import filled, flat

KEY = jax.random.key(0)
SIZES = {"num_envs": 2, "rollout_length": 8, "num_minibatches": 2, "num_epochs": 2, "network": TINY}


def policy_of(agent, seed=0):
    """With random weights, which spares compiling."""
    state = filled(stepping.state_shapes(agent).groups, seed)
    return agent.policy(stepping.state_shapes(agent).replace(groups=state))


def traced_metrics(agent):
    return jax.eval_shape(jaxrl.step, agent, stepping.state_shapes(agent))[1]


def test_ippo_with_one_agent_is_standard_ppo():
    env = jaxrl.envs.make("CartPole-v1")
    settings = SIZES | {"learning_rate": Linear(1e-2, 0, 48), "normalize_observations": True, "normalize_rewards": True}
    results = []
    for agent in (ppo.standard(env, **settings), ppo.multiagent(Solo(env), critic="own", **settings)):
        state = jaxrl.init(agent, KEY)
        for _ in range(3):
            state, metrics = step(agent, state)
        results.append((agent.policy(state), metrics))
    (alone, expected), (team, metrics) = results
    assert team["only"].model == alone.model
    assert_close(team["only"], alone, 1e-6)
    assert_close({name: metrics[name] for name in expected}, expected, 1e-6)


def test_groups_have_equal_spaces_and_one_name():
    small, large = spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,))
    observed = {"red_0": small, "blue_0": small, "red_1": small, "red_2": large, "x": small, "y": small}
    model = Model(spaces.Dict(observed), spaces.Dict(dict.fromkeys(observed, small)), TINY)
    team = Team(tuple(observed), model.observation_space, model.action_space)
    groups = Groups.of(team, shared=True)
    assert groups.names == (("red_0", "red_1"), ("blue_0",), ("red_2",), ("x", "y"))
    assert len(Groups.of(team, shared=False).members) == 6

    joined = np.array([[0, 1, 2, 3, 4, 5, 6], [10, 11, 12, 13, 14, 15, 16]])
    parts = groups.split(joined, [1, 1, 2, 1])
    assert [x.tolist() for x in parts] == [
        [[0], [2], [10], [12]],
        [[1], [11]],
        [[3, 4], [13, 14]],
        [[5], [6], [15], [16]],
    ]
    assert jax.jit(groups.join)(parts).tolist() == joined.tolist()


def test_a_central_critic_sees_its_own_agent_first_and_nothing_of_an_absent_one():
    agent = ppo.multiagent(jaxrl.envs.make("simple_tag", num_obstacles=0), **SIZES)
    groups, policy = agent.groups, policy_of(agent)
    obs = {name: np.full((1, 1, 12 if k < 3 else 10), k + 1.0) for k, name in enumerate(policy)}
    present = [np.array([[True, False, True]]), np.array([[True]])]

    @jax.jit
    def views(obs):
        return central_critic.views(groups, [policy["adversary_0"], policy["agent_0"]], groups.columns(obs, 1), present)

    ((chasers,), (prey,)), one, two, three, four = views(obs), [1] * 13, [0] * 13, [3] * 12 + [1], [4] * 10 + [1]
    assert chasers[0].tolist() == [one + two + three + four, two + three + one + four, three + one + two + four]
    assert prey[0].tolist() == [four + one + two + three]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("critic", "as_image", "explained"), [("central", False, 1.0), ("central", True, 1.0), ("own", False, 0.5)]
)
def test_only_a_central_critic_knows_what_another_agent_sees(critic, as_image, explained):
    """The reward is a coin that one of two agents sees, so a critic of one agent's observation explains half of it."""
    sizes = SIZES | {"num_envs": 64, "num_epochs": 4, "learning_rate": 1e-2}
    agent = ppo.multiagent(Secret(as_image), critic=critic, shared=False, **sizes)
    state = jaxrl.init(agent, KEY)
    for _ in range(30):
        state, metrics = step(agent, state)
    assert metrics["explained_variance"] == pytest.approx(explained, abs=0.02)


def test_unequal_agents_trace_with_memory_and_every_kind_of_addon():
    env = jaxrl.envs.make("simple_speaker_listener", continuous_actions=True)
    teacher = jaxrl.MultiAgentPolicy(["speaker_0"], [policy_of(ppo.multiagent(env, **SIZES))["speaker_0"]])
    addons = {"curiosity": ICM(feature_size=4), "prior": AttractionKL([teacher]), "head": ReturnHead()}
    network = jaxrl.Network(hidden=(8,), memory_size=4)
    agent = ppo.multiagent(env, **SIZES | {"network": network}, addons=addons, sequence_length=4, target_kl=0.1)
    assert [sorted(learner.addons) for learner in agent.learners()] == [sorted(addons), ["curiosity", "head"]]
    assert {"curiosity/reward", "prior/loss", "head/loss"} <= set(traced_metrics(agent))


def test_your_own_module_is_the_body_of_the_actors():
    groups = stepping.state_shapes(ppo.multiagent("simple_spread", **SIZES | {"network": nn.Dense(7)})).groups
    assert groups[0].params["action"]["logits"]["kernel"].shape == (7, 5)
    assert groups[0].params["critic"]["dense_0"]["kernel"].shape == (3 * 19, 64)


def test_the_program_hardly_grows_with_equal_agents():
    def size(count, shared):
        agent = ppo.multiagent(jaxrl.envs.make("simple_spread", num_agents=count), shared=shared, **SIZES)
        return str(jax.make_jaxpr(jaxrl.step)(agent, stepping.state_shapes(agent))).count("dot_general")

    assert size(12, shared=False) < 1.2 * size(6, shared=False)


def test_init_from_starts_each_agent_from_its_own_policy():
    source = policy_of(ppo.multiagent("simple_spread", critic="own", shared=False, **SIZES))
    with pytest.raises(UsageError, match=r"agent_0 and agent_1 share.*init_from.*shared=False"):
        ppo.multiagent("simple_spread", init_from=source)
    agent = ppo.multiagent("simple_spread", init_from=source, shared=False, num_envs=2)
    started = agent.policy(jaxrl.init(agent, KEY))
    for name in source:
        assert_identical(started[name].params, source[name].actor_only().params)
    assert ppo.multiagent("simple_spread", init_from=source["agent_1"], critic="own").network.hidden == (8,)


@pytest.mark.parametrize("builder", [ppo.standard, ppo.multiagent])
def test_init_from_leaves_the_q_networks_of_sac_behind(builder):
    trained = jaxrl.sac.standard("Pendulum-v1", network=jaxrl.Network((8,), critic_hidden=(5,)), buffer_size=1024)
    agent = builder("Pendulum-v1", init_from=filled(jax.eval_shape(trained.policy, stepping.state_shapes(trained))))
    assert agent.init_from.q_function is None and agent.network.critic_hidden is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic": "global"}, "Unknown critic .global.; choose from central, own"),
        ({"network": jaxrl.Network(shared_critic=True)}, "central critic.*critic='own'"),
        ({"num_envs": 1, "rollout_length": 5}, "does not divide the 15 samples of 3 agents in all envs × 5 steps"),
        ({"network": jaxrl.Network(memory_size=4), "target": "mushroom"}, "mushroom"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message):
        ppo.multiagent("simple_spread", **settings)


def test_ippo_is_a_name_for_the_own_critic():
    assert [presets.load(name, "simple_spread").agent.critic for name in ("mappo", "ippo")] == ["central", "own"]


@pytest.mark.heavy
def test_a_run_resumes_exactly_and_its_file_acts_as_it_does(tmp_path):
    settings = SIZES | {"normalize_observations": True, "normalize_rewards": True}
    agent, options = ppo.multiagent("simple_tag", **settings), {"progress": False, "log_every": 16}
    whole = jaxrl.train(agent, 64, **options)
    jaxrl.train(agent, 32, out=tmp_path / "run", **options)
    resumed = jaxrl.train(jaxrl.load(tmp_path / "run").agent, 64, out=tmp_path / "run", resume=True, **options)
    assert_identical(resumed.state, whole.state)
    assert_identical(untimed(resumed.metrics), untimed(whole.metrics))
    assert (flat(whole.policy["adversary_0"]) == flat(whole.policy["adversary_2"])).all()
    assert export.save(resumed, tmp_path / "team.pt").difference < 1e-5


@pytest.mark.heavy
def test_a_member_of_a_sweep_is_the_same_run_done_alone():
    settings = SIZES | {"shared": False, "addons": {"curiosity": ICM(feature_size=4, num_layers=1)}}
    agent = ppo.multiagent("Miscoordination", **settings)
    runs = jaxrl.sweep(agent, 32, seeds=[3], learning_rate=[1e-4, 1e-2], progress=False)
    alone = jaxrl.train(agent.replace(learning_rate=1e-2), 32, seed=3, progress=False)
    assert_close(runs[1].policy, alone.policy, 1e-4)
    assert np.abs(flat(runs[0].policy) - flat(alone.policy)).max() > 1e-2


@pytest.mark.heavy
def test_the_command_trains_ippo_and_evaluates_it_in_pettingzoo(tmp_path):
    command.succeed("train", "simple_spread", "--algo", "ippo", "--steps", 32, "--out", tmp_path, *command.TINY)
    assert jaxrl.load(tmp_path).agent.critic == "own"
    report = command.succeed("eval", tmp_path, "--env", "pettingzoo:simple_spread_v4", "--episodes", 1).out
    assert "team return" in report and "agent_2" in report
