"""Records what one release of ML-Agents writes, by running its own `mlagents-learn` on a made-up game.

    pip install --no-deps --ignore-requires-python --target DIR mlagents==0.25.1 mlagents-envs==0.25.1
    PYTHONPATH=DIR python tests/mlagents_releases/record.py

The archive named after the release gets some files of each run. Beside a checkpoint, `expected.npz` has what the
release's own networks computed when they were saved, and `used.json` has the settings that its trainers used. Only the
connection to Unity, the logs and the ONNX export are stand-ins. The recordings were made with Python 3.11,
PyTorch 2.13 and cattrs 1.5.
"""

import contextlib
import importlib
import importlib.metadata
import json
import pkgutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

HERE = Path(__file__).resolve().parent
BEHAVIOR = "Agent"
TRAINER = {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 8, "buffer_size": 16, "num_epoch": 1, "learning_rate": 0.02},
    "time_horizon": 8,
    "threaded": False,
}
CURRICULUM = {
    "mass": {"sampler_type": "multirangeuniform", "sampler_parameters": {"intervals": [[1, 2], [4, 5]]}},
    "height": {
        "curriculum": [
            {
                "name": "low",
                "value": 1.0,
                "completion_criteria": {"measure": "progress", "behavior": BEHAVIOR, "threshold": 0.5},
            },
            {"name": "high", "value": {"sampler_type": "uniform", "sampler_parameters": {"max_value": 3}}},
        ]
    },
}


def import_learn():
    """The module of `mlagents-learn`, beside a Python, a NumPy and a protobuf that are newer than it allows."""
    import cattr
    import mlagents_envs.communicator_objects as messages

    absent = ["grpc", "h5py", "PIL", "pkg_resources", "torch.utils.tensorboard"]
    absent += [module.name for module in pkgutil.iter_modules(messages.__path__, f"{messages.__name__}.")]
    sys.modules.update({name: mock.MagicMock(get_distribution=importlib.metadata.distribution) for name in absent})
    np.float = float
    for_class = cattr.register_structure_hook

    def for_any_type(kind, hook):
        if isinstance(kind, type):
            for_class(kind, hook)
        else:
            cattr.register_structure_hook_func(lambda other: other == kind, hook)

    cattr.register_structure_hook = for_any_type
    return importlib.import_module("mlagents.trainers.learn")


class Game:
    """One agent that sees noise. After `steps` steps, its user presses Ctrl-C."""

    def __init__(self, shapes, continuous, branches=(), steps=60):
        from mlagents_envs import base_env

        self.api, self.shapes, self.steps = base_env, shapes, steps
        any_axis, kind = base_env.DimensionProperty.UNSPECIFIED, base_env.ObservationType.DEFAULT
        observed = [base_env.ObservationSpec(shape, (any_axis,) * len(shape), kind, "") for shape in shapes]
        self.behavior_specs = {BEHAVIOR: base_env.BehaviorSpec(observed, base_env.ActionSpec(continuous, branches))}
        self.forbidden = [np.zeros((1, size), bool) for size in branches] or None
        self.random = np.random.default_rng(0)

    def observe(self, rows):
        obs = [self.random.random((rows, *shape), np.float32) for shape in self.shapes]
        return [each if each.ndim == 4 else 4 * each - 1 for each in obs]

    def get_steps(self, name):
        ids, reward = np.zeros(1, np.int32), self.random.random(1, np.float32)
        going_on = self.api.DecisionSteps(self.observe(1), reward, ids, self.forbidden, ids, 0 * reward)
        return going_on, self.api.TerminalSteps.empty(self.behavior_specs[name])

    def step(self):
        self.steps -= 1
        if self.steps < 0:
            raise KeyboardInterrupt

    reset = step

    def set_actions(self, name, actions):
        pass

    def close(self):
        pass


@torch.no_grad()
def outputs(modules, game):
    """Of the actor and the critic, for observations and memories [B, M] that are stored with them."""
    actor, obs = modules["Policy"], game.observe(5)
    found = {f"obs_{index}": each for index, each in enumerate(obs)}
    obs, memory = list(map(torch.from_numpy, obs)), None
    if actor.memory_size:
        found["memory"] = game.random.normal(size=(5, actor.memory_size)).astype(np.float32)
        memory = torch.from_numpy(found["memory"])[None]
    encoding, after = actor.network_body(obs, memories=memory)
    heads = actor.action_model._get_dists(encoding, torch.ones(5, sum(actor.action_spec.discrete_branches)))
    if memory is not None:
        found["next_memory"] = after[0]
    if heads.continuous is not None:
        found |= {"mean": heads.continuous.mean, "std": heads.continuous.std}
    if heads.discrete is not None:
        found["probabilities"] = torch.cat([branch.probs for branch in heads.discrete], 1)
    found["value"] = modules["Optimizer:critic"].critic_pass(obs, memory)[0]["extrinsic"]
    return {name: np.asarray(value) for name, value in found.items()}


