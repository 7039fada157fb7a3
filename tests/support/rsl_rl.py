"""The real rsl_rl in several releases, which the Makefile installs side by side, and a small env for its runner."""

import contextlib
import importlib
import io
import sys
from pathlib import Path

import torch
from tensordict import TensorDict

ENVS, OBSERVED, PRIVILEGED, ACTIONS = 4, 5, 7, 2


@contextlib.contextmanager
def release(version):
    """Inside, `rsl_rl` is that release. Gives the class of its runner."""
    folder = Path(sys.prefix, "rsl-rl-lib", version)
    assert folder.is_dir(), f"{folder} is missing; run `make test`, which installs it"
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield importlib.import_module("rsl_rl.runners").OnPolicyRunner
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] == "rsl_rl"]:
            del sys.modules[name]


class Env:
    """Observations far from standard, of which one never changes. The critic may have a group of its own."""

    num_envs, num_actions, max_episode_length, device, cfg = ENVS, ACTIONS, 5, "cpu", {}

    def __init__(self, major, privileged):
        self.major, self.privileged, self.episode_length_buf = major, privileged, torch.zeros(ENVS)

    def draw(self):
        obs = {"policy": 3 + torch.randn(ENVS, OBSERVED) * torch.tensor([0, 0.05, 1, 4, 20])}
        return obs | ({"critic": 2 * torch.randn(ENVS, PRIVILEGED) - 1} if self.privileged else {})

    def get_observations(self):
        obs = self.draw()
        return (obs["policy"], {"observations": obs}) if self.major == 2 else TensorDict(obs, [ENVS])

    def step(self, action):
        obs, reward, done = self.get_observations(), -action.square().sum(-1), (torch.rand(ENVS) < 0.2).long()
        return (obs[0], reward, done, obs[1]) if self.major == 2 else (obs, reward, done, {})


class Runner:
    """One interface to the runners of all releases. `options` go to the actor's class as they are."""

    def __init__(self, kind, version, folder, activation="elu", normalize=True, privileged=False, rnn=None, **options):
        self.major = major = int(version[0])
        memory = {} if rnn is None else {"rnn_type": rnn, "rnn_num_layers": 2}
        memory |= {} if rnn is None else {"rnn_hidden_size" if version < "2.3" else "rnn_hidden_dim": 3}
        critic_groups = options.pop("critic_groups", ["critic" if privileged else "policy"])
        config = {"num_steps_per_env": 8, "save_interval": 100, "empirical_normalization": None}
        config["algorithm"] = {"class_name": "PPO", "num_mini_batches": 1, "num_learning_epochs": 1}
        config["obs_groups"] = {"policy" if major == 3 else "actor": ["policy"], "critic": critic_groups}
        if major < 4:
            config["policy"] = {
                "class_name": "ActorCriticRecurrent" if rnn else "ActorCritic",
                "activation": activation,
            }
            config["policy"] |= {"actor_hidden_dims": [6, 4], "critic_hidden_dims": [8], **memory, **options}
            if major == 2:
                config["empirical_normalization"] = normalize
            else:
                config["policy"] |= {"actor_obs_normalization": normalize, "critic_obs_normalization": normalize}
        else:
            shared = {"class_name": "RNNModel" if rnn else "MLPModel", "activation": activation, **memory}
            shared["obs_normalization"] = normalize
            head = {"stochastic": True} if major == 4 else {"distribution_cfg": {"class_name": "GaussianDistribution"}}
            config |= {
                "actor": shared | {"hidden_dims": [6, 4]} | head | options,
                "critic": shared | {"hidden_dims": [8]},
            }
        torch.manual_seed(0)
        self.env = Env(major, privileged)
        self.runner = kind(self.env, config, str(folder) if major < 4 else None)
        self.runner.git_status_repos = []
        algorithm = self.runner.alg
        self.model = algorithm.actor if major >= 4 else getattr(algorithm, "policy", None) or algorithm.actor_critic

    def learn(self):
        self.runner.learn(1)
        return self

    def save(self, path):
        if self.major >= 4:  # Without a log folder, its logger has not chosen a kind.
            self.runner.logger.save_model = lambda *_: None
        self.runner.save(str(path))
        return path

    def episode(self):
        """Three steps from an empty memory: the observations, the actions, σ and the values."""
        act, critic, steps = self.runner.get_inference_policy(), getattr(self.runner.alg, "critic", self.model), []
        with torch.inference_mode():
            for model in (self.model, critic):
                self._forget(model)
            for obs in (self.env.draw() for _ in range(3)):
                given = obs["policy"] if self.major == 2 else TensorDict(obs, [ENVS])
                value = critic(given) if self.major >= 4 else critic.evaluate(self._for_critic(obs, given))
                steps.append(({key: x.numpy() for key, x in obs.items()}, act(given).numpy(), value[:, 0].numpy()))
        return steps

    def first_std(self, obs):
        """σ [ENVS, ACTIONS] at the start of an episode, in releases 3 and later."""
        given = TensorDict({key: torch.tensor(array) for key, array in obs.items()}, [ENVS])
        with torch.inference_mode():
            self._forget(self.model)
            self.model.act(given) if self.major == 3 else self.model(given, stochastic_output=True)
            return (self.model.action_std if self.major == 3 else self.model.output_std).numpy()

    def _forget(self, model):
        model.reset(torch.ones(ENVS)) if self.major == 2 and self._has_state(model) else None
        model.reset() if self.major > 2 else None

    def _has_state(self, model):
        return model.is_recurrent and model.memory_a.hidden_states is not None

    def _for_critic(self, obs, given):
        """As the runner of release 2 feeds it."""
        if self.major == 3:
            return given
        if "critic" not in obs:
            return self.runner.obs_normalizer(given)
        normalizer = getattr(self.runner, "privileged_obs_normalizer", None) or self.runner.critic_obs_normalizer
        return normalizer(obs["critic"])
