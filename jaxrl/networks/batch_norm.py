"""Batch norm on a network's input. Its learned scale and shift belong to the body."""

from collections.abc import Sequence

import jax

from jaxrl.networks.spec import BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM
from jaxrl.normalizer import Normalizer
from jaxrl.spaces.encoding import Features


def standardize(features: Features) -> Features:
    """Each part [B, D] by the mean and the biased variance of its batch. Gradients flow through both."""
    return tuple(
        (part - part.mean(0, keepdims=True)) * jax.lax.rsqrt(part.var(0, keepdims=True) + BATCH_NORM_EPSILON)
        for part in features
    )


def track_statistics(normalizers: Sequence[Normalizer], features: Features) -> tuple[Normalizer, ...]:
    """Batch norm's running statistics, moved towards the mean and the unbiased variance of `features` [B, D]."""
    return tuple(
        old.replace(
            mean=old.mean + BATCH_NORM_MOMENTUM * (part.mean(0) - old.mean),
            variance=old.variance + BATCH_NORM_MOMENTUM * (part.var(0, ddof=1) - old.variance),
            count=old.count.add(1),
        )
        for old, part in zip(normalizers, features, strict=True)
    )
