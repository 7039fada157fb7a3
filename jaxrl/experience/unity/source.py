"""A Unity game with one behaviour as a source of experience: each column of a rollout follows one agent's episode."""

import dataclasses
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from jaxrl._base import UsageError, keys
from jaxrl.envs.unity.env import UnityEnv, only_behavior
from jaxrl.envs.unity.steps import Step
from jaxrl.experience.next_values import Critic
from jaxrl.experience.rollout import Rollout
from jaxrl.experience.source import Actor, Collector, Scores, Source, Trial
from jaxrl.experience.unity.player import Player, Row
from jaxrl.experience.unity.trajectories import Episode, as_rollout
from jaxrl.policies import AnyPolicy, Policy


@dataclasses.dataclass
class _Collecting:
    """What goes on from one rollout to the next. `columns` has the agent that each follows, or None."""

    player: Player
    steps: Iterator[tuple[Step, list[Row]]]
    columns: list[int | None]


class UnitySource(Source[UnityEnv]):
    is_traceable = False

    @property
    def fixed_num_envs(self) -> int:
        return self.env.num_agents

    def collect(
        self, actor: Actor, collector: Collector, shape: tuple[int, int], critic: Critic | None = None
    ) -> tuple[Collector, Rollout]:
        """Play until some column is full. A game cannot be rewound, so any state but the latest one resets it."""
        if isinstance(collector.key, jax.core.Tracer):
            raise UsageError(f"{self.spec.name} runs in Unity and cannot be stepped under jit; leave the jit out.")
        key, (length, width) = np.asarray(collector.key), shape
        if (going := self.env.progress.pop(key.tobytes().hex(), None)) is None:
            player = Player(self.spec, int(key[0]) << 32 | int(key[1]))
            going = _Collecting(player, self._played(player), [None] * width)
        going.player.use(actor)
        columns: list[list[Row]] = [[] for _ in range(width)]
        restarted = np.zeros(width, bool)
        while max(map(len, columns)) < length:
            step, rows = next(going.steps)
            if step.is_reset:
                going.columns = [None] * width
                restarted |= [not column for column in columns]
                for column in filter(None, columns):
                    column[-1] = column[-1]._replace(truncated=not column[-1].terminated)
            self._deal(rows, going.columns, columns)
        next_key, _ = keys.advance(collector.key)
        self.env.progress[np.asarray(next_key).tobytes().hex()] = going
        return collector.replace(key=next_key), as_rollout(self.spec, columns, length).replace(restarted=restarted)

    def evaluate(self, policy: AnyPolicy, trial: Trial) -> Scores:
        """The episodes that start first after a reset. Those that end first would be the short ones."""
        assert isinstance(policy, Policy)
        episodes: list[Episode] = []
        running: dict[int, int] = {}  # The place in `episodes` of each agent that is playing one of them.
        ended: set[int] = set()
        player = Player(self.spec, trial.seed)
        player.use(policy, deterministic=not trial.sample)
        for step, rows in self._played(player):
            if step.is_reset:  # A build has crashed, so start again.
                episodes, running, ended = [], {}, set()
            for row in rows:
                if row.is_first and len(episodes) < trial.episodes:
                    running[row.agent] = len(episodes)
                    episodes.append(Episode())
                if (index := running.get(row.agent)) is not None:
                    episodes[index].add(row)
                    ended |= {index} if row.ended else set()
                    if row.ended or episodes[index].length >= trial.max_steps:
                        del running[row.agent]
            is_useless = trial.must_end and len(ended) + len(running) < len(episodes)
            if is_useless or (len(episodes) == trial.episodes and not running):
                break
        returns = np.array([[episode.reward + (episode.group_reward or 0.0)] for episode in episodes])
        return Scores(returns, np.isin(np.arange(len(episodes)), list(ended)))

    def _played(self, player: Player) -> Iterator[tuple[Step, list[Row]]]:
        """Each step of the game from a reset on, with the rows that it completes."""
        game, name = self.env.game, self.spec.name
        assert game is not None
        self.env.progress.clear()
        step = game.reset()
        while True:
            only_behavior(game)
            yield step, player.observe(step)
            step = game.step({name: player.act(step.decisions[name])} if name in step.decisions else {})

    def _deal(self, rows: list[Row], followed: list[int | None], columns: list[list[Row]]) -> None:
        """Add one step's `rows` to the `columns`. An episode takes a free one, and frees it once the step is over."""
        places = {agent: index for index, agent in enumerate(followed) if agent is not None}
        free = [index for index, agent in enumerate(followed) if agent is None]
        for row in rows:
            if row.is_first and free:
                places[row.agent] = min(free, key=lambda index: len(columns[index]))
                free.remove(places[row.agent])
            elif row.is_first:
                warnings.warn(
                    f"{self.spec.name} has more than {len(columns)} agents at once, so some episodes are played but "
                    "not learned from; give unity.connect a larger num_agents.",
                    stacklevel=2,
                )
            if (index := places.get(row.agent)) is not None:
                columns[index].append(row)
                followed[index] = None if row.ended else row.agent
