"""`jaxrl unity`."""

import traceback
from typing import Any

from jaxrl.config.scalars import Scalar
from jaxrl.unity import train

Request = dict


def run(request: dict[str, Any]) -> None:
    """A flag that was not given is None or false, and leaves its setting to the trainer file."""
    config = request.pop("trainer_file")
    given = {name: x for name, x in request.items() if x not in (None, False)}
    flags: dict[str, Any] = {name: Scalar(x) if isinstance(x, str) else x for name, x in given.items()}
    try:
        train(config, **flags)
    except Exception:
        if request["debug"]:
            traceback.print_exc()
        raise
