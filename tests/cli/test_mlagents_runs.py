"""The configuration.yaml that a run of ML-Agents writes, and the checkpoint that a trainer file starts from."""

import json
import shutil
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import yaml

import export
import jaxrl
from export.targets.mlagents import keys
from jaxrl.cli import config, train
from jaxrl.core import stepping
from jaxrl.core.faults import Fault
from tests.support.command import read, refusal
from tests.support.exports import assert_close
from tests.support.mlagents_releases import RELEASES, unpack
from tests.support.originals import import_mlagents

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaxrl", "error::UserWarning:export")
SMALL = "trainer_type: ppo, network_settings: {hidden_units: 4, num_layers: 1}"
FIRST = Path("results/first/Agent")


def plan(file, *assignments, env="Pendulum-v1", **flags):
    return train.plan(train.Request(env, config=str(file), assignments=assignments, out="run", **flags))


def written(text):
    Path("a.yaml").write_text(text)
    return "a.yaml"


def as_mlagents_names_them(found):
    agent = found.agent
    scheduled = {"learning_rate": agent.learning_rate, "beta": agent.entropy_coefficient, "epsilon": agent.clip_range}
    return {
        name: [getattr(value, "start", value), getattr(value, "end", value)] for name, value in scheduled.items()
    } | {
        "batch_size": agent.batch_size,
        "buffer_size": agent.num_envs * agent.rollout_length,
        "num_epoch": agent.num_epochs,
        "gamma": agent.gamma,
        "strength": agent.reward_strength,
        "hidden_units": agent.network.hidden[0],
        "num_layers": len(agent.network.hidden),
        "max_steps": found.steps,
        "time_horizon": agent.time_horizon,
    }


@jax.jit
def first_outputs(agent, obs):
    policy = agent.first_policy(jax.random.key(0))
    return policy.distribution(obs)[0].continuous.loc, policy.value(obs)


def check_starts_from(agent, folder):
    """The actor and the critic are those that ML-Agents saved in `folder`."""
    expected = np.load(folder / "expected.npz")
    assert_close(first_outputs(agent, expected["obs_0"]), (expected["mean"], expected["value"]))


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_that_was_initialized_from_another_has_its_settings_and_starts_there(release, tmp_path):
    unpack(release, tmp_path)
    found = plan("results/second/configuration.yaml")
    assert as_mlagents_names_them(found) == json.loads(Path("used.json").read_text())["second"]
    assert found.seed == 3 and f"from {FIRST / 'checkpoint.pt'}." in found.notices[0]
    check_starts_from(found.agent, FIRST)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("run", ["no_file", "no_game"])
def test_a_run_without_a_trainer_file_or_without_behaviours_has_the_default_settings(release, run, tmp_path):
    found = plan(unpack(release, tmp_path) / run / "configuration.yaml")
    assert as_mlagents_names_them(found) == json.loads(Path("used.json").read_text())["no_file"]
    assert ("lists no behaviour" in found.notices[0]) == (run == "no_game" or release == "0.25.1")


@pytest.mark.parametrize("release", ["0.25.1", "1.1.0"])
@pytest.mark.parametrize("results", ["results", r"C:\Users\Me\My Game\results", "/home/me/results"])
def test_the_earlier_run_is_found_beside_one_that_was_moved_or_written_on_windows(release, results, tmp_path):
    moved = unpack(release, tmp_path).rename("copied")
    shutil.copytree(moved / "hybrid", FIRST.parent)  # Another project's run of the same name.
    file, separator = moved / "second" / "configuration.yaml", "/" if results.startswith("/") else "\\"
    text = file.read_text().replace("results_dir: results", f"results_dir: {results}")
    start = text.split("init_path: results/")[1].splitlines()[0]
    file.write_text(text.replace(f"results/{start}", separator.join([results, *start.split("/")])))
    check_starts_from(plan(file).agent, moved / "first" / "Agent")


@pytest.mark.parametrize("init_path", ["null", "Agent-48.pt", "./Agent-48.pt", "results/hybrid/Agent/checkpoint.pt"])
@pytest.mark.parametrize("run", ["", "initialize_from: first", "initialize_from: first, resume: true"])
def test_init_path_and_initialize_from_combine_as_in_mlagents(init_path, run, tmp_path):
    import_mlagents()
    from mlagents.trainers import directory_utils, settings

    unpack("1.1.0", tmp_path)
    for folder in (FIRST, tmp_path):
        shutil.copy(FIRST / "checkpoint.pt", folder / "Agent-48.pt")
    text = f"behaviors: {{Agent: {{init_path: {init_path}}}}}\ncheckpoint_settings: {{{run}}}"
    options = settings.RunOptions.from_dict(yaml.safe_load(text))
    options.checkpoint_settings.prioritize_resume_init()
    if folder := options.checkpoint_settings.maybe_init_path:
        directory_utils.setup_init_path(options.behaviors, folder)
    theirs, ours = options.behaviors["Agent"].init_path, config.read(Path(written(text))).layer.get("init_from")
    assert (ours and ours.path) == (theirs and Path(theirs))


