"""What SAC and TD3 share: one actor, an ensemble of Q-networks, and replay with masks, memory and add-ons."""

from jaxrl.core.actor_critic.agent import ActorCritic
from jaxrl.core.actor_critic.batch import Batch
from jaxrl.core.actor_critic.q_ensemble import QEnsemble
from jaxrl.core.actor_critic.step import MinibatchStep
