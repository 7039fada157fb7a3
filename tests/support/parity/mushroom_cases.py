"""The settings of MushroomRL's recordings in our terms."""

from jaxrl import schedules
from tests.support.parity.settings import Settings, inside

_SCHEDULED = "lam", "eps_ppo", "ent_coeff", "n_epochs_policy", "batch_size"
FIT_SETTINGS = (
    *("gamma", "actor_lr", "critic_lr", "critic_epochs", "critic_batch_size"),
    *("critic_epsilon", "critic_patience", "critic_validation_split"),
    *(name for each in _SCHEDULED for name in inside(each, ("start", "end", "n", "exp", "min_value", "max_value"))),
)


def is_gaussian(case):
    return case.config.one_of("policy", ("gaussian", "boltzmann")) == "gaussian"


def network_settings(case):
    """Keyword arguments of `Network`."""
    hidden = {"hidden": (case.config["hidden"],) * 2}
    case.config.ignore("std_0", because="log σ is among the recorded weights")
    case.config.ignore("use_cuda", because="the device does not change the mathematics")
    return hidden if is_gaussian(case) else hidden | {"inverse_temperature": case.config.get("beta", 1.0)}


def coefficient(value):
    """A number, or the original's linear or exponential schedule."""
    if not isinstance(value, Settings):
        return value
    if "exp" not in value:
        return schedules.Linear(value["start"], value["end"], value["n"])
    value.require(max_value=None)
    return schedules.Power(value["start"], value.get("min_value") or 0.0, value["exp"])