def test_default_settings_alone_start_from_the_runs_only_behaviour_or_the_named_one(tmp_path):
    unpack("1.1.0", tmp_path)
    file = written(f"default_settings: {{{SMALL}}}\ncheckpoint_settings: {{initialize_from: first}}")
    check_starts_from(plan(file).agent, FIRST)
    shutil.copytree("results/hybrid/Agent", "results/first/Other")
    assert "pick a behaviour with --behavior" in refusal("train", "Pendulum-v1", "--config", file)
    check_starts_from(plan(file, behavior="Agent").agent, FIRST)


def test_a_checkpoint_that_is_gone_or_does_not_fit_is_named_and_can_be_done_without(tmp_path):
    file = unpack("1.1.0", tmp_path) / "second" / "configuration.yaml"
    assert "does not match the env's" in refusal("train", "CartPole-v1", "--config", file)
    FIRST.rename("elsewhere")
    message = refusal("train", "Pendulum-v1", "--config", file)
    assert f"{FIRST / 'checkpoint.pt'} does not exist" in message and "--set init_from=none" in message
    with pytest.warns(UserWarning, match="encoder='resnet' has no effect"):  # The file's, for an env without images.
        assert plan(file, "init_from=none").agent.init_from is None
    check_starts_from(plan(file, "init_from=elsewhere/checkpoint.pt").agent, Path("elsewhere"))


def test_a_resume_keeps_the_start_that_the_run_has_stored(tmp_path):
    file = unpack("1.1.0", tmp_path) / "second" / "configuration.yaml"
    agent = plan(file).agent
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), stepping.state_shapes(agent))
    jaxrl.Run(agent, state.replace(fault=Fault.none())).save("run")
    shutil.rmtree(FIRST)
    assert_close(plan(file, resume=True).agent.init_from, agent.init_from, tolerance=0)


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Tuple(
        [gymnasium.spaces.Box(-3, 3, (2,)), gymnasium.spaces.Box(0, 1, (20, 28, 3))]
    )
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_the_env_gives_the_image_sizes_that_the_checkpoint_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Camera-v0", gymnasium.envs.registration.EnvSpec("Camera-v0", Camera))
    expected = np.load(unpack("0.30.0", tmp_path) / "camera" / "Agent" / "expected.npz")
    file = written(f"behaviors: {{Agent: {{{SMALL}}}}}\ncheckpoint_settings: {{initialize_from: camera}}")
    policy = plan(file, env="Camera-v0").agent.init_from
    assert_close(policy.value((expected["obs_0"], expected["obs_1"])), expected["value"])
    assert "it encodes 1 images, and observation_shapes has 0" in refusal("train", "CartPole-v1", "--config", file)


def test_init_path_takes_a_file_of_ours_for_any_target(tmp_path):
    unpack("1.1.0", tmp_path)
    policy = export.load(FIRST / "checkpoint.pt")
    for name, target in [("ours.pt", "mlagents"), ("ours.pth", "torch")]:
        export.save(policy, name, target)
        check_starts_from(plan(written(f"behaviors: {{A: {{{SMALL}, init_path: {name}}}}}")).agent, FIRST)


def test_statistics_that_mlagents_would_drop_are_kept_with_a_warning(tmp_path):
    unpack("1.1.0", tmp_path)
    policy = export.load(FIRST / "checkpoint.pt").replace(normalizers=(keys.identity(3, 9),))
    export.save(policy, "ours.pt", "mlagents")
    with pytest.warns(UserWarning, match="With `normalize: false`, ML-Agents would drop them"):
        plan(written(f"behaviors: {{A: {{{SMALL}, init_path: ours.pt}}}}"))


@pytest.mark.parametrize(
    ("trainer", "run", "words"),
    [
        ("", "resume: true, run_id: old", f"--set init_from={Path('results/old/A/checkpoint.pt')} starts from"),
        ("", "inference: true", "`inference: true` is not followed"),
        ("network_settings: {deterministic: true}", "", "`deterministic: true` is not followed"),
    ],
)
def test_a_setting_that_would_change_training_and_is_not_followed_gets_its_own_notice(trainer, run, words):
    text = f"behaviors: {{A: {{{trainer}}}}}\ncheckpoint_settings: {{{run}}}"
    assert words in plan(written(text)).notices[0]
    assert "not followed" not in str(plan(written(text.replace("true", "false"))).notices)


def test_keys_that_mlagents_skips_in_a_network_are_skipped_and_listed(tmp_path):
    import_mlagents()
    from mlagents.trainers import settings

    text = "behaviors: {A: {network_settings: {use_recurrent: true, memory_size: 256, memory: {layers: 2}}}}"
    spelt_out = yaml.dump(settings.RunOptions.from_dict(yaml.safe_load(text)).as_dict())
    assert read(tmp_path / "a.yaml", text) == read(tmp_path / "configuration.yaml", spelt_out)
    listed = "network_settings.use_recurrent, network_settings.memory_size, network_settings.memory.layers."
    assert plan("a.yaml").notices[0].endswith(listed)


@pytest.mark.parametrize("text", ["behaviors:", "env_settings: {seed: 1}"])
def test_a_file_whose_behaviours_are_missing_is_not_taken_for_the_defaults(text):
    assert "neither behaviors nor default_settings" in refusal("train", "CartPole-v1", "--config", written(text))
