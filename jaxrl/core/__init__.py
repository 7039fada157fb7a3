"""What algorithms share: the agent, its builder, the optimiser, add-ons and the off-policy base."""

from jaxrl.core.addon import LossTerm, RewardSignal
from jaxrl.core.agent import MOST_EPOCHS, MOST_ROWS, Agent, State, UpdateResult, static
from jaxrl.core.builders import builder
from jaxrl.core.faults import Fault
from jaxrl.core.off_policy import OffPolicy, OffPolicyState
from jaxrl.core.optimizer import CustomOptimizer, Optimizer, checked_optimizer, has_own_rate
from jaxrl.core.train_state import TrainState, TrainStates
from jaxrl.core.training_parts import Trained, TrainingParts
