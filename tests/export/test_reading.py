"""JAX, the NumPy actor and every exported file read an env in one way."""

import jax
import numpy as np
import onnx
import pytest
from gymnasium import spaces as gym
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import export
import jaxrl
from jaxrl import Network, ppo, spaces
from jaxrl.policies import numpy_actor
from tests.support.exports import assert_close, make_policy, observe, open_onnx, reopen
from tests.support.ordinary_envs import Showing, Turns

BOUNDS = [(15, 30), (-900, 900), (0, 0.001), (-1, 1), (-np.inf, np.inf), (40, np.inf), (-np.inf, -3), (2, 2)]
FRAMES = {"hw": (21, 22), "hwc": (7, 6, 3), "chw": (4, 9, 10), "thwc": (2, 7, 6, 3), "tchw": (2, 3, 9, 10)}
FRAMES |= {"hwct": (8, 9, 3, 2)}
MASKS = {
    "bits": lambda sizes: gym.MultiBinary(sum(sizes)),
    "floats": lambda sizes: gym.Box(0, 1, (sum(sizes),)),
    "flags": lambda sizes: gym.Box(0, 1, (sum(sizes),), bool),
    "by branch": lambda sizes: gym.Tuple([gym.Box(0, 1, (size,), np.int8) for size in sizes]),
}
SEEDED = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}

boxes = st.lists(st.sampled_from(BOUNDS), min_size=1, max_size=3).map(lambda x: gym.Box(*np.float32(x).T))
branches = st.lists(st.integers(2, 4), min_size=1, max_size=2)


def trained_for(observed, acted, **more):
    """A policy with random weights, and with the reading that a builder works out."""
    network = ppo.standard(lambda: Showing(observed, acted), network=Network(hidden=(6,))).network
    reading = {name: getattr(network, name) for name in ("image_layout", "action_mask", "action_range")}
    return make_policy(observed, acted, hidden=(6,), **reading, **more)


def one_allowed(sizes, rows, seed=0):
    """The only allowed choices [rows, K], and their mask [rows, N]."""
    choices = np.random.default_rng(seed).integers(0, sizes, (rows, len(sizes)))
    return choices, np.concatenate([np.eye(size, dtype=bool)[choices[:, k]] for k, size in enumerate(sizes)], -1)


@pytest.mark.parametrize("suffix", [".onnx", *(pytest.param(x, marks=pytest.mark.heavy) for x in (".pt", ".pt2"))])
@settings(max_examples=8, **SEEDED)
@given(st.sampled_from(list(FRAMES)), st.booleans(), st.sampled_from([None, *MASKS]), branches, boxes)
def test_a_file_agrees_with_jax_and_takes_no_forbidden_action(tmp_path, suffix, layout, floats, form, sizes, box):
    frames = gym.Box(0, 1, FRAMES[layout]) if floats else gym.Box(0, 255, FRAMES[layout], np.uint8)
    observed = gym.Dict(frames=frames, **({} if form is None else {"action_mask": MASKS[form](sizes)}))
    acted = gym.Dict(choice=gym.MultiDiscrete(sizes), push=box)
    policy = trained_for(observed, acted)
    assert policy.model.observation_space["frames"].axes == layout
    obs, (choices, mask) = observe(policy), one_allowed(sizes, 7)
    if form is not None:
        parts = np.split(mask, np.cumsum(sizes)[:-1], -1) if form == "by branch" else [mask]
        own = policy.model.observation_space["action_mask"]
        obs["action_mask"] = spaces.map_leaves(lambda leaf, x: x.astype(leaf.dtype), own, spaces.join(own, parts))
        mask = None
    expected, _ = policy.act(obs, mask=mask)
    export.save(policy, path := tmp_path / f"policy{suffix}", masked=form is None if suffix == ".pt2" else None)
    action, _ = reopen(policy, path)(obs, mask)
    assert action["choice"].tolist() == expected["choice"].tolist() == choices.tolist()
    width = np.where(np.isfinite(box.high - box.low), box.high - box.low, 10)
    assert (np.abs(action["push"] - expected["push"]) <= 1e-5 * width).all()
    assert all(box.contains(row) for row in action["push"])


