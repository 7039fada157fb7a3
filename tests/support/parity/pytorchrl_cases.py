"""The settings of PyTorchRL's recordings in our terms."""

HEADS = {
    "categorical": {},
    "gaussian": {"std": "free", "squash": False},
    "squashed": {"std": "state", "squash": True},
    "deterministic": {"std": "none", "squash": True},
}
"""The fields of `Network` that make each head."""
_ACTIVATIONS = {
    "relu": "relu",
    "tanh": "tanh",
    "elu": "elu",
    "gelu": "gelu",
    "silu": "swish",
    "leakyrelu": "leaky_relu",
}


def activation_of(case):
    name = case.config.get("activation", "ReLU")
    assert name.lower() in _ACTIVATIONS, f"config.activation is {name!r}"
    return _ACTIVATIONS[name.lower()]


def check_network(case, model):
    """The network was found from the weights, so it must be what the case says."""
    config, network = case.config, model.network
    head = config.one_of("head", HEADS)
    assert bool(model.branches) == (head == "categorical"), "config.head"
    assert {name: getattr(network, name) for name in HEADS[head]} == HEADS[head], "config.head"
    config.require(obs_dim=model.observation_space.size, act_dim=model.continuous_size or sum(model.branches))
    if network.hidden:
        config.require(hidden_sizes=network.hidden[:-1], output_size=network.hidden[-1])
    config.require(layer_norm=network.layer_norm)
    # An exported actor has one form of MLP and no memory.
    config.require(dropout=0.0, final_activation=True, recurrent_net=None)
    config.ignore("noise", because="no recorded action is drawn with noise")
