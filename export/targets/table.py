"""The targets by name."""

from .base import Target
from .plain.target import Plain

TARGETS: dict[str, Target] = {
    "torch": Plain(),
}
