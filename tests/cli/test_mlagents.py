"""ML-Agents trainer files. Release 1.1 itself says what their defaults and inheritance come to."""

import random

import pytest
import yaml

from jaxrl._base import records
from jaxrl.cli import train
from tests.support.command import TRAINER, read, refusal
from tests.support.demos import write_cartpole
from tests.support.originals import import_mlagents


def schedule(found):
    return (found["start"], found["end"]) if isinstance(found, dict) else found


def test_a_behaviour_inherits_the_default_settings_key_by_key(tmp_path):
    found = read(tmp_path / "a.yaml", TRAINER, "Walker")
    expected = {"steps": 500_000, "batch_size": 128, "num_epochs": 5, "gae_lambda": 0.9, "gamma": 0.995}
    expected |= {"reward_strength": 2, "time_horizon": 128, "sequence_length": 16, "normalize_observations": True}
    assert {name: found[name] for name in expected} == expected
    assert found["num_envs"] * found["rollout_length"] == 2048
    schedules = [schedule(found[name]) for name in ("learning_rate", "entropy_coefficient", "clip_range")]
    assert schedules == [(3e-4, 1e-10), (1e-3, 1e-5), 0.25]
    assert [found["network"][name] for name in ("hidden", "memory_size", "activation")] == [[32, 32], 8, "swish"]
    curiosity = found["addons"]["curiosity"]
    assert [curiosity[name] for name in ("gamma", "strength", "learning_rate", "feature_size")] == [0.9, 0.02, 1e-3, 16]


def test_one_behaviour_takes_nothing_from_another(tmp_path):
    found = read(tmp_path / "a.yaml", TRAINER, "Crawler")
    assert (found["steps"], found["gamma"], found["addons"], found["network"]["memory_size"]) == (20_000, 0.99, {}, 0)


@pytest.mark.parametrize("section", ["hyperparameters:", "network_settings: null", "reward_signals:\n      extrinsic:"])
def test_a_section_that_is_left_empty_is_inherited(tmp_path, section):
    defaults = "hyperparameters: {batch_size: 64}, network_settings: {num_layers: 3}"
    defaults += ", reward_signals: {extrinsic: {gamma: 0.5}}"
    found = read(tmp_path / "a.yaml", f"default_settings: {{{defaults}}}\nbehaviors:\n  A:\n    {section}")
    assert (found["batch_size"], found["network"]["hidden"], found["gamma"]) == (64, [128] * 3, 0.5)


def test_a_behaviour_turns_off_the_memory_that_it_would_inherit(tmp_path):
    text = "default_settings: {network_settings: {memory: {}}}\nbehaviors: {A: {network_settings: {memory: null}}}"
    assert read(tmp_path / "a.yaml", text)["network"]["memory_size"] == 0


def test_what_is_left_out_has_the_originals_default(tmp_path):
    found = read(tmp_path / "a.yaml", "behaviors:\n  3DBall:\n    trainer_type: ppo")
    expected = {"steps": 500_000, "batch_size": 1024, "num_epochs": 3, "gae_lambda": 0.95, "time_horizon": 64}
    assert {name: found[name] for name in expected} == expected
    assert found["num_envs"] * found["rollout_length"] == 10_240 and found["network"]["hidden"] == [128, 128]
    assert (schedule(found["clip_range"]), schedule(found["entropy_coefficient"])) == ((0.2, 0.1), (5e-3, 1e-5))


def test_the_other_schedules_follow_the_learning_rates(tmp_path):
    found = read(tmp_path / "a.yaml", "behaviors: {A: {hyperparameters: {learning_rate_schedule: constant}}}")
    assert (found["learning_rate"], found["clip_range"], found["entropy_coefficient"]) == (3e-4, 0.2, 5e-3)


def test_only_the_listed_signals_count_and_curiosity_has_its_own_network(tmp_path):
    text = "behaviors: {A: {network_settings: {hidden_units: 8}, reward_signals: {curiosity: %s}}}"
    found = read(tmp_path / "a.yaml", text % "{}")
    assert (found["reward_strength"], found["addons"]["curiosity"]["feature_size"]) == (0, 128)
    assert read(tmp_path / "a.yaml", text % "{encoding_size: 24}")["addons"]["curiosity"]["feature_size"] == 24


def test_behaviours_share_settings_through_anchors(tmp_path):
    text = "behaviors:\n  A: &a\n    max_steps: 7\n    time_horizon: 9\n  B:\n    <<: *a\n    max_steps: 8\n"
    found = read(tmp_path / "a.yaml", text, "B")
    assert (found["steps"], found["time_horizon"]) == (8, 9)


CONSTANT = "hyperparameters: {learning_rate_schedule: constant}"
CURIOUS = "reward_signals: {curiosity: {encoding_size: 24}}"


@pytest.mark.parametrize(
    ("text", "behavior"),
    [
        pytest.param(TRAINER, "Walker", id="Walker"),
        pytest.param(TRAINER, "Crawler", id="Crawler"),
        ("behaviors: {A: {trainer_type: ppo, network_settings: {memory: {}}}}", "A"),
        (f"behaviors: {{A: {{trainer_type: ppo, {CONSTANT}, {CURIOUS}}}}}", "A"),
        (f"default_settings: {{trainer_type: ppo, {CURIOUS}}}\nbehaviors: {{A: {{{CONSTANT}}}}}", "A"),
        (f"default_settings: {{trainer_type: ppo, {CONSTANT}}}\nbehaviors: {{A: {{{CURIOUS}}}}}", "A"),
    ],
)
def test_a_file_means_what_the_original_spells_out_for_it(tmp_path, monkeypatch, text, behavior):
    import_mlagents()
    from mlagents.trainers import settings

    monkeypatch.setattr(settings.TrainerSettings, "default_override", None)  # Reading a file sets it for good.
    spelt_out = yaml.dump(settings.RunOptions.from_dict(yaml.safe_load(text)).as_dict())  # Its configuration.yaml.
    assert "beta_schedule" in spelt_out
    assert read(tmp_path / "a.yaml", text, behavior) == read(tmp_path / "configuration.yaml", spelt_out, behavior)


