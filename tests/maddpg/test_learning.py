"""Tasks with a known answer, learned through `train` and `sweep`."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import export
import jaxrl
from jaxrl import Network, maddpg, ppo
from jaxrl.addons import AttractionKL
from jaxrl.cli.train import Request, plan
from tests.support.addon_envs import Corridor
from tests.support.teams import Aim, flat

pytestmark = pytest.mark.heavy

ONE = np.ones((1, 1), np.float32)
QUICK = {"num_envs": 8, "rollout_length": 5, "update_period": 8, "batch_size": 32, "buffer_size": 2000, "tau": 0.1}


def ddpg(env, **settings):
    """With `target="policies"` the actor is ASAF's deterministic policy, which is not squashed."""
    return maddpg.standard(env, target="policies", network=Network(hidden=(16, 16)), **QUICK | settings)


def test_the_deterministic_policy_finds_the_best_action_under_ddpg():
    run = jaxrl.train(ddpg(Aim(best=1.2), noise_scale=1.0), 8000, progress=False)
    assert not run.policy.model.network.squash
    assert run.policy.act(ONE)[0].item() == pytest.approx(1.2, abs=0.15)


@pytest.mark.parametrize(("ends", "value"), [(0.0, 10), (1.0, 1)])
def test_a_time_limit_does_not_end_the_return_and_a_termination_does(ends, value):
    run = jaxrl.train(ddpg(Aim(steepness=0.0, ends=ends), gamma=0.9, noise_scale=1.0), 8000, progress=False)
    assert run.metrics["q_value"][-1] == pytest.approx(value, rel=0.02)


def test_a_strong_attraction_outweighs_the_reward():
    prior = jaxrl.train(ddpg(Aim(best=-1.0), noise_scale=1.0), 8000, progress=False).policy
    agent = ddpg(Aim(best=1.0), noise_scale=1.0, addons={"prior": AttractionKL([prior], coefficient=1000.0)})
    run = jaxrl.train(agent, 4000, progress=False)
    assert run.policy.act(ONE)[0].item() == pytest.approx(prior.act(ONE)[0].item(), abs=0.1)


@pytest.mark.parametrize("squash", [False, True])
def test_the_gaussian_policy_finds_the_best_action_under_ppo(squash):
    network = Network(hidden=(16, 16), squash=squash, epsilons="policies")
    # Once σ is tiny, steps of this size throw the mean far off unless the KL stop holds them back.
    settings = {"learning_rate": 3e-3, "rollout_length": 32, "target_kl": 0.03}
    agent = ppo.standard(Aim(bound=1), target="policies", network=network, **settings)
    run = jaxrl.train(agent, 10_000, progress=False)
    assert run.policy.model.network.std == "state"
    assert run.policy.act(ONE)[0].item() == pytest.approx(0.5, abs=0.1)


def test_imitation_does_not_keep_an_agent_from_finishing():
    agent = maddpg.gasil(Corridor(), network=Network(hidden=(16,)), expert_batch_size=16, **QUICK)
    for run in jaxrl.sweep(agent, 4000, seeds=range(5), progress=False):
        assert run.policy.act(np.arange(4))[0].tolist() == [1, 1, 1, 1]


def test_gasil_coordinates_where_the_same_learner_without_imitation_does_not():
    agent, steps, *_ = plan(Request(env="Miscoordination", algo="gasil"))
    runs = jaxrl.sweep(agent, steps, seeds=range(5), progress=False, imitation_weight=[0.0, agent.imitation_weight])
    best = [not flat(run.policy.act(dict.fromkeys(run.policy, ONE))[0]).any() for run in runs]
    assert sum(best[:5]) <= 1 and sum(best[5:]) >= 4


def test_the_speakers_message_depends_on_the_goal(tmp_path):
    """Some seeds settle on two messages for the three goals; the learning benchmark reports their share."""
    agent, *_ = plan(Request(env="simple_speaker_listener", algo="maddpg"))
    jaxrl.train(agent, 100_000, out=tmp_path / "run", progress=False)
    speaker = export.to_torch(jaxrl.load(tmp_path / "run").policy["speaker_0"])
    assert len(set(speaker(torch.tensor(0.15 + 0.5 * np.eye(3), dtype=torch.float32)).tolist())) > 1


class Signal(jaxrl.Env):
    """One agent must copy the brightness of an image with a lever, and name the cue with a choice."""

    observation_space = gymnasium.spaces.Dict(
        {"image": gymnasium.spaces.Box(0, 255, (3, 3, 1), np.uint8), "cue": gymnasium.spaces.Discrete(2)}
    )
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2, start=5), gymnasium.spaces.Box(2, 6, (1,))])

    def reset(self, key):
        bright, cue = jax.random.randint(key, (2,), 0, 2)
        return (bright, cue), {"image": jnp.full((3, 3, 1), 255 * bright), "cue": cue}

    def step(self, key, state, action):
        reward = (action[0] == 5 + state[1]) - (action[1][0] - 3 - 2 * state[0]) ** 2
        return *self.reset(key), reward, True, False


def test_images_and_hybrid_actions_are_learned():
    # The default penalty lets the logits saturate before the critic has noticed the cue.
    agent = maddpg.standard(Signal(), network=Network(hidden=(32,)), output_penalty=0.02, noise_scale=1.0, **QUICK)
    policy = jaxrl.train(agent, 12_000, progress=False).policy
    images = np.uint8([0, 0, 255, 255]).reshape(4, 1, 1, 1) * np.ones((1, 3, 3, 1), np.uint8)
    (choice, lever), _ = policy.act({"image": images, "cue": np.array([0, 1, 0, 1])})
    assert choice.tolist() == [5, 6, 5, 6]
    np.testing.assert_allclose(lever[:, 0], [3, 3, 5, 5], atol=0.35)
