"""PPO (Schulman et al. 2017, arXiv 1707.06347): the one update that all recipes share."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, Params, PyTree, keys
from jaxrl.core import Optimizer, Trained, TrainingParts, UpdateResult, addon, has_own_rate
from jaxrl.distributions import Branches
from jaxrl.experience import RewardScaler, Rollout
from jaxrl.policies import Policy, update_normalizers
from jaxrl.ppo import estimation, preparation, warm_start
from jaxrl.ppo.batch import Batch, shuffled_order
from jaxrl.ppo.objectives import ADDONS, Objective
from jaxrl.ppo.phase import Phase, PhaseState, average, run_phase
from jaxrl.ppo.settings import PPOSettings
from jaxrl.ppo.state import PPOState
from jaxrl.schedules import current


class ParamGroup(NamedTuple):
    """The keys of the parameters that one phase trains, and its optimiser."""

    parts: tuple[str, ...]
    optimizer: Optimizer

    def select(self, params: Params) -> Params:
        return {part: params[part] for part in self.parts if part in params}


class PPO(PPOSettings):
    """The base class of the recipes. A subclass sets `recipe`, and may override `param_groups` and `phases`."""

    def param_groups(self) -> dict[str, ParamGroup]:
        """The parameters that each phase trains. By default one phase trains them all."""
        optimizer = Optimizer(self.learning_rate, self.max_grad_norm, self.recipe.adam_epsilon, self.optimizer)
        return {"policy": ParamGroup(("actor", "action", "critic", "value", ADDONS), optimizer)}

    def phases(self, state: PPOState, batch: Batch, rollout_length: int, key: Array) -> dict[str, Phase]:
        """The phases, in the order in which they run. Reward signals train on the minibatches of the phase "policy"."""
        objective, recipe = self.objective(state), self.recipe
        standardizes = self.normalize_advantages and recipe.standardize_minibatches
        phase = Phase(
            lambda params, minibatch, _: objective.joint_loss(params, minibatch),
            shuffled_order(key, batch.size, self.num_epochs, self.minibatch_size(rollout_length)),
            is_mean=objective.is_mean,
            standardize=recipe.advantage_epsilon if standardizes else None,
            max_kl=self.target_kl,
        )
        return {"policy": phase}

    def objective(self, state: PPOState) -> Objective:
        return Objective(
            policy=self.policy(state),
            policy_loss=self.policy_loss,
            clip_range=current(self.clip_range),
            entropy_coefficient=current(self.entropy_coefficient),
            value_coefficient=current(self.value_coefficient),
            value_clip_range=None if self.value_clip_range is None else current(self.value_clip_range),
            ratio_per_column=self.recipe.ratio_per_column,
            active_streams=self.active_streams(),
            terms=self.loss_terms,
            term_states=state.addons,
        )

    def with_schedules_at(self, state: PPOState, steps: Array) -> Self:
        """This agent with numbers in place of its schedules."""
        return schedules.evaluate(self, steps)

    def final_metrics(self, before: PPOState, after: PPOState, batch: Batch) -> Metrics:
        """Further metrics, once all phases have run."""
        return {}

    def trainable(self, params: Params, addons: dict[str, PyTree]) -> Params:
        """The policy's `params` together with the parameters of the loss terms, which are in their states `addons`."""
        own = {name: addon.params_of(name, addons[name]) for name, x in self.loss_terms.items() if addon.has_params(x)}
        return params | {ADDONS: own} if own else params

    def create_state(self, weight_key: Array, **common: PyTree) -> PPOState:
        model, memory_size, policy = self.model, self.network.of_critic.memory_size, self.first_policy(weight_key)
        scaler = RewardScaler.create(self.num_envs) if self.normalize_rewards else None
        if scaler is not None and isinstance(self.init_from, Policy):
            policy, scaler = warm_start.with_reward_scale(policy, scaler, self.init_from)
        addons = {
            name: keys.unwrap_all(own.init(jax.random.fold_in(weight_key, 100 + index), model, self.num_envs))
            for index, (name, own) in enumerate(sorted(self.addons.items()))
        }
        groups, trainable = schedules.evaluate(self, 0).param_groups(), self.trainable(policy.params, addons)
        has_own_memory = memory_size and not model.shared_critic
        return PPOState(
            **common,
            params=policy.params,
            normalizers=policy.normalizers,
            phases={
                name: PhaseState.create(group.optimizer, group.select(trainable)) for name, group in groups.items()
            },
            reward_scaler=scaler,
            critic_memory=jnp.zeros((self.num_envs, memory_size), jnp.float32) if has_own_memory else None,
            addons=addons,
        )

    def policy(self, state: PPOState) -> Policy:
        scale = 1.0 if state.reward_scaler is None else state.reward_scaler.normalizer.std
        return Policy(
            self.model, state.params, state.normalizers, scale / (self.reward_strength + (self.reward_strength == 0))
        )

    def actor(self, state: PPOState) -> Policy:
        return self.policy(state)

    def training_parts(self, state: PPOState) -> TrainingParts:
        parts, actor = super().training_parts(state), state.phases["policy"]
        trainable = self.trainable(state.params, state.addons)
        groups = {
            name: Trained(group.select(trainable), group.optimizer, state.phases[name].opt_state)
            for name, group in self.param_groups().items()
        }
        return parts._replace(
            model=self.model,
            gradient_steps=int(actor.steps),
            epochs=int(actor.epochs),
            policy_groups=(groups.pop("policy"), *groups.values()),
            addon_states=state.addons,
        )

    def learn(self, state: PPOState, rollout: Rollout, key: Array) -> UpdateResult:
        """Estimate advantages, run the phases, train the reward signals, and update the normalisers."""
        old_policy = self.policy(state)
        rollout = rollout.replace(mask=self.model.allowed(rollout.obs, rollout.mask))
        rollout = preparation.with_log_probs(old_policy, rollout, self.recipe.ratio_per_column)
        normalizers, steps = state.normalizers, state.steps
        if self.normalize_observations:
            normalizers = update_normalizers(normalizers, self.model.observation_space, rollout.obs, rollout.valid)
        if self.recipe.counts_first:
            state, steps = state.replace(normalizers=normalizers), steps.add(rollout.valid.sum())
        agent = self.with_schedules_at(state, steps.as_float())

        state, batch, metrics = agent.estimate(state, rollout)
        if self.loss_terms:
            batch = batch.replace(old_distribution=estimation.distributions(old_policy, rollout))
        before, batch = state, batch.in_sequences(self.steps_per_sequence(len(rollout.valid)))
        phases = agent.phases(state, batch, len(rollout.valid), key)
        for name, phase in phases.items():
            state, by_minibatch = agent.optimize(state, name, phase, batch)
            metrics |= {metric: value for metric, value in average(by_minibatch).items() if metric != "loss"}
        state, signal_metrics = agent.update_signals(state, batch, phases["policy"])
        metrics |= signal_metrics | agent.final_metrics(before, state, batch)
        if not has_own_rate(self.optimizer):
            metrics["learning_rate"] = current(agent.learning_rate)
        if rollout.mask is not None:
            has_choice = Branches(self.model.branches).reduce(jnp.any, rollout.mask, False)
            metrics["empty_masks"] = (~has_choice.all(-1) & rollout.valid).sum()

        watched: dict[str, PyTree] = {name: metrics[name] for name in metrics if name.endswith("/reward")}
        # A bad term spoils the weights, and with them every later minibatch's losses, so terms are named first.
        watched |= {name: metrics[name] for name in sorted(metrics, key=_blame_order) if name.endswith("loss")}
        watched |= {"gradient": metrics["grad_norm"], "weights": state.params, "observation statistics": normalizers}
        return UpdateResult(state.replace(normalizers=normalizers), metrics, watched)

    def estimate(self, state: PPOState, rollout: Rollout) -> tuple[PPOState, Batch, Metrics]:
        """The targets [T, B] of a rollout that has its samples and log-probabilities."""
        return preparation.estimate(self, self.policy(state), state, rollout)

    def optimize(self, state: PPOState, name: str, phase: Phase, batch: Batch) -> tuple[PPOState, Metrics]:
        """Run one phase. The metrics are [epochs, minibatches]."""
        group, params = self.param_groups()[name], self.trainable(state.params, state.addons)
        params, own, metrics = run_phase(
            phase, group.optimizer, params, group.select(params), state.phases[name], batch
        )
        terms = {term: addon.with_params(state.addons[term], new) for term, new in params.pop(ADDONS, {}).items()}
        return state.replace(params=params, phases=state.phases | {name: own}, addons=state.addons | terms), metrics

    def update_signals(self, state: PPOState, batch: Batch, phase: Phase) -> tuple[PPOState, Metrics]:
        """One step of each reward signal on each minibatch of `phase`, even if the policy stopped early."""
        if not self.reward_signals:
            return state, {}

        def step(states: dict[str, PyTree], indices: Array) -> tuple[dict[str, PyTree], Metrics]:
            minibatch, stepped, metrics = batch.take(indices).steps, {}, {"visited": indices[0] >= 0}
            for name, signal in self.reward_signals.items():
                after, own = signal.update(keys.wrap_all(states[name]), self.model, minibatch)
                stepped[name] = keys.unwrap_all(after)
                metrics |= {f"{name}/{metric}": value * metrics["visited"] for metric, value in own.items()}
            if phase.has_gaps:
                stepped = jax.tree.map(lambda *pair: jnp.where(metrics["visited"], *pair), stepped, states)
            return stepped, metrics

        states = {name: state.addons[name] for name in self.reward_signals}
        states, metrics = jax.lax.scan(step, states, phase.order.reshape(-1, phase.order.shape[-1]))
        return state.replace(addons=state.addons | states), average(metrics)


def _blame_order(name: str) -> tuple[bool, bool]:
    return not name.endswith("/loss"), name != "value_loss"
