"""One description of a network, and the flax modules that it builds."""

from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network

__all__ = ["Model", "Network"]
