"""Using a policy with an env that it was not trained on, or whose spaces its file did not record."""

import dataclasses
import math

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.networks import Model
from jaxrl.policies.policy import Policy
from jaxrl.spaces import Box, Leaf, Space, encoding, images


def fit_to_spaces(policy: object, observation_space: Space, action_space: Space, name: str) -> Policy:
    """`policy` with the given spaces in place of its own, if its network fits them. `name` is for the error.

    An imported policy knows its sizes but rarely its bounds or dtypes. So an unbounded vector stands for any
    observation with as many features, and actions take the env's bounds if they have none, or if they are [−1, 1]
    and the network stretches its outputs over the bounds. An actor without a critic ignores further keys of a Dict.
    An image may come in another layout than the policy's own.
    """
    if not isinstance(policy, Policy):
        raise UsageError(
            f"{name} is a {type(policy).__name__}; pass one agent's Policy, such as run.policy. For another library's "
            "agent, save it there and read the file with export.load."
        )
    observation_space = images.laid_out(observation_space, policy.model.network.image_layout)
    policy = _ignoring_other_keys(policy, observation_space)
    model = policy.model

    def mismatch(kind: str, own: Space, wanted: Space) -> UsageError:
        return UsageError(
            f"The {kind} space of {name} is {spaces.describe(own)}, which does not match the env's "
            f"{spaces.describe(wanted)}; use a policy that was trained on these spaces."
        )

    if not _observes(model.observation_space, observation_space):
        layouts = _other_layouts(model.observation_space, observation_space)
        if not _observes(model.observation_space, images.laid_out(observation_space, layouts)):
            raise mismatch("observation", model.observation_space, observation_space)
        network = dataclasses.replace(model.network, image_layout=layouts)
        model = dataclasses.replace(model, observation_space=observation_space, network=network)
    if not _acts(model.action_space, action_space, stretches=model.network.output_range is not None):
        raise mismatch("action", model.action_space, action_space)
    model = dataclasses.replace(model, observation_space=observation_space, action_space=action_space)
    return policy.replace(model=model)


def without_noise(policy: Policy) -> Policy:
    """The deterministic actor of `policy`, without its σ and without a state-value critic."""
    network = dataclasses.replace(policy.model.network, std="none")
    head = {name: layer for name, layer in policy.params["action"].items() if name != "log_std"}
    model = dataclasses.replace(policy.model, network=network, streams=())
    return policy.replace(model=model, params={"actor": policy.params["actor"], "action": head})


def _ignoring_other_keys(policy: Policy, wanted: Space) -> Policy:
    """An exported actor has lost the entries that only its critic saw, and the env still gives them."""
    model, own = policy.model, policy.model.observation_space
    if model.streams or not isinstance(own, spaces.Dict) or not isinstance(wanted, spaces.Dict):
        return policy
    others = tuple(key for key in wanted.keys if key not in own.keys)
    if not others or own.keys != tuple(key for key in wanted.keys if key in own.keys):
        return policy
    space = spaces.Dict(wanted.keys, tuple((wanted if key in others else own)[key] for key in wanted.keys))
    network = dataclasses.replace(model.network, critic_only=(*model.critic_only, *others), shared_critic=None)
    blank = spaces.join(space, [None] * len(spaces.leaves(space)))
    normalizers = spaces.split(space, blank | spaces.join(own, policy.normalizers))
    return Policy(Model(space, model.action_space, network, ()), policy.params, tuple(normalizers))


def _other_layouts(own: Space, wanted: Space) -> images.Layouts:
    """The likeliest layouts of the env's Boxes. One that has the policy's own shape keeps the policy's layout."""
    mine = images.candidates(own)
    layouts = {
        path: mine[path].axes if path in mine and mine[path].shape == box.shape else images.guess(box).layout
        for path, box in images.candidates(wanted).items()
    }
    return images.checked("image_layout", layouts)


def _observes(own: Space, wanted: Space) -> bool:
    def fits(mine: Leaf, theirs: Leaf) -> bool:
        if encoding.feature_shape(mine) != encoding.feature_shape(theirs):
            return False
        if not isinstance(mine, Box):
            return isinstance(theirs, spaces.Discrete) and (mine.sizes, mine.start) == (theirs.sizes, theirs.start)
        if (mine.low, mine.high) == ((-math.inf,), (math.inf,)):
            return True
        if not isinstance(theirs, Box) or (mine.shape != theirs.shape and not mine.is_image):
            return False
        # Pixels are divided by 255, so they can stand in only for numbers that go no higher than 1.
        return mine.is_pixels == theirs.is_pixels or max((theirs if mine.is_pixels else mine).high) <= 1

    mine, theirs = spaces.leaves(own), spaces.leaves(wanted)
    return _keys_agree(own, wanted) and len(mine) == len(theirs) and all(map(fits, mine, theirs))


def _acts(own: Space, wanted: Space, stretches: bool) -> bool:
    if (spaces.continuous_size(own), spaces.branches(own)) != (spaces.continuous_size(wanted), spaces.branches(wanted)):
        return False
    mine, theirs = encoding.action_scaling(own, None), encoding.action_scaling(wanted, None)
    same = (mine.low == theirs.low) & (mine.high == theirs.high)
    relative = stretches & (mine.low == -1) & (mine.high == 1)
    return _keys_agree(own, wanted) and bool((same | relative | ~encoding.is_bounded(mine.low, mine.high)).all())


def _keys_agree(own: Space, wanted: Space) -> bool:
    """Parts are matched by position, so wherever both spaces name them, the names must be in the same order."""
    if isinstance(own, Leaf) or isinstance(wanted, Leaf):
        return True
    if isinstance(own, spaces.Dict) and isinstance(wanted, spaces.Dict) and own.keys != wanted.keys:
        return False
    return len(own.parts) != len(wanted.parts) or all(map(_keys_agree, own.parts, wanted.parts))
