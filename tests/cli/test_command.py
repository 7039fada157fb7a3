"""The four subcommands, in this process. One tiny agent serves nearly all tests, so that little is compiled."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import jaxrl
from jaxrl import presets, schedules
from jaxrl.cli import train
from jaxrl.core.stepping import state_shapes
from tests.support.command import TINY, call, refusal, succeed

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
FALLING = ["--set", "learning_rate={type: linear, start: 1e-2}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "mes essais é"
    flags = ["--steps", "1e2", "--seed", 3, "--out", folder / "run", "--export", folder / "policy.pt"]
    return folder, succeed("train", "CartPole-v1", *TINY, *FALLING, *flags)


@pytest.fixture
def run(trained):
    return shutil.copytree(trained[0] / "run", Path("run"))


def same(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


def test_train_leaves_a_run_and_a_file_that_acts_as_it_does(trained):
    folder, result = trained
    run, obs = jaxrl.load(folder / "run"), np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    assert run.steps == 128 and result.out.startswith("Trained for 128 steps") and "preset" not in result.err
    assert torch.jit.load(folder / "policy.pt")(torch.tensor(obs)).tolist() == run.policy.act(obs)[0].tolist()
    with (folder / "run" / "metrics.csv").open() as file:
        assert [int(row["steps"]) for row in csv.DictReader(file)] == [32, 64, 96, 128]


def test_train_learns_what_the_library_learns(trained):
    sizes = {"num_envs": 2, "rollout_length": 16, "num_epochs": 1, "num_minibatches": 1}
    network, falling = jaxrl.Network(hidden=(4,)), schedules.Linear(1e-2)
    agent = jaxrl.ppo.standard("CartPole-v1", **sizes, network=network, learning_rate=falling)
    assert same(jaxrl.load(trained[0] / "run").state, jaxrl.train(agent, 100, seed=3, progress=False).state)


def test_resume_needs_only_the_folder_and_equals_the_whole_command(run):
    shutil.copytree(run, "again")
    succeed("train", "--out", run, "--resume", "--steps", 200)
    succeed("train", "CartPole-v1", *TINY, *FALLING, "--seed", 3, "--out", "again", "--resume", "--steps", 200)
    assert jaxrl.load(run).steps == 224 and same(jaxrl.load(run).state, jaxrl.load("again").state)
    assert "Trained for 224 steps" in succeed("train", "--out", run, "--resume").out


def test_a_run_on_a_pettingzoo_env_of_your_own_resumes_if_the_command_names_it(monkeypatch):
    Path("my_team.py").write_text("from tests.maddpg.test_pettingzoo import Scripted as parallel_env")
    monkeypatch.syspath_prepend(Path.cwd())
    agent = jaxrl.maddpg.standard("pettingzoo:my_team", buffer_size=512, network=jaxrl.Network(hidden=(4,)))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state_shapes(agent))  # Nothing is compiled.
    jaxrl.Run(agent, zeros).save("run")
    assert "give it as ENV" in refusal("train", "--out", "run", "--resume")
    assert train.plan(train.Request("pettingzoo:my_team", out="run", resume=True)).agent.buffer_size == 512


def test_a_runs_settings_file_repeats_the_run(run):
    succeed("train", "--config", run / "settings.json", "--out", "again")
    assert same(jaxrl.load(run).state, jaxrl.load("again").state)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["CartPole-v1"], "already holds a run; add --resume"),
        (["--resume", "--set", "gamma=0.5"], "gamma was 0.99 and is now 0.5"),
        (["--resume", "--seed", 4], "seed=3"),
        (["--resume", "--seeds", 2], "holds a single run"),
        (["--resume", "--algo", "maddpg"], "trained with ppo"),
        (["--resume", "Acrobot-v1"], "env was 'cartpole'"),
    ],
)
def test_a_run_is_never_changed_by_other_settings(run, flags, words):
    before = (run / "checkpoint.safetensors").read_bytes()
    assert words in refusal("train", "--out", run, *flags)
    assert (run / "checkpoint.safetensors").read_bytes() == before


def test_a_preset_announces_itself_and_yields_to_the_file_and_the_flags():
    Path("a.yaml").write_text("gamma: 0.5\ngae_lambda: 0.5\nsteps: 7")
    preset, request = presets.find("ppo", "CartPole-v1"), train.Request("CartPole-v1", out="run")
    plan = train.plan(request._replace(config="a.yaml", assignments=("gamma=0.25",)))
    assert plan.notices == ["Using the ppo preset for CartPole-v1; --no-preset turns it off."]
    assert (plan.agent.gamma, plan.agent.gae_lambda, plan.steps) == (0.25, 0.5, 7)
    assert plan.agent.num_envs == preset["num_envs"] != 4
    plain = train.plan(request._replace(no_preset=True))
    assert (plain.notices, plain.agent.num_envs, plain.steps) == ([], 4, 1_000_000)


@pytest.mark.parametrize(("line", "hidden"), [("network:  # hidden: [8]", (5,)), ("network: null", (64, 64))])
def test_an_empty_network_keeps_the_presets_and_null_removes_it(monkeypatch, line, hidden):
    monkeypatch.setattr(presets, "find", lambda *_: {"network": {"hidden": [5]}})
    Path("a.yaml").write_text(line)
    assert train.plan(train.Request("Pendulum-v1", config="a.yaml")).agent.network.hidden == hidden


def test_eval_prints_the_librarys_returns(run):
    report = json.loads(succeed("eval", run, "--episodes", 3, "--seed", 5, "--json").out)
    returns = jaxrl.evaluate(jaxrl.load(run).policy, "CartPole-v1", 3, 5)
    assert (report["env"], report["episodes"], report["returns"]) == ("CartPole-v1", 3, returns.tolist())
    assert report["mean"] == pytest.approx(returns.mean())
    assert f"return {returns.mean():.2f} ±" in succeed("eval", run, "--episodes", 3, "--seed", 5).out
    limited = ["--env", "gymnasium:CartPole-v1", "--set", "env.max_episode_steps=2"]
    assert json.loads(succeed("eval", run, "--episodes", 3, "--json", *limited).out)["returns"] == [2, 2, 2]


def test_an_exported_checkpoint_is_a_source_too(run):
    assert "Wrote a.pth (torch, checkpoint)" in succeed("export", run, "a.pth").out
    flags = ["--env", "gymnasium:CartPole-v1", "--episodes", 3, "--json"]
    assert succeed("eval", "a.pth", *flags).out == succeed("eval", run, *flags).out
    assert "name one with --env" in refusal("eval", "a.pth")
    assert "(torch, onnx)" in succeed("export", "a.pth", "new folder/a.bin", "--format", "onnx").out


def test_a_run_is_a_prior_and_a_start(run):
    settings = ("addons.prior={type: attraction_kl, behaviors: [run], coefficient: 0.5}", "init_from=run")
    agent = train.plan(train.Request("CartPole-v1", assignments=settings)).agent
    policy = jaxrl.load(run).policy
    assert same(agent.addons["prior"].behaviors[0].params, policy.params) and agent.network.hidden == (4,)


def test_eval_records_a_video(run):
    succeed("eval", run, "--env", "gymnasium:CartPole-v1", "--episodes", 1, "--video", "clip.gif")
    with Image.open("clip.gif") as video:
        assert video.n_frames > 4


def test_plot_draws_a_picture(run):
    assert succeed("plot", run, "--out", "curve.png", "--metric", "entropy").out == "Wrote curve.png.\n"
    with Image.open("curve.png") as picture:
        assert picture.format == "PNG" and len(np.unique(picture)) > 2
    assert "did you mean 'entropy'" in refusal("plot", run, "--out", "curve.png", "--metric", "entrpy")


def test_periodic_evaluation_keeps_a_best_policy_and_tensorboard_gets_the_metrics():
    flags = ["--steps", 128, "--out", "run", "--eval-every", 64, "--log-every", 64, "--tensorboard"]
    succeed("train", "CartPole-v1", *TINY, *FALLING, *flags)
    run = jaxrl.load("run")
    assert run.metrics["steps"].tolist() == [64, 128]
    assert b"episode_return" in next(Path("run").rglob("*tfevents*")).read_bytes()
    report = json.loads(succeed("eval", "run", "--best", "--episodes", 3, "--json").out)
    assert report["returns"] == jaxrl.evaluate(run.best_policy, "CartPole-v1", 3).tolist()


@pytest.mark.heavy
def test_seeds_train_resume_score_and_export_one_by_one():
    flags = ["--seed", 5, "--seeds", 2, "--steps", 64, "--out", "sweep", "--export", "policy.pt"]
    assert "Run 1: Trained for 64 steps" in succeed("train", "CartPole-v1", *TINY, *flags).out
    assert sorted(path.name for path in Path().glob("*.pt")) == ["policy-0.pt", "policy-1.pt"]
    succeed("train", "--out", "sweep", "--resume", "--steps", 96)
    sweep = jaxrl.load("sweep")
    assert (sweep.settings, sweep[1].steps) == ([{"seed": 5}, {"seed": 6}], 96)
    reports = [json.loads(line) for line in succeed("eval", "sweep", "--episodes", 3, "--json").out.splitlines()]
    assert [report["run"] for report in reports] == [0, 1]
    assert "Wrote one.pt " in succeed("export", "sweep", "one.pt", "--run", 1).out
    assert "runs 0 to 1" in refusal("eval", "sweep", "--run", 2)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "file"),
    [
        ("gymnasium:Pendulum-v1", "ppo-mushroom", ["env.g=5.0", "batch_size=8"], "agent.msh"),
        ("CueRecall", "ppo-mlagents", ["batch_size=8", "addons.curiosity.type=icm"], "policy.onnx"),
        ("simple_speaker_listener", "gasil", ["batch_size=8", "buffer_size=64"], "team.pt"),
    ],
)
def test_each_algorithm_trains_resumes_scores_and_exports(env, algorithm, settings, file):
    flags = [
        part
        for setting in ["num_envs=2", "rollout_length=8", "network.hidden=[4,4]", *settings]
        for part in ("--set", setting)
    ]
    succeed("train", env, "--algo", algorithm, "--no-preset", *flags, "--steps", 16, "--out", "run")
    assert "Wrote" in succeed("train", "--out", "run", "--resume", "--steps", 32, "--export", file).out
    assert (jaxrl.load("run").agent.algorithm, jaxrl.load("run").steps) == (algorithm, 32)
    assert len(json.loads(succeed("eval", "run", "--episodes", 2, "--json").out)["returns"]) == 2


def test_a_reward_that_is_not_finite_is_a_failure_in_one_line():
    status, _, err = call("train", "CartPole-v1", *TINY, *FALLING, "--set", "env.half_length=0", "--out", "run")
    assert status == 1 and "Traceback" not in err and "last good checkpoint" in err.splitlines()[-1]
    assert jaxrl.load("run").steps == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trian", "No such command 'trian'"),
        ("train", "ENV is missing"),
        ("train CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --stpes 5", "--steps"),
        ("train CartPole-v1 --algo pppo", "did you mean 'ppo'"),
        ("train CartPole-v1 --steps -5", "steps=-5"),
        ("train CartPole-v1 --steps many", "steps='many'"),
        ("train CartPole-v1 --seed -1", "seed=-1"),
        ("train CartPole-v1 --seeds 0", "seeds=0"),
        ("train CartPole-v1 --eval-every 0", "eval_every=0"),
        ("train CartPole-v1 --checkpoint-seconds soon", "checkpoint_seconds='soon'"),
        ("train CartPole-v1 --set gamma", "NAME=VALUE"),
        ("train CartPole-v1 --set gama=0.9", "did you mean 'gamma'"),
        ("train CartPole-v1 --set gamma=2", "at most 1"),
        ("train CartPole-v1 --set gamma=0.9 --set gamma=0.8", "given twice"),
        ("train CartPole-v1 --set num_envs=-4", "num_envs=-4 must be a whole number of at least 1"),
        ("train CartPole-v1 --set num_minibatches=7", "does not divide"),
        ("train CartPole-v1 --set network.hidden=[4", "--set network.hidden"),
        ("train CartPole-v1 --set optimizer=adam", "optimizer"),
        ("train CartPole-v1 --config absent.yaml", "absent.yaml: It cannot be read"),
        ("train CartPole-v1 --config a.yaml --config b.yaml", "--config is given 2 times"),
        ("train CartPole-v1 --out ~no_such_user/run", "names no home folder"),
        ("train FrozenLake-v1 --set env.map_name=5x5", "does not take the options"),
        ("train CartPole-v1 --behavior A", "--config"),
        ("train CartPole-v1 --resume", "--out"),
        ("train CartPole-v1 --tensorboard", "--out"),
        ("train --resume --out absent", "no run in absent"),
        ("train CartPole-v1 --out file/run", "file is not a folder"),
        ("train CartPole-v1 --out new --export policy.txt", "policy.txt"),
        ("train CartPole-v1 --out new --export run", "is a folder"),
        ("train CartPole-v1 --out a.pt/new --export a.pt", "also the folder"),
        ("train gymnasium:CartPole-v1 --set env.colour=red", "colour"),
        ("train DeepSea --set env.layout_seed=1e99", "past the limit"),
        ("train simple_spread --algo maddpg --set env.num_agents=1e6", "limit of 64"),
        ("train absent_module:Env-v0", "absent_module"),
        ("train simple_spread", "use maddpg"),
        ("eval absent", "absent does not exist"),
        ("eval .", "no run in"),
        ("eval file --env CartPole-v1", "file"),
        ("eval run --episodes 0", "episodes=0"),
        ("eval run --env Pendulum-v1", "observation"),
        ("eval run --set env=Acrobot-v1", "with --env"),
        ("eval run --run 0", "no sweep"),
        ("eval run --best", "--eval-every"),
        ("eval run --video clip.txt", "video format 'txt'"),
        ("export run", "FILE"),
        ("export run a.pt --target unity", "Unknown target 'unity'"),
        ("export run a.pt --target policies", "cannot hold discrete actions"),
        ("export run a.pt --format zip", "zip"),
        ("export run a.pt --set activation=relu", "leave out activation"),
        ("export file file", "is the source"),
        ("export run run/checkpoint.safetensors --format onnx", "file of the run"),
        ("plot run", "--out"),
        ("plot absent --out a.png", "absent"),
        ("plot run --out a.txt", "picture format 'txt'"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_writes_nothing(run, line, words):
    Path("file").write_text("Not a checkpoint.")
    assert words in refusal(*line.split())
    assert sorted(path.name for path in Path().iterdir()) == ["file", "run"]


def test_text_with_line_ends_or_escapes_stays_on_its_line():
    assert "\x1b" not in refusal("eval", "a\nb\x1b[2J" + "c" * 2000)


def test_help_and_the_version_do_not_wait_for_jax():
    program = "from jaxrl.cli import *; import sys; main(['train', '-h']); main(['--version'])"
    program += "; print('jax' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=Path(jaxrl.__file__).parents[1])
    assert "--resume" in out and out.endswith(f"jaxrl {jaxrl.__version__}\nFalse\n")
