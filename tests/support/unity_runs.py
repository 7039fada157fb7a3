"""Small trainer files for runs against the stand-in game, and reading what such a run has written."""

import json
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxrl.config.layers import merge

_NETWORK = {"hidden_units": 8, "num_layers": 1, "normalize": True}
_COMMON = {"network_settings": _NETWORK, "max_steps": 200, "time_horizon": 16, "summary_freq": 100}
_HYPERPARAMETERS = {"ppo": {"buffer_size": 64}, "sac": {"buffer_size": 256, "steps_per_update": 4}}


def trainer(kind="ppo", **changes):
    """A behaviour's section. Tests that keep its sizes share their compiled programs."""
    hyperparameters = {"batch_size": 16, **_HYPERPARAMETERS[kind]}
    return merge({"trainer_type": kind, "hyperparameters": hyperparameters, **_COMMON}, changes)


def status(run="results/ppo"):
    return json.loads(Path(run, "run_logs", "training_status.json").read_text())


def events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def curves(folder):
    """What TensorBoard shows of a behaviour: for each tag, the values by step."""
    found = events(folder)
    return {tag: {point.step: point.value for point in found.Scalars(tag)} for tag in found.Tags()["scalars"]}
