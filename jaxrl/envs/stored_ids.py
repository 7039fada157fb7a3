"""An env's id that comes from a file. The module that registers it is named to the user, and never imported."""

import sys

import gymnasium

from jaxrl._base import Json, UsageError, records
from jaxrl.envs.host import pettingzoo
from jaxrl.envs.host.host_env import HostEnv


def without_code(record: Json) -> HostEnv | None:
    """What a stored host env says about itself, though it cannot be opened. None for any other env."""
    return records.decode(record | {"source": None, "options": {}}, {}) if record.get("type") == "host_env" else None


def check_is_registered(env: object, way_out: str) -> None:
    """Refuse a stored env whose module is not imported. In `way_out`, {} stands for the id that would import it."""
    if not isinstance(env, HostEnv) or not isinstance(env.source, str):
        return
    if env.source.startswith(pettingzoo.PREFIX):
        if pettingzoo.is_known(env.source) or env.source.removeprefix(pettingzoo.PREFIX) in sys.modules:
            return
        full_id = env.source
    elif env.source in gymnasium.registry:
        return
    else:
        full_id = f"{env.module or 'MODULE'}:{env.source}"
    raise UsageError(
        f"The env {env.source!r} comes from a module that is not imported, and a stored run never imports one; "
        f"{way_out.format(full_id)}."
    )
