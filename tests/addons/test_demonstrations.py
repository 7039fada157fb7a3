"""Demonstrations from arrays, files, policies and Minari, and their fit to an env."""

import json
from pathlib import Path

import gymnasium
import gymnasium.spaces as kinds
import jax
import minari
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl
from jaxrl import ppo, spaces
from jaxrl.addons import GAIL, BehaviorCloning, Demonstrations
from jaxrl.envs.jax.tasks import CueRecall
from tests.support.addon_envs import HostPictureRecall, PictureRecall
from tests.support.policies import random_policy

OBS, TORQUE = np.zeros((5, 3)), np.zeros((5, 1))


def on(env, demonstrations, kind=GAIL, **settings):
    return ppo.standard(env, addons={"expert": kind(demonstrations)}, **settings).addons["expert"].demonstrations


def policy_for(env, **network):
    return random_policy(*map(spaces.from_gymnasium, (env.observation_space, env.action_space)), **network)


@pytest.mark.parametrize("kind", [GAIL, BehaviorCloning])
@pytest.mark.parametrize(
    ("env", "given", "words"),
    [
        ("Pendulum-v1", (np.zeros((5, 4)), TORQUE), r"observations .* shape \(4,\) .* env's have \(3,\)"),
        ("Pendulum-v1", (OBS, np.zeros((5, 2))), r"actions .*'expert' have the shape \(2,\) .* have \(1,\)"),
        ("Pendulum-v1", (np.zeros((5, 2, 3)), TORQUE), r"shape \(2, 3\) .* have \(3,\)"),
        ("Pendulum-v1", ({"angle": OBS}, TORQUE), r"shape \{'angle': \(3,\)\} .* have \(3,\)"),
        ("Pendulum-v1", (OBS,), "no actions in the demonstrations of 'expert'"),
        ("CartPole-v1", (np.zeros((2, 4)), [1, 2]), r"holds 2 at step 1, which is not in Discrete\(2\)"),
        ("CartPole-v1", (np.zeros((2, 4)), [0.5, 1]), "holds 0.5 at step 0"),
        ("CueRecall", (np.zeros((5, 2)), {"dial": TORQUE}), r"\{'dial': \(1,\)\} .* 'door': \(\)"),
        (PictureRecall, ((np.full((5, 3, 4, 1), 0.5), TORQUE), (TORQUE, TORQUE)), "obs.picture .* holds 0.5"),
    ],
)
def test_what_does_not_fit_the_env_is_refused_by_the_builder(kind, env, given, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        on(env, Demonstrations(*given), kind)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Demonstrations(np.zeros((6, 3)), TORQUE), r"\(5, 1\).*\(6, 3\).*same number of steps"),
        (lambda: Demonstrations(OBS[:0], TORQUE[:0]), "at least one"),
        (lambda: Demonstrations([OBS, OBS[:2]], TORQUE), "obs is not an array of numbers"),
        (lambda: Demonstrations(OBS, [[0], [1e300], [0], [0], [0]]), "action holds 1e.300 at step 1"),
        (lambda: GAIL((OBS, TORQUE)), "is a tuple; pass Demonstrations"),
        (lambda: GAIL(policy_for(CueRecall())), "is a policy; .*from_policy"),
        (lambda: GAIL("absent.npz"), "absent.npz, which does not exist"),
        (lambda: GAIL(__file__), "holds no demonstrations"),
        (lambda: Demonstrations.load("a.npz", action_taken="after"), "only for .demo files"),
        (lambda: Demonstrations.load("a.demo", action_taken="befor"), "did you mean 'before'"),
        (lambda: Demonstrations(OBS).save("a.demo"), "use a.npz"),
        (lambda: Demonstrations.from_policy(policy_for(CueRecall()), "Pendulum-v1"), "does not match the env's"),
        (lambda: Demonstrations.from_policy(policy_for(CueRecall()), "simple_spread"), "has 3 agents"),
        (lambda: on("Pendulum-v1", Demonstrations(OBS, TORQUE, action_space=kinds.Box(-1, 1))), "were recorded in"),
        (
            lambda: jaxrl.maddpg.standard("Pendulum-v1", addons={"a": BehaviorCloning(Demonstrations(OBS, TORQUE))}),
            "'a'",
        ),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        make()


def test_what_may_be_in_other_units_gets_a_warning():
    with pytest.warns(UserWarning, match="in 1 of 5 steps, as with -9, and is clipped"):
        found = on("Pendulum-v1", Demonstrations(OBS, [2, -9, 0, 0, 1]))
    assert_array_equal(found.action, np.float32([[2], [-2], [0], [0], [1]]), strict=True)
    with pytest.warns(UserWarning, match="holds 255, far outside its space"):
        on("Pendulum-v1", Demonstrations(np.full((5, 3), 255, np.uint8), TORQUE))
    with pytest.warns(UserWarning, match="mark no episode's end"):
        on("Pendulum-v1", Demonstrations(OBS, TORQUE), BehaviorCloning, network=jaxrl.Network(memory_size=2))


