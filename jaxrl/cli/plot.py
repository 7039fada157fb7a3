"""`jaxrl plot`."""

from typing import NamedTuple

import jaxrl
from jaxrl.config import paths


class Request(NamedTuple):
    """The command line, as text."""

    runs: tuple[str, ...]
    out: str
    metric: str


def run(request: Request) -> None:
    out = paths.to_write("--out", request.out)
    jaxrl.plot([paths.of("RUN", run) for run in request.runs], out=out, metric=request.metric)
    print(f"Wrote {out}.")
