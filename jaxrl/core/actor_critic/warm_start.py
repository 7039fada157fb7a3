"""Starting the critics from those of a trained policy."""

import jax

from jaxrl._base import Params, Scalar
from jaxrl.networks import EXTRINSIC


def critics_from(fresh: Params, source: Params, factor: Scalar) -> Params:
    """The weights of `source`, with its values for the env's reward multiplied by `factor`.

    Parts that `source` lacks, such as a further Q-network or reward stream, keep their `fresh` weights.
    """

    def of_network(name: str) -> Params:
        values = {stream: source[name]["values"].get(stream, new) for stream, new in fresh[name]["values"].items()}
        values[EXTRINSIC] = jax.tree.map(lambda array: factor * array, values[EXTRINSIC])
        return {"body": source[name]["body"], "values": values}

    shared = (name for name in fresh if name in source and name != "encoder")
    return fresh | {"encoder": source["encoder"]} | {name: of_network(name) for name in shared}