def test_what_only_the_critic_sees_may_be_left_out():
    observed = kinds.Dict(privileged_state=kinds.Box(0, 1, (2,)), state=kinds.Box(0, 1, (3,)))
    model = jaxrl.Model(observed, kinds.Box(-1, 1, (1,)), jaxrl.Network())
    for obs in ({"state": OBS}, {"state": OBS, "privileged_state": OBS[:, :2]}, (OBS[:, :2], OBS)):
        assert jax.tree.map(np.shape, Demonstrations(obs, TORQUE).fitted(model, "a").obs) == {"state": (5, 3)}


def test_named_parts_are_matched_by_name_at_any_depth():
    part = kinds.Box(0, 1, (3,))
    model = jaxrl.Model(kinds.Tuple([kinds.Dict([("b", part), ("a", part)])]), kinds.Box(-1, 1), jaxrl.Network())
    (found,) = Demonstrations(({"a": OBS, "b": OBS + 1},), TORQUE).fitted(model, "a").obs
    assert (found["a"].max(), found["b"].min()) == (0, 1)


def test_a_file_keeps_the_structure_and_plain_arrays_are_read_too(tmp_path):
    saved = Demonstrations({"b": (OBS + 1, {"type": TORQUE}), "a": np.uint8(OBS)}, TORQUE - 1, [0, 1, 0, 0, 1])
    saved.save(path := tmp_path / "a.npz")
    jax.tree.map(lambda *pair: assert_array_equal(*pair, strict=True), Demonstrations.load(path), saved)
    np.savez(path, obs=OBS + 2, action=TORQUE)
    assert_array_equal(on("Pendulum-v1", path).obs, OBS + 2)
    for arrays, words in [({"acts": TORQUE}, r"\['obs', 'acts'\]; name them"), ({"action": [print]}, "plain arrays")]:
        np.savez(path, obs=OBS, **arrays)
        with pytest.raises(jaxrl.UsageError, match=words):
            Demonstrations.load(path)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(jaxrl.UsageError, match="is damaged"):
        Demonstrations.load(path)


def test_a_file_of_format_version_1_still_opens_and_a_later_one_is_refused(tmp_path):
    sample = Path(__file__).with_name("demonstrations_version_1.npz")  # It is never written again.
    found = Demonstrations.load(sample)
    assert (found.obs["cell"].tolist(), found.obs["position"].tolist()) == ([2, 0], [[0.5], [-0.25]])
    assert (found.action.tolist(), found.ended.tolist()) == ([1, 0], [False, True])
    assert spaces.to_gymnasium(found.action_space) == kinds.Discrete(2)
    with np.load(sample) as arrays:
        assert arrays["format"] == 1
        np.savez(path := tmp_path / "a.npz", **{**arrays, "format": 2})
    with pytest.raises(jaxrl.UsageError, match="has format version 2, and this release reads 1"):
        Demonstrations.load(path)


def two_envs():
    return gymnasium.vector.SyncVectorEnv([HostPictureRecall] * 2)


@pytest.mark.parametrize(
    "make", [PictureRecall, *(pytest.param(x, marks=pytest.mark.heavy) for x in (lambda: HostPictureRecall, two_envs))]
)
def test_a_policy_records_whole_episodes_in_order_with_its_memory_and_the_mask(make):
    policy = policy_for(PictureRecall(), memory_size=2)
    found = Demonstrations.from_policy(policy, make(), episodes=3)
    assert found.obs["time"][:, 0].tolist() == [0, 1, 2] * 3 and found.ended.tolist() == [False, False, True] * 3
    memory = None
    for t in range(3):
        obs, taken = jax.tree.map(lambda leaf, t=t: leaf[t::3], (found.obs, found.action))
        action, memory = policy.act(obs, mask=np.array([[t < 2, t == 2, t == 2]] * 3), memory=memory)
        jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-5), taken, action)


@pytest.mark.heavy
def test_episodes_longer_than_a_chunk_are_whole_and_sampling_follows_the_seed():
    env = jaxrl.envs.make("Pendulum-v1", max_episode_steps=150)
    first, again, other = (Demonstrations.from_policy(policy_for(env), env, 2, seed, sample=True) for seed in (0, 0, 1))
    assert first.ended.nonzero()[0].tolist() == [149, 299]
    assert (first.action == again.action).all() and (first.obs != other.obs).any()
    assert abs(first.action - policy_for(env).act(first.obs)[0]).mean() > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_as_an_object_by_its_id_or_from_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, steps = minari.DataCollector(gymnasium.make("Blackjack-v1")), []
    for seed in range(6):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            after, _, ended, _, _ = env.step(action := int(obs[0] < 17))
            steps, obs = [*steps, (*obs, action, ended)], after
    dataset = env.create_dataset("cards/expert-v0")
    for source in (dataset, "minari:cards/expert-v0", tmp_path / "cards" / "expert-v0"):
        found = on("Blackjack-v1", source)
        assert len(steps) > 6 and list(zip(*found.obs, found.action, found.ended, strict=True)) == steps
    with pytest.raises(jaxrl.UsageError, match="minari download cards/absent-v0"):
        GAIL("minari:cards/absent-v0")

    path = tmp_path / "cards" / "expert-v0" / "data" / "metadata.json"
    path.write_text(json.dumps({key: x for key, x in json.loads(path.read_text()).items() if key != "action_space"}))
    with pytest.raises(jaxrl.UsageError, match="would run the code that it names"):
        GAIL("minari:cards/expert-v0")
