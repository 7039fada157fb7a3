"""Images in every usual layout are convolved over their height and width."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import FrameStackObservation

from jaxrl import Network, maddpg, ppo
from jaxrl.addons import ICM
from tests.support.ordinary_envs import Showing
from tests.support.policies import random_policy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def agent_for(space, builder=ppo.standard, **network):
    return builder(lambda: Showing(space), network=Network(**network))


def seen(space, **network):
    """The shape of one row of features for each part."""
    return [part.shape[1:] for part in jax.eval_shape(agent_for(space, **network).model.blank_features)]


def test_grey_frames_under_gymnasiums_frame_stack_are_convolved_over_84_by_84():
    agent = ppo.standard(lambda: FrameStackObservation(Showing(pixels(84, 84)), 4))
    encoder = jax.eval_shape(agent.model.init, jax.random.key(0))["actor"]["encoder_0"]
    assert encoder["conv_0"]["kernel"].shape == (8, 8, 4, 32)
    assert encoder["dense"]["kernel"].shape == (7, 7, 64, 64)
    assert "obs (4, 84, 84) is an image of 84×84 with 4 channels (chw)" in agent.reading


@pytest.mark.parametrize(
    ("space", "features"),
    [
        (pixels(84, 84), (84, 84, 1)),  # AtariPreprocessing
        (Box(0, 1, (84, 84)), (84, 84, 1)),  # with scale_obs
        (Box(0, 1, (4, 84, 84)), (84, 84, 4)),
        (pixels(84, 84, 4), (84, 84, 4)),  # SuperSuit's and Stable-Baselines3's stacks
        (pixels(84, 84, 12), (84, 84, 12)),
        (pixels(210, 160, 3), (210, 160, 3)),
        (pixels(3, 72, 128), (72, 128, 3)),  # ML-Agents 1.0 and PyTorch
        (pixels(3, 16, 128), (16, 128, 3)),
        (pixels(1, 28, 28), (28, 28, 1)),
        (pixels(12, 64, 96), (64, 96, 12)),
        (pixels(4, 84, 84, 1), (84, 84, 4)),
        (pixels(4, 96, 96, 3), (96, 96, 12)),
        (pixels(4, 3, 64, 48), (64, 48, 12)),
        (pixels(64, 48, 3, 4), (64, 48, 12)),
        (Box(0, 1, (8, 8, 111), bool), (8, 8, 111)),  # PettingZoo's chess, Go, Connect Four and tic-tac-toe
        (Box(0, 1, (19, 19, 17), bool), (19, 19, 17)),
        (Box(0, 1, (6, 7, 2), np.int8), (6, 7, 2)),
        (Box(0, 1, (3, 3, 2), np.int8), (3, 3, 2)),
        (Box(0, 1, (6, 7, 12)), (6, 7, 12)),
        (Box(0, 1, (4, 5, 26)), (4, 5, 26)),
        (Box(0, 1, (10, 10, 7), bool), (10, 10, 7)),  # MinAtar
        (Box(0, 1, (17, 19, 19)), (19, 19, 17)),  # Boards as OpenSpiel has them
        (Box(0, 1, (2, 6, 7)), (6, 7, 2)),
        (pixels(4, 128), (512,)),  # A stack of Atari's RAM
        (Box(-np.inf, np.inf, (30, 40)), (1200,)),  # A window over a table
        (Box(0, 1, (2, 2, 2, 2)), (16,)),
    ],
    ids=str,
)
def test_usual_layouts_are_read_without_a_setting(space, features):
    assert seen(space) == [features]


@pytest.mark.parametrize("builder", [ppo.standard, ppo.mlagents, ppo.mushroom, maddpg.standard])
def test_every_algorithm_reads_the_layout(builder):
    agent = agent_for(pixels(4, 40, 48), builder)
    (model,) = agent.env_spec.team.models(agent.network)
    assert model.images[0].image_shape == (40, 48, 4)


def test_each_pixel_keeps_its_row_and_column():
    frames = np.random.default_rng(0).integers(0, 256, (5, 2, 21, 23, 3), np.uint8)
    (features,) = agent_for(pixels(2, 21, 23, 3)).model.encode(frames)
    np.testing.assert_allclose(features, np.concatenate([frames[:, 0], frames[:, 1]], -1) / 255, rtol=1e-6)


def test_a_chosen_encoder_makes_an_image_of_two_axes():
    assert seen(pixels(48, 48), encoder="nature_cnn") == [(48, 48, 1)]
    assert seen(Box(-1, 1, (6, 7)), encoder="small") == [(6, 7, 1)]
    with pytest.raises(ValueError, match="too small for encoder='nature_cnn'"):
        seen(Box(-1, 1, (6, 7)), encoder="nature_cnn")


@pytest.mark.parametrize("shape", [(3, 3, 3), (8, 8, 8), (16, 4, 4), (20, 10, 7), (14, 10, 9)])
def test_an_ambiguous_shape_is_named_until_its_layout_is_given(shape):
    with pytest.warns(UserWarning, match=rf"shape \({shape[0]}, .* both 'hwc' and 'chw'.*network.image_layout"):
        assert seen(Box(0, 1, shape)) == [shape]
    assert seen(Box(0, 1, shape), image_layout="hwc") == [shape]
    assert seen(Box(0, 1, shape), image_layout="CHW") == [(*shape[1:], shape[0])]


def test_the_layout_can_be_set_for_each_part():
    space = Dict(arm=Dict(camera=pixels(4, 24, 24), touch=Box(0, 1, (5, 6))), table=Box(0, 1, (5, 6, 2)))
    assert seen(space) == [(24, 24, 4), (30,), (5, 6, 2)]
    assert seen(space, image_layout={"arm": {"touch": "hw"}, "table": "flat"}) == [(24, 24, 4), (5, 6, 1), (60,)]
    assert seen(space, image_layout=None) == [(4, 24, 24), (30,), (5, 6, 2)]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("channels_first", "must have a letter for each axis"),
        ("thwc", r"fits no part of the observation; it has obs.camera \(4, 24, 24\)"),
        ({"camra": "chw"}, "did you mean 'camera'"),
        ({"camera": "hw"}, "needs a letter for each axis"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        seen(Dict(camera=pixels(4, 24, 24)), image_layout=layout)


def test_a_network_that_was_worked_out_for_one_env_is_worked_out_anew_for_another():
    first = ppo.standard(lambda: Showing(pixels(4, 24, 24), Box(15, 30, (1,))))
    second = ppo.standard(lambda: Showing(pixels(24, 24, 3), Box(-np.inf, np.inf, (1,))), network=first.network)
    assert second.network == Network()


def test_a_body_of_the_users_own_gets_its_frames_as_they_are():
    class Frames(nn.Module):
        @nn.compact
        def __call__(self, obs):
            assert obs.shape[1:] == (4, 24, 24)
            return nn.Dense(3)(obs.reshape(len(obs), -1))

    assert "reaches your module as (4, 24, 24)" in agent_for(pixels(4, 24, 24), body=Frames()).reading


def test_curiosity_and_a_policy_from_another_run_see_the_same_image():
    def make():
        return Showing(pixels(2, 20, 24))

    agent = ppo.standard(make, addons={"curiosity": ICM()}, network=Network(hidden=(4,)))
    assert agent.addons["curiosity"].dynamics(agent.model).model.images[0].image_shape == (20, 24, 2)
    policy = jax.eval_shape(agent.first_policy, jax.random.key(0))
    assert ppo.standard(make, init_from=policy).model.images == policy.model.images


def test_a_policy_for_channels_last_acts_the_same_on_the_image_with_channels_first():
    policy = random_policy(pixels(9, 10, 3), Box(-9, 9, (2,)))
    fitted = ppo.standard(lambda: Showing(pixels(3, 9, 10), Box(-9, 9, (2,))), init_from=policy).init_from
    last = np.random.default_rng(0).integers(0, 256, (2, 9, 10, 3), np.uint8)
    np.testing.assert_allclose(fitted.act(last.transpose(0, 3, 1, 2))[0], policy.act(last)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("acted", "settings", "message"),
    [
        (Discrete(2), {"network": Network(encoder="resnet")}, "encoder='resnet' has no effect, since no part"),
        (Discrete(2), {"network": Network(initial_log_std=-1)}, "initial_log_std=-1.0 has no effect"),
        (Discrete(2), {"network": Network(action_range=2)}, "action_range=2.0 has no effect"),
        (Box(-1, 1), {"network": Network(action_range=2, squash=True)}, "action_range=2.0 has no effect"),
        (Box(-1, 1), {"network": Network(inverse_temperature=2)}, "inverse_temperature=2.0 has no effect"),
        (Box(-1, 1), {"sequence_length": 8}, "sequence_length=8 has no effect"),
    ],
)
def test_a_setting_that_has_no_effect_is_named(acted, settings, message):
    with pytest.warns(UserWarning, match=message):
        ppo.standard(lambda: Showing(acted=acted), **settings)


def test_images_that_nothing_scales_are_named():
    with pytest.warns(UserWarning, match="normalize_observations=True has no effect"):
        ppo.standard(lambda: Showing(pixels(8, 8, 1)), normalize_observations=True)
    with pytest.warns(UserWarning, match="goes up to 255, but only uint8 is divided"):
        agent_for(Box(0, 255, (8, 8, 1)))


@pytest.mark.parametrize("builder", [ppo.standard, ppo.mlagents, ppo.mushroom, maddpg.standard])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "gymnasium:Taxi-v4"])
def test_the_defaults_of_a_recipe_give_no_warning(builder, env):
    if builder is maddpg.standard and "Taxi" in env:
        env = "gymnasium:FrozenLake-v1"
    assert builder(env).reading.startswith(f"Reading {env.removeprefix('gymnasium:')}: obs is ")