@settings(max_examples=12, **SEEDED)
@given(st.one_of(boxes, st.integers(2, 4).map(gym.Discrete)))
def test_the_numpy_actor_agrees_with_jax_and_takes_no_forbidden_action(acted):
    policy = trained_for(gym.Box(-1, 1, (3,)), acted)
    obs, noise = observe(policy), policy.draw_noise(jax.random.key(0), (1, 7))
    choices, mask = one_allowed([acted.n], 7) if isinstance(acted, gym.Discrete) else (None, None)
    action, _, _ = numpy_actor.explorer(policy, noise)(obs, mask, None, 0)
    expected, _, _ = jax.jit(jaxrl.Policy.explore)(policy, obs, mask, None, jax.tree.map(lambda x: x[0], noise))
    np.testing.assert_allclose(action, expected, rtol=1e-4)
    assert mask is None or action.tolist() == choices[:, 0].tolist()


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx"])
def test_a_nan_observation_still_gives_an_allowed_action(name, tmp_path):
    policy = make_policy(gym.Box(-1, 1, (2,)), gym.Discrete(4))
    obs, mask = np.full((1, 2), np.nan, np.float32), np.array([[0, 0, 1, 1]])
    action, _ = reopen(policy, export.save(policy, tmp_path / name).path)(obs, mask)
    assert action.tolist() == policy.act(obs, mask=mask)[0].tolist() == [2]


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx"])
def test_a_whole_number_past_32_bits_is_the_same_value_on_both_sides(name, tmp_path):
    policy = make_policy(gym.Box(0, 2**40, (1,), np.int64), gym.Box(-9, 9, (1,)), hidden=(1,))
    obs, params = np.int64([[3_000_000_000]]), policy.params
    saturated = np.sign(params["actor"]["dense_0"]["kernel"]) * params["action"]["mean"]["kernel"]
    act = reopen(policy, export.save(policy, tmp_path / name, observations=obs).path)
    for action, _ in (policy.act(obs), act(obs)):
        assert_close(action, saturated + params["action"]["mean"]["bias"])


def test_an_observation_whose_mask_allows_nothing_can_be_verified_on(tmp_path):
    policy = trained_for(gym.Dict(action_mask=gym.MultiBinary(3)), gym.Discrete(3))
    obs = {"action_mask": np.int8([[0, 0, 0], [0, 0, 1]])}
    action, _ = reopen(policy, export.save(policy, tmp_path / "policy.onnx", observations=obs).path)(obs)
    assert action.tolist() == [0, 2]