def run(learn, name, game, document, *flags):
    """One `mlagents-learn`. It returns the behaviour's trainer, if the game got far enough to have one."""
    from mlagents.trainers import cli_utils, settings, simple_env_manager, stats, trainer_controller
    from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver

    # What a new process would have.
    settings.TrainerSettings.default_override = cli_utils.StoreConfigFile.trainer_config_path = None
    cli_utils.DetectDefault.non_default_args.clear()
    stats.StatsReporter.writers.clear()
    Path("trainer.yaml").write_text(yaml.dump(document))
    manager, controllers = simple_env_manager.SimpleEnvManager(game, mock.Mock()), []

    def controller(*arguments):
        controllers.append(trainer_controller.TrainerController(*arguments))
        return controllers[0]

    def export(saver, *_):
        np.savez(Path(saver.model_path, "expected.npz"), **outputs(saver.modules, game))

    with (
        mock.patch.object(learn, "SubprocessEnvManager", return_value=manager),
        mock.patch.object(learn, "TrainerController", controller),
        mock.patch.object(TorchModelSaver, "export", export),
    ):
        file = [] if document is None else ["trainer.yaml"]
        learn.run_cli(learn.parse_command_line([*file, "--run-id", name, "--seed", "3", *flags]))
    return controllers[0].trainers.get(BEHAVIOR)


def one_behavior(**network):
    return {"behaviors": {BEHAVIOR: TRAINER | {"network_settings": {"hidden_units": 4, "num_layers": 1} | network}}}


def used_settings(trainer):
    """What a trainer trains with, with each schedule as its first and its last value."""
    settings, optimizer = trainer.trainer_settings, trainer.optimizer
    used = {
        name: [getattr(optimizer, f"decay_{name}").get_value(step) for step in (0, settings.max_steps)]
        for name in ("learning_rate", "beta", "epsilon")
    }
    used |= {name: getattr(settings.hyperparameters, name) for name in ("batch_size", "buffer_size", "num_epoch")}
    used |= {name: getattr(optimizer.reward_signals["extrinsic"], name) for name in ("gamma", "strength")}
    used |= {name: getattr(settings.network_settings, name) for name in ("hidden_units", "num_layers")}
    return used | {"max_steps": settings.max_steps, "time_horizon": settings.time_horizon}


def record(learn, release):
    # With Pendulum's spaces, and a behaviour whose schedule is not that of the default settings.
    own = {"hyperparameters": {"learning_rate_schedule": "constant"}, "reward_signals": {"extrinsic": {"strength": 2}}}
    defaults = one_behavior(vis_encode_type="resnet")["behaviors"][BEHAVIOR]
    document = {"default_settings": defaults, "behaviors": {BEHAVIOR: own}, "environment_parameters": CURRICULUM}
    run(learn, "first", Game([(3,)], 1), document)
    used = {
        "second": used_settings(run(learn, "second", Game([(3,)], 1), document, "--initialize-from", "first")),
        "no_file": used_settings(run(learn, "no_file", Game([(3,)], 1), None)),
    }
    run(learn, "no_game", Game([(3,)], 1, steps=0), None)

    memory = {"memory_size": 4, "sequence_length": 4}
    run(learn, "hybrid", Game([(6,), (3,)], 2, (3, 2)), one_behavior(normalize=True, num_layers=2, memory=memory))
    run(learn, "changed", Game([(6,), (3,)], 3, (2,)), one_behavior(memory=memory))
    run(learn, "changed", Game([(6,), (3,)], 2, (4,)), one_behavior(), "--resume")
    checkpoints = ["first", "hybrid", "changed"]
    if release in ("0.25.1", "0.30.0"):  # The first and the last release whose images are channels last.
        run(learn, "camera", Game([(2,), (20, 28, 3)], 0, (3,), steps=5), one_behavior())
        checkpoints.append("camera")

    kept = [Path(name, BEHAVIOR, file) for name in checkpoints for file in ("checkpoint.pt", "expected.npz")]
    kept += [Path(name, "configuration.yaml") for name in ("second", "no_file", "no_game")]
    with zipfile.ZipFile(HERE / f"{release}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("used.json", json.dumps(used))
        for path in kept:
            archive.write("results" / path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(import_learn(), importlib.metadata.version("mlagents"))
