"""The settings of the recorded `DeterministicContinuousPolicy` and `GaussianPolicy`."""


def squashing_of(case):
    """What the policy does to its draws. The deterministic one has no such setting, and gives None."""
    case.config.ignore("lr", "set_final_bias", because="the weights are recorded, and no optimiser steps them")
    known = {"deterministic": (), "gaussian": ("tanh", "none"), "saturation": ("tanh",)}[case.kind]
    return case.config.one_of("action_squashing", known) if known else None