IMITATION = r"""
behaviors:
  A:
    trainer_type: ppo
    reward_signals:
      gail: {strength: 0.01, demo_path: 'Demos\Expert.demo', use_vail: true, network_settings: {normalize: true}}
      rnd: {gamma: 0.9, encoding_size: 8}
    behavioral_cloning: {demo_path: Demos, strength: 0.5, steps: 150000, batch_size: 32}
"""


def test_gail_rnd_and_cloning_mean_what_the_original_spells_out_for_them(tmp_path):
    import_mlagents()
    from mlagents.trainers import settings

    (tmp_path / "Demos").mkdir()
    write_cartpole(tmp_path / "Demos" / "Expert.demo", steps=9)
    plans = []
    for text in (IMITATION, yaml.dump(settings.RunOptions.from_dict(yaml.safe_load(IMITATION)).as_dict())):
        (tmp_path / "a.yaml").write_text(text)
        plans.append(train.plan(train.Request("CartPole-v1", config="a.yaml", out="run")))
    own, spelt_out = (records.encode(plan.agent.addons, {}, "") for plan in plans)
    assert own == spelt_out and plans[0].agent.reward_strength == 0
    expected = {"strength": 0.01, "use_vail": True, "use_actions": False, "normalize_observations": True}
    assert expected.items() <= own["gail"].items() and len(plans[0].agent.addons["gail"].demonstrations) == 9
    assert {"gamma": 0.9, "feature_size": 8, "normalize_observations": False}.items() <= own["rnd"].items()
    assert own["behavioral_cloning"]["coefficient"] == {"type": "linear", "start": 0.5, "end": 0, "horizon": 150_000}
    assert plans[0].notices[0].endswith("does not use its own batch_size.")


def test_keys_for_unity_get_one_notice_and_flags_override_the_file(tmp_path):
    (tmp_path / "a.yaml").write_text(TRAINER + "env_settings: {seed: 7, base_port: 5005}")
    flags = {"assignments": ("num_envs=2", "gamma=0.5"), "steps": "100", "out": "run"}
    plan = train.plan(train.Request("CartPole-v1", config="a.yaml", behavior="Crawler", **flags))
    (notice,) = plan.notices
    assert notice.endswith("summary_freq, env_settings.base_port, engine_settings.")
    assert (plan.agent.algorithm, plan.agent.rollout_length, plan.agent.gamma) == ("ppo-mlagents", 1024, 0.5)
    assert (plan.steps, plan.seed) == (100, 7)


def test_any_sizes_that_the_original_takes_are_taken(tmp_path):
    generator = random.Random(0)
    for _ in range(40):
        length, horizon = generator.choice([1, 8, 50, 64]), generator.choice([3, 64, 1000, 5000])
        batch = max(generator.choice([10, 100, 128, 2024]), length)
        buffer = generator.choice([batch, 10 * batch, 12_000, 20_011])
        memory = generator.choice(["null", f"{{sequence_length: {length}, memory_size: 2}}"])
        sizes = f"hyperparameters: {{batch_size: {batch}, buffer_size: {buffer}}}, time_horizon: {horizon}"
        found = read(tmp_path / "a.yaml", f"behaviors: {{A: {{{sizes}, network_settings: {{memory: {memory}}}}}}}")
        assert 0 <= found["num_envs"] * found["rollout_length"] - buffer < found["num_envs"] * length


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        ("trainer_type: sac, hyperparameters: {tau: 0.005}", "trainer_type 'sac', and only ppo"),
        ("trainer_type: poca", "'poca'"),
        ("self_play: {window: 10}", "uses self_play"),
        ("behavioral_cloning: {demo_path: a.demo}", "a.demo, which does not exist"),
        ("behavioral_cloning: {demo: a.demo}", "has no setting 'demo'"),
        ("reward_signals: {extrinsic: {}, gail: {strength: 0.1}}", "gail has no demo_path"),
        ("reward_signals: {rnd: null}", "rnd is empty"),
        ("reward_signals: {extrinsic: {}, curiosity: null}", "curiosity is empty"),
        ("reward_signals: {curiousity: {}}", "did you mean 'curiosity'"),
        ("hyperparameters: {num_epochs: 3}", "did you mean 'num_epoch'"),
        ("hyperparameters: {lambd: 1.5}", "lambd=1.5"),
        (
            "hyperparameters: {batch_size: 32}, network_settings: {memory: {}}",
            "sequence_length=64 is above batch_size=32",
        ),
        ("network_settings: {memory: {memory_size: 7}}", "must be even"),
        ("init_path: absent.pt", "absent.pt does not exist"),
    ],
)
def test_what_we_lack_or_the_original_refuses_is_refused(tmp_path, trainer, words):
    (tmp_path / "a.yaml").write_text(f"behaviors: {{A: {{{trainer}}}}}")
    assert words in refusal("train", "CartPole-v1", "--config", "a.yaml")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "2 behaviours (Walker, Crawler); pick one with --behavior"),
        (["--behavior", "walkr"], "did you mean 'Walker'"),
        (["--behavior", "Walker", "--algo", "maddpg"], "leave --algo out"),
    ],
)
def test_a_choice_that_the_file_does_not_offer_is_refused(tmp_path, flags, words):
    (tmp_path / "a.yaml").write_text(TRAINER)
    assert words in refusal("train", "CartPole-v1", "--config", "a.yaml", *flags)
