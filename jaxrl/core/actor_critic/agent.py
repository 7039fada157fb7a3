"""The state, the replay and the minibatches of SAC and TD3."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, PyTree, UsageError, checks, keys, records, trees
from jaxrl._base.counter import Counter
from jaxrl.backend import sharding
from jaxrl.core.actor_critic import warm_start
from jaxrl.core.actor_critic.batch import Batch
from jaxrl.core.actor_critic.exploration import Explorer
from jaxrl.core.actor_critic.q_ensemble import QEnsemble
from jaxrl.core.actor_critic.settings import ActorCriticSettings
from jaxrl.core.actor_critic.step import term_params
from jaxrl.core.addon import LossTerm
from jaxrl.core.off_policy import OffPolicyState
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.train_state import TrainState, TrainStates
from jaxrl.core.training_parts import TrainingParts
from jaxrl.experience import Minibatch, Replay, RewardScaler, Rollout, carried_over, sequences
from jaxrl.experience import rollout as rollouts
from jaxrl.losses import masked_mean
from jaxrl.policies import Policy, QFunction, update_normalizers
from jaxrl.spaces import encoding


class ActorCritic(ActorCriticSettings):
    """One agent that learns from replay. An algorithm adds `rhythm`, `draw_round`, and its losses in `train_round`."""

    @property
    def inherited(self) -> QFunction | None:
        """The critics of `init_from`, if it has any."""
        return self.init_from.q_function if isinstance(self.init_from, Policy) else None

    @property
    def inherited_factor(self) -> Array:
        """The factor that converts the values of the `inherited` critics to this run's units."""
        assert isinstance(self.init_from, Policy)
        scale = jnp.asarray(self.init_from.value_scale, jnp.float32)
        return self.reward_strength * (jnp.ones_like(scale) if self.normalize_rewards else scale)

    def first_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        actor_key, critic_key, *addon_keys = (jax.random.fold_in(weight_key, k) for k in range(2 + len(self.addons)))
        policy, critics = self.first_policy(actor_key), self.q_ensemble
        critic = TrainState.create(critics.init(critic_key), self.critic_optimizer)
        scaler = RewardScaler.create(self.num_envs) if self.normalize_rewards else None
        if isinstance(source := self.init_from, Policy) and source.q_function is not None:
            trained = source.q_function.params, source.q_function.target
            params, target = (warm_start.critics_from(critic.params, x, self.inherited_factor) for x in trained)
            critic = critic.replace(params=params, target=target)
            scaler = scaler and scaler.continuing(jnp.asarray(source.value_scale, jnp.float32), source.normalizers)
        pairs = zip(sorted(self.addons.items()), addon_keys, strict=True)
        addons = {name: addon.init(key, self.model, self.num_envs) for (name, addon), key in pairs}
        trained_terms = term_params(self.loss_terms, addons)
        learners = TrainStates(
            (TrainState.without_target(policy.params, self.actor_optimizer).replace(normalizers=policy.normalizers),),
            (critic,),
            addons=keys.unwrap_all(addons),
            term_optimizer=self.actor_optimizer.init(trained_terms) if trained_terms else None,
        )
        return OffPolicyState(
            **common,
            learners=learners,
            replay=Replay.create(jax.eval_shape(self._blank_row), self.sequences_in(self.buffer_size)),
            backlog=jnp.zeros((), jnp.int32),
            rounds=Counter.of(0),
            report={},
            reward_scaler=scaler,
            critic_memory=_memory(self.num_envs, size=critics.memory_size),
        )

    def policy(self, state: OffPolicyState) -> Policy:
        (actor,), (critic,), temperature = state.learners.actors, state.learners.critics, state.learners.temperature
        log_temperature = None if temperature is None else temperature.params
        q_function = QFunction(critic.params, critic.target, log_temperature, actor.target)
        scale = 1.0 if state.reward_scaler is None else state.reward_scaler.normalizer.std
        strength = jnp.where(self.reward_strength == 0, 1.0, self.reward_strength)
        return Policy(self.model, actor.params, actor.normalizers, jnp.float32(scale / strength), q_function)

    def actor(self, state: OffPolicyState) -> Explorer:
        is_random = state.replay.size < (self.sequences_in(self.learning_starts) if self.init_from is None else 0)
        return Explorer(state.learners.policies(self.models)[0], is_random)

    def training_parts(self, state: OffPolicyState) -> TrainingParts:
        (actor,), (critic,), temperature = state.learners.actors, state.learners.critics, state.learners.temperature
        return TrainingParts(
            records.fields(self),
            steps=int(state.steps),
            updates=int(state.updates),
            gradient_steps=int(state.rounds) * self.rhythm[0] // self.update_period,
            actors=(actor.trained_by(self.actor_optimizer),),
            q_ensemble=critic.trained_by(self.critic_optimizer),
            temperature=None if temperature is None else temperature.trained_by(self.critic_optimizer),
            addon_states=keys.wrap_all(state.learners.addons),
        )

    def store(self, state: OffPolicyState, rollout: Rollout) -> OffPolicyState:
        """`state` with `rollout` [T, B, ...] in replay and in the statistics."""
        # Each device keeps the whole buffer, so that a sample needs no communication.
        rollout, (actor,) = sharding.replicate(self._with_stored_fields(rollout)), state.learners.actors
        if self.normalize_observations:
            normalizers = update_normalizers(
                actor.normalizers, self.model.observation_space, rollout.obs, rollout.valid
            )
            state = state.replace(learners=state.learners._replace(actors=(actor.replace(normalizers=normalizers),)))
        if state.reward_scaler is not None:
            state = state.replace(reward_scaler=state.reward_scaler.update(rollout, schedules.current(self.gamma)))
        memories = None
        if state.critic_memory is not None and rollout.critic_memory is not None:
            memories = rollout.critic_memory
            checks.shape("rollout.critic_memory", memories, (len(rollout.valid), *state.critic_memory.shape))
        elif state.critic_memory is not None:
            # The critics do not run while the envs step, so their memory catches up here.
            start, features = carried_over(rollout, state.critic_memory), self.policy(state).features(rollout.obs)
            params = state.learners.critics[0].params
            after = self.q_ensemble.embed(params, features, start, rollout.ended, rollout.valid)[1]
            memories = jnp.concatenate([start[None], trees.zero_rows(rollout.ended, after)])
            state, memories = state.replace(critic_memory=memories[-1]), memories[:-1]
        rows = sequences.cut(rollout, memories, self.steps_per_sequence)
        return state.replace(replay=sharding.replicate(state.replay.add(rows, rows.steps.valid.any(1))))

    def draw_minibatch(self, state: OffPolicyState, key_pair: Array, *copies: int) -> tuple[Array, Array]:
        """The indices [n] of a minibatch in replay, and standard normal noise [*copies, L, n, C] for its actions."""
        count, size = self.rows_per_gradient_step(), self.model.continuous_size
        noise = jax.random.normal(key_pair[1], (*copies, self.steps_per_sequence, count, size), jnp.float32)
        return state.replay.draw_places(key_pair[0], count), noise

    def batch_at(
        self, state: OffPolicyState, learners: TrainStates, places: Array
    ) -> tuple[Batch, TrainStates, Metrics]:
        """Return the minibatch at `places` [n], `learners` after the reward signals have trained on it, and metrics."""
        rows = sharding.split(state.replay.take(places))
        model, policy, steps = self.model, learners.policies(self.models)[0], sequences.time_first(rows.steps)
        masks = {
            "mask": model.allowed(steps.obs, steps.mask),
            "next_mask": model.allowed(steps.next_obs, steps.next_mask),
        }
        steps = Minibatch(**records.fields(steps)).replace(sample=model.to_sample(steps.action), **masks)
        scaler, states = state.reward_scaler, keys.wrap_all(learners.addons)
        metrics: Metrics = {}
        rewards = [self.reward_strength * (steps.reward if scaler is None else scaler(steps.reward))]
        discounts = [jnp.where(steps.terminated, 0.0, schedules.current(self.gamma))]
        for name, signal in self.reward_signals.items():
            rewards.append(signal.strength * signal.reward(states[name], model, steps))
            checks.shape(f"The reward of {name!r}", rewards[-1], steps.valid.shape)
            discounts.append(jnp.where(steps.terminated & (not signal.ignore_done), 0.0, signal.gamma))
            states[name], own = signal.update(states[name], model, steps)
            own = {"reward": masked_mean(rewards[-1], steps.valid), **own}
            metrics |= {f"{name}/{metric}": jnp.asarray(value, jnp.float32) for metric, value in own.items()}
        continuous, discrete = encoding.encode_action(model.action_space, steps.action, 1.0)
        batch = Batch(
            steps,
            policy.features(steps.obs),
            policy.features(steps.next_obs),
            continuous,
            encoding.one_hot(discrete, model.branches) if model.branches else None,
            jnp.stack(rewards, axis=-1),
            jnp.stack(discounts, axis=-1),
            rows.memory,
            rows.critic_memory,
        )
        return batch, learners._replace(addons=keys.unwrap_all(states)), metrics

    def step_parts(self) -> tuple[QEnsemble, Optimizer, Optimizer, dict[str, LossTerm], Array]:
        """The fields of a `MinibatchStep`."""
        active = jnp.array([1.0, *(signal.strength for signal in self.reward_signals.values())]) != 0
        return self.q_ensemble, self.actor_optimizer, self.critic_optimizer, self.loss_terms, active

    def _with_stored_fields(self, rollout: Rollout) -> Rollout:
        """`rollout` with exactly the optional fields that replay stores."""
        shape, size = rollout.valid.shape, self.network.memory_size
        if size:
            if rollout.memory is None:
                raise UsageError("This policy has memory; fill rollout.memory [T, B, M] with what `act` was given.")
            checks.shape("rollout.memory", rollout.memory, (*shape, size))
        if (rollout.mask is None) != (rollout.next_mask is None):
            raise UsageError(f"{self.title} needs both rollout.mask and rollout.next_mask; give both or neither.")
        if rollout.mask is not None and not self.env_spec.masked:
            raise UsageError(
                f"{self.env_spec.name} gives no action mask, so replay has no room for rollout.mask; give the env "
                "a mask, or put the mask into the observation."
            )
        if rollout.mask is None and self.env_spec.masked:
            allowed = jnp.ones((*shape, sum(self.model.branches)), bool)
            rollout = rollout.replace(mask=allowed, next_mask=allowed)
        return rollout.replace(memory=rollout.memory if size else None)

    def _blank_row(self) -> sequences.Sequences:
        shape = self.steps_per_sequence, 1
        rollout = rollouts.blank(self.env_spec, shape)
        rollout = rollout.replace(valid=rollout.terminated, memory=_memory(*shape, size=self.network.memory_size))
        memory = _memory(*shape, size=self.q_ensemble.memory_size)
        return trees.take(sequences.cut(self._with_stored_fields(rollout), memory, shape[0]), 0)


def _memory(*batch: int, size: int) -> Array | None:
    return jnp.zeros((*batch, size), jnp.float32) if size else None