def test_an_onnx_file_requires_its_mask_or_has_none_on_request(tmp_path):
    policy, path = make_policy(action=gym.Discrete(3)), tmp_path / "policy.onnx"
    for masked, inputs, has_default in [
        (True, ["obs", "mask"], False),
        (None, ["obs", "mask"], True),
        (False, ["obs"], True),
    ]:
        graph = onnx.load(export.save(policy, path, masked=masked).path).graph
        assert [port.name for port in graph.input] == inputs
        assert ("mask" in [tensor.name for tensor in graph.initializer]) == has_default
    run, _ = open_onnx(export.save(policy, path, masked=True).path)
    assert run(obs=observe(policy, 3), mask=np.eye(3, dtype=np.float32))[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx"])
def test_a_file_obeys_the_last_of_a_stack_of_masks(name, tmp_path):
    policy = trained_for(gym.Dict(action_mask=gym.Box(0, 1, (2, 3), np.int8)), gym.Discrete(3))
    stacks = np.stack([1 - np.eye(3, dtype=np.int8), np.eye(3, dtype=np.int8)], 1)
    action, _ = reopen(policy, export.save(policy, tmp_path / name).path)({"action_mask": stacks})
    assert action.tolist() == [0, 1, 2]


@pytest.mark.heavy
@pytest.mark.parametrize("convention", ["info.action_mask", "env.action_masks"])
def test_a_pt2_file_of_a_run_whose_env_is_the_users_code_takes_the_mask(convention, tmp_path):
    agent = ppo.standard(lambda: Turns(convention), network=Network(hidden=(4,)))
    jaxrl.Run(agent, jaxrl.init(agent, jax.random.key(0))).save(tmp_path / "run")
    run = jaxrl.load(tmp_path / "run")
    act = reopen(run.policy, export.save(run, tmp_path / "policy.pt2").path)
    assert act(np.zeros((3, 1), np.float32), np.eye(3, dtype=bool))[0].tolist() == [0, 1, 2]


def test_a_checkpoint_keeps_the_reading(tmp_path):
    observed = gym.Dict(frames=gym.Box(0, 255, (4, 9, 10), np.uint8), action_mask=gym.MultiBinary(3))
    policy = trained_for(observed, gym.Tuple([gym.Discrete(3), gym.Box(np.float32([15, 0]), np.float32([30, np.inf]))]))
    assert export.load(export.save(policy, tmp_path / "policy.pth").path).model == policy.model


def test_the_mlagents_target_takes_frames_first_and_says_where_its_mask_goes(tmp_path):
    observed = gym.Dict(frames=gym.Box(0, 255, (4, 20, 24), np.uint8), action_mask=gym.MultiBinary(3))
    agent = ppo.standard(lambda: Showing(observed), target="mlagents", network=Network(hidden=(4,)))
    assert agent.network.encoder == "simple"
    with pytest.warns(UserWarning, match="does not read the mask in obs.action_mask"):
        export.save(agent.first_policy(jax.random.key(0)), tmp_path / "policy.onnx", "mlagents")
    assert [4, 20, 24] in [port.shape[1:] for port in open_onnx(tmp_path / "policy.onnx")[1].get_inputs()]


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx"])
def test_the_legacy_mlagents_target_takes_any_layout_and_a_mask_in_the_observation(name, tmp_path):
    observed = gym.Dict(frames=gym.Box(0, 255, (4, 20, 24), np.uint8), action_mask=gym.MultiBinary(3))
    policy = trained_for(observed, gym.Discrete(3), activation="swish", encoder="simple")
    with pytest.warns(UserWarning, match="does not read the mask in obs.action_mask"):
        assert export.save(policy, tmp_path / name, "mlagents-legacy").difference < 1e-5
    if name == "policy.onnx":
        assert [4, 20, 24] in [port.shape[1:] for port in open_onnx(tmp_path / name)[1].get_inputs()]


def test_a_target_without_masks_says_that_it_drops_one():
    with pytest.warns(UserWarning, match="trained with an action mask, and the mushroom target takes none") as caught:
        export.to_torch(make_policy(action=gym.Discrete(3), action_mask="env.action_masks"), "mushroom")
    assert caught[0].filename == __file__


def test_fitted_actions_still_export_to_the_targets_that_act_in_the_envs_units(tmp_path):
    mixed, far = gym.Box(np.float32([15, -np.inf]), np.float32([30, np.inf])), gym.Box(15, 30, (2,))
    policy = make_policy(action=mixed, action_range="fit")
    assert export.save(policy, tmp_path / "a.onnx", "mushroom").difference < 1e-5
    policy = make_policy(action=far, action_range=1, std="state", activation="relu", seed=1)
    params = jax.tree.map(np.array, policy.params)
    params["action"]["log_std"]["bias"] -= 5
    with pytest.warns(UserWarning, match="Their noise differs wherever either clips it"):
        assert export.save(policy.replace(params=params), tmp_path / "b.onnx", "policies").difference < 1e-5
