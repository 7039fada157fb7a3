"""One description of a network, and the flax modules that it builds."""

from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.networks.q_network import QNetwork
from jaxrl.networks.spec import Network
