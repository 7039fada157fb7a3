"""Experience: the rollout, the sources that collect it, and replay."""

from jaxrl.experience.best_episodes import BestEpisodes
from jaxrl.experience.episodes import EpisodeTotals
from jaxrl.experience.next_values import Critic, NextValues
from jaxrl.experience.replay import Replay
from jaxrl.experience.reward_scaler import RewardScaler
from jaxrl.experience.rollout import Minibatch, Rollout, carried_over
from jaxrl.experience.source import Actor, Collector, Scores, Source, Trial
from jaxrl.experience.sources import source_of
from jaxrl.experience.transitions import Transitions
