"""Running many updates at a time: one run or a group of runs, compiled whole or stepped from Python."""

from jaxrl.training.engines.base import Engine, Status, metric_names
from jaxrl.training.engines.compiled import RUNS, Compiled, Vectorized, run_many, run_updates
from jaxrl.training.engines.groups import Groups
from jaxrl.training.engines.stepped import Stepped
