"""A stored run keeps the reading and the action scaling that it was trained with.

The samples of format 1 were trained on envs that a builder now reads in another way.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from jaxrl import Network, ppo
from tests.support import command, ordinary_envs

SAMPLES = Path(__file__).with_name("format_1")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
OBS = {
    "frames": np.arange(120, dtype=np.uint8).reshape(2, 2, 5, 6) * 2,
    "grey": (np.arange(800) % 251).astype(np.uint8).reshape(2, 20, 20),
    "action_mask": np.int8([[0, 1, 0], [0, 1, 0]]),
    "count": np.int64([[1], [3]]),
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*looks like an action mask",
    "ignore:An action of .* lies in",
    "ignore:The run keeps",
    "ignore:.*seems to have an action mask",
)


def script(**network):
    """The agent as the script that trained the sample builds it."""
    network = Network(hidden=(2,), encoder="fully_connected", initial_log_std=0.0, **network)
    return ppo.standard("Everything-v0", num_envs=2, rollout_length=8, num_epochs=1, num_minibatches=1, network=network)


def reading_of(run):
    network = run.agent.network
    return network.image_layout, network.action_mask, network.action_range, run.agent.env_spec.masked


@pytest.mark.parametrize("agent", [None, script], ids=["alone", "with its script's agent"])
def test_a_run_of_format_1_acts_as_it_did(agent):
    with pytest.warns(UserWarning, match="obs.action_mask of Everything-v0 looks like an action mask"):
        run = jaxrl.load(SAMPLES / "reading", agent=agent and agent())
    (action, _), expected = run.policy.act(OBS), EXPECTED["reading"]
    assert (action["gear"].tolist(), action["heat"].tolist()) == (expected["gear"], expected["heat"])
    distribution, _ = jax.jit(jaxrl.Policy.distribution)(run.policy, OBS)
    outputs = np.append(distribution.gaussian.loc, distribution.discrete.branches[0].scores)
    assert outputs == pytest.approx(expected["outputs"], abs=1e-6)
    assert reading_of(run) == (None, None, None, False)


@pytest.mark.parametrize("by_command", [False, True])
def test_a_run_of_format_1_resumes_with_its_own_reading(by_command, tmp_path):
    out = shutil.copytree(SAMPLES / "reading", tmp_path / "run")
    if by_command:
        assert "2×5 with 6 channels" in command.succeed("train", "--out", out, "--resume", "--steps", 64).err
    else:
        jaxrl.train(script(), 64, out=out, resume=True, progress=False)
    run = jaxrl.load(out)
    assert (run.steps, reading_of(run)) == (64, (None, None, None, False))


def test_a_reading_that_the_user_gives_must_be_the_runs():
    with pytest.raises(ValueError, match="network.action_range was None and is now 1.0"):
        jaxrl.load(SAMPLES / "reading", agent=script(action_range=1))


def test_ignoring_a_mask_is_the_reading_of_a_run_that_had_none():
    assert reading_of(jaxrl.load(SAMPLES / "reading", agent=script(action_mask=False))) == (None, None, None, False)


def test_a_run_keeps_the_encoder_that_its_target_chose_for_its_reading(tmp_path):
    def agent(**network):
        frames = Box(0, 255, (4, 24, 24), np.uint8)
        return ppo.standard(lambda: ordinary_envs.Showing(frames), target="mlagents", network=Network((2,), **network))

    first = agent(image_layout=None)
    jaxrl.Run(first, jaxrl.init(first, jax.random.key(0))).save(tmp_path)
    with pytest.warns(UserWarning, match="keeps the image_layout=None .* a new one would get 'chw'"):
        assert jaxrl.load(tmp_path, agent=agent()).agent.network == first.network


def test_a_replay_buffer_of_format_1_with_wide_integers_opens():
    run = jaxrl.load(SAMPLES / "wide-integers")
    assert run.policy.act(OBS["count"])[0] == pytest.approx(np.array(EXPECTED["wide-integers"]), abs=1e-6)
    assert set(np.ravel(run.state.replay.rows.next_obs).tolist()) == {1, 2, 3, 4}


def test_a_new_run_stores_its_reading_and_the_command_can_set_it(tmp_path):
    assert script().env_spec.name == ordinary_envs.Everything.__name__ + "-v0"
    chosen = ["--set", "network.image_layout.grey=flat", "--set", "network.action_mask=env.action_masks"]
    shown = command.succeed("train", "Everything-v0", *command.TINY, *chosen, "--steps", 32, "--out", tmp_path).err
    assert (
        "Reading Everything-v0: obs.frames (2, 5, 6) is an image of 5×6 with 2 channels (chw); obs.grey (20, 20) is "
        "flattened; the action mask comes from env.action_masks; actions are the outputs, with [-2, 2] stretched over "
        "[15, 30].\n"
    ) in shown
    command.succeed("train", "--out", tmp_path, "--resume", "--steps", 64)
    assert reading_of(jaxrl.load(tmp_path)) == ({"frames": "chw", "grey": "flat"}, "env.action_masks", 2, True)
