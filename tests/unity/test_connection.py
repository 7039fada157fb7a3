"""What `Game` reads from a game and tells it. The builds run in this process, and their own log is the reference."""

import dataclasses
import struct
import uuid

import numpy as np
import pytest

from examples.unity import stand_in
from jaxrl import spaces
from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import demo, messages, side_channels
from jaxrl.envs.unity.game import GameClosed
from jaxrl.envs.unity.options import Engine, GameOptions
from jaxrl.envs.unity.steps import Actions, Sampler
from jaxrl.spaces import Box
from tests.support.unity_game import LocalGame, behavior, events, random_actions, record


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def local(*flags, **options):
    return LocalGame(GameOptions(**options), *flags)


def play(game, count):
    steps, rng = [game.reset()], np.random.default_rng(0)
    for _ in range(count):
        steps.append(game.step(random_actions(game, steps[-1], rng)))
    return steps


def test_each_report_arrives_and_each_action_reaches_its_own_agent_in_any_build_and_team(log):
    staggered = {"period": 3, "vanish": 0.1, "episode": [2, 5]}
    hybrid = behavior("A", obs=["3", "2"], continuous=2, branches=[3, 2], masks=True, teams=[0, 1], **staggered)
    rng, reported, acted = np.random.default_rng(0), [], []
    with local(hybrid, behavior("B", continuous=1, **staggered), "--log", log, num_envs=3) as game:
        step = game.reset()
        log.unlink()
        for _ in range(25):
            actions = random_actions(game, step, rng)
            for name, reports in step.decisions.items():
                acted += zip(reports.agents, *(part.tolist() for part in actions[name]), strict=True)
            step = game.step(actions)
            for done, batches in ((True, step.endings), (False, step.decisions)):
                for name, each in batches.items():
                    for row, agent in enumerate(each.agents):
                        obs = [leaf[row].tolist() for leaf in each.obs]
                        reported.append((agent, name, done, obs, each.reward[row], each.interrupted[row]))

    def number(event):
        return 3 * event["id"] + event["port"] - 5005

    expected = [
        (number(e), e["brain"][0], e["done"], e["obs"], np.float32(e["reward"]), e["interrupted"])
        for e in events(log, "report")
    ]
    assert sorted(reported) == sorted(expected)
    assert {(row[2], row[5]) for row in reported} == {(False, False), (True, False), (True, True)}
    assert sorted(acted) == sorted((number(e), e["continuous"], e["discrete"]) for e in events(log, "action"))


def test_the_spaces_and_a_behaviour_that_appears_late():
    first = behavior("A", obs=["3", "png-hwc:6x4x1", "chw:2x6x4"], continuous=2, branches=[3, 2], group=True)
    with local(first, behavior("B", continuous=1, late=2)) as game:
        steps = play(game, 1)
        assert list(game.behaviors) == ["A"] and [step.is_reset for step in steps] == [True, False]
        late = game.step(random_actions(game, steps[-1], np.random.default_rng(0))).decisions
    images = Box((6, 4, 1), low=(0,), high=(1,), layout="hwc"), Box((2, 6, 4), layout="chw")
    assert spaces.leaves(game.behaviors["A"].observation_space) == (Box((3,)), *images)
    assert spaces.leaves(game.behaviors["A"].action_space)[0] == Box((2,), low=(-1,), high=(1,))
    assert game.behaviors["B"] == ("B", Box((4,)), Box((1,), low=(-1,), high=(1,)))
    assert late["A"].mask.shape == (3, 5) and late["A"].mask.all() and late["B"].mask is None
    assert late["A"].grouped.all() and late["A"].group_reward.all() and not late["B"].grouped.any()


def test_a_png_has_the_same_pixels_in_either_layout():
    first, last = (
        play(local(behavior("A", obs=[sensor], continuous=1)), 0)[0].decisions["A"].obs[0]
        for sensor in ("png-chw:4x6x5", "png-hwc:6x5x4")
    )
    assert first.shape == (3, 4, 6, 5) and first.std() > 0.2
    np.testing.assert_array_equal(first.transpose(0, 2, 3, 1), last)


def test_each_build_gets_its_flags_and_its_seed(log, tmp_path):
    options = {"num_envs": 2, "base_port": 7000, "seed": 40, "num_areas": 5, "log_folder": tmp_path}
    play(local("--log", log, no_graphics_monitor=True, **options), 0)
    assert [event["arguments"][:-2] for event in events(log, "start")] == [
        ["--mlagents-port", "7000", "-logFile", str(tmp_path / "Player-0.log")],
        ["-nographics", "-batchmode", "--mlagents-port", "7001", "-logFile", str(tmp_path / "Player-1.log")],
    ]
    assert [(event["seed"], event["num_areas"]) for event in events(log, "init")] == [(40, 5), (41, 5)]
    play(local("--log", log, "-logfile", "mine", log_folder=tmp_path), 0)
    assert "-logFile" not in events(log, "start")[-1]["arguments"]


def test_parameters_go_once_with_the_next_message(log):
    with local("--log", log) as game:
        step = game.reset()
        game.set_parameters({"gravity": Sampler("uniform", (1.0, 2.0), 7)})
        assert not events(log, "parameter")
        for _ in range(2):
            step = game.step(random_actions(game, step, np.random.default_rng(0)))
    (told,) = events(log, "parameter")
    assert (told["name"], told["kind"], told["values"], told["seed"]) == ("gravity", "uniform", [1, 2], 7)
    assert len(events(log, "engine")) == 5


def test_only_the_first_build_gives_a_latest_value():
    stats = play(local("--stats", num_envs=2), 2)[-1].stats
    kinds = ["mean", "latest", "sum", "histogram", "mean", "sum", "histogram"]
    assert stats == [(f"Game/{kind.title()}", 2.0, kind) for kind in kinds]


@pytest.mark.parametrize("length", [-1, -20, 3])
def test_a_side_channel_with_a_false_length_is_refused(length):
    with pytest.raises(UsageError, match="damaged"):
        side_channels.stats(uuid.uuid4().bytes + struct.pack("<i", length))


def test_a_game_before_protocol_1_3_gets_its_actions_in_the_old_field(monkeypatch):
    with local("--version", "1.0.0", "--game", "simple", "--discrete", 2) as game:
        game.reset()
        (build,), replies = game._builds, []
        monkeypatch.setattr(build.link, "send", replies.append)
        build.act([(build.teams[0], Actions(np.zeros((1, 0)), np.array([[1, 0]])))])
    assert stand_in.field(replies[0], 3, 1, 1, 2, 1) == stand_in.reals(1, [1, 0])


@pytest.mark.parametrize(("sensor", "words"), [("goal:2", "a goal signal"), ("entities:5x3", "an entity list")])
def test_goals_and_entity_lists_are_refused_as_soon_as_they_appear(sensor, words):
    game = local(behavior("A", continuous=1), behavior("B", obs=["2", sensor], continuous=1, late=2))
    play(game, 1)
    with pytest.raises(UsageError, match=f"'sensor1' of the behaviour 'B' is {words}"):
        play(game, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--version", "2.0.0"], "speaks version '2.0.0' of ML-Agents' protocol, and jaxrl speaks 1.5.0"),
        (["--version", "0.15.0"], "speaks version '0.15.0'"),
        (["--version", ""], "opens without a protocol version"),
        (["--fault", "malformed"], "The build stand-in has sent a message that cannot be read"),
        (["--fault", "side-channel"], "side-channel data is damaged"),
        (["--fault", "nan"], "'3DBall' has sent NaN as entry 7 of its observation 'VectorSensor_size8'"),
        (["--fault", "nan", "--game", "simple", "--visual"], "NaN as entry 1199 of its observation 'CameraSensor'"),
        (["--fault", "reward"], "'3DBall' has sent inf as its reward"),
        (["--fault", "shape"], r"change from the shapes \[\(8,\)\] to \[\(8,\), \(1,\)\]"),
        (["--fault", "mask", behavior("A", branches=[3])], "mask has 99 entries, but 3 choices"),
        ([behavior("A")], "'A' has sent .* declares 0 continuous actions"),
        ([behavior("A", continuous=1), behavior("A", continuous=2, teams=[1])], "'A' have different actions"),
        ([behavior("A", continuous=1), behavior("A", continuous=1, obs=["5"], teams=[1])], "different observations"),
    ],
)
def test_a_fault_gets_one_line_and_no_restart(flags, words, log):
    with pytest.raises(GameError, match=words) as caught:
        play(local(*flags, "--log", log), 4)
    assert "\n" not in str(caught.value) and not isinstance(caught.value, GameClosed)
    assert len(events(log, "start")) == 1


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (b"", "it has no status"),
        (stand_in.hello(), "a second game dials the same port"),
        ({"step": {"behaviors": [{"name": "X", "value": {"agents": [{}]}}]}}, "'X', whose actions it has not declared"),
    ],
)
def test_a_message_out_of_turn_is_refused(message, words, monkeypatch):
    if isinstance(message, dict):
        message = messages.new("Exchange", header={"status": 200}, output=message).SerializeToString()
    with local() as game, pytest.raises(GameError, match=words):
        game.reset()
        monkeypatch.setattr(game._builds[0].link, "receive", lambda: message)
        game.reset()


def test_a_game_that_quits_is_not_restarted():
    with pytest.raises(GameClosed, match="has quit"):
        play(local("--fault", "quit"), 4)


def test_a_crashed_build_is_restarted_and_told_everything_again_and_all_are_reset(log, tmp_path):
    crash = "--fault", "crash", "--fault-port", 5006, "--fault-once", tmp_path / "once"
    game = local(*crash, "--log", log, "--stats", num_envs=3)
    game.set_parameters({"gravity": Sampler("constant", (1.0,)), "mass": Sampler("constant", (3.0,))})
    game.set_parameters({"gravity": Sampler("constant", (2.0,))})
    with pytest.warns(UserWarning, match=r"\(number 1\) ended with exit code 1 .* Restart 1"):
        steps = play(game, 5)
    assert [step.is_reset for step in steps] == [True, False, False, True, False, False]
    assert len(set(steps[3].decisions["3DBall"].agents)) == 36
    # Two builds finished the step that the other crashed in, and their statistics are kept.
    assert sorted(stat.value for stat in steps[3].stats if stat.aggregation == "sum") == [0, 3, 3, 3, 3]
    assert [event["port"] for event in events(log, "start")] == [5005, 5006, 5007, 5006]
    assert [event["port"] for event in events(log, "reset")] == [5005, 5006, 5007] * 2
    told = [(e["name"], e["values"]) for e in events(log, "engine", "parameter") if e["port"] == 5006]
    assert told[:7] == told[7:] and told[5:7] == [("gravity", [2]), ("mass", [3])]


@pytest.mark.filterwarnings("ignore:The build")
@pytest.mark.parametrize(
    ("limits", "starts", "words"),
    [
        ({}, 2, "--restarts-rate-limit-n 1 allows no further restart"),
        ({"max_lifetime_restarts": 0}, 1, "--max-lifetime-restarts 0"),
        ({"restarts_rate_limit_n": -1}, 11, "--max-lifetime-restarts 10"),
        ({"restarts_rate_limit_period_s": 0, "max_lifetime_restarts": 3}, 4, "--max-lifetime-restarts 3"),
        ({"restarts_rate_limit_n": 12, "max_lifetime_restarts": -1}, 13, "--restarts-rate-limit-n 12"),
    ],
)
def test_restarts_stay_within_the_limits(limits, starts, words, log):
    with pytest.raises(GameError, match=words):
        play(local("--fault", "crash", "--fault-at", 1, "--agents", 1, "--log", log, **limits), 20)
    assert len(events(log, "start")) == starts


def test_a_build_that_crashes_before_its_first_step_is_not_restarted():
    with pytest.raises(GameError, match=r"crashes on purpose.* before its first step"):
        local("--fault", "crash", "--fault-at", 0, restarts_rate_limit_n=-1, max_lifetime_restarts=-1).reset()


def test_mistakes_of_the_caller_are_named():
    with local() as game:
        with pytest.raises(UsageError, match=r"call reset\(\) first"):
            game.step({})
        step = game.reset()
        for actions in ({}, {"3DBall": Actions(np.zeros((11, 2)), np.zeros((11, 0), int))}):
            with pytest.raises(UsageError, match=r"'3DBall' .* give \[\(12, 2\), \(12, 0\)\]"):
                game.step(actions)
        with pytest.raises(UsageError, match="rename 'größe'"):
            game.set_parameters({"größe": Sampler("constant", (1.0,))})
        with pytest.raises(UsageError, match="1e\\+39.* for 'mass'"):
            game.set_parameters({"mass": Sampler("constant", (1e39,))})
        assert not game.step(random_actions(game, step, np.random.default_rng(0))).is_reset
    with pytest.raises(UsageError, match="width=1099511627776"):
        local(engine=dataclasses.replace(Engine(), width=2**40))


def returns(game, policy, count):
    """Those of the episodes that end within `count` steps, for a `policy` from the first observation to actions."""
    step, totals, finished = game.reset(), {}, []
    for _ in range(count):
        ((name, decisions),) = step.decisions.items()
        step = game.step({name: policy(decisions.obs[0].reshape(len(decisions.agents), -1))})
        for is_ending, batches in ((True, step.endings), (False, step.decisions)):
            for reports in batches.values():
                for agent, reward in zip(reports.agents, reports.reward.tolist(), strict=True):
                    totals[agent] = totals.get(agent, 0) + reward
                    finished += [totals.pop(agent)] if is_ending else []
    return finished


@pytest.mark.parametrize(("continuous", "discrete", "flags"), [(1, 0, []), (0, 2, []), (1, 1, ["--visual"])])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_simple_game_pays_as_the_original_does(continuous, discrete, flags, sign):
    def policy(obs):
        return Actions(sign * obs[:, :1].repeat(continuous, 1), (sign * obs[:, :1] > 0).repeat(discrete, 1).astype(int))

    game = local("--game", "simple", "--continuous", continuous, "--discrete", discrete, "--agents", 2, *flags)
    assert returns(game, policy, 10) == pytest.approx([sign * 1.06 - 4 * 0.01] * 4)


def test_the_memory_game_hides_its_goal_after_two_steps():
    steps = play(local("--game", "simple", "--memory"), 4)
    assert [abs(step.decisions["Simple"].obs[0].item()) for step in steps] == [1, 1, 1, 0, 0]


def test_the_ball_falls_when_left_alone_and_earns_100_when_balanced():
    def steer(gain):
        return lambda obs: Actions(gain * (obs[:, [2, 4]] + obs[:, [5, 7]] - 8 * obs[:, :2]), np.zeros((1, 0), int))

    assert max(returns(local("--agents", 1), steer(0), 200)) < 10
    assert returns(local("--agents", 1), steer(1), 1000) == pytest.approx([100])


def test_a_recording_pairs_each_observation_with_the_experts_action(tmp_path):
    recording = demo.read(record(tmp_path / "a.demo", "--game", "simple", steps=60), "auto")
    np.testing.assert_array_equal(recording.action, recording.obs)
    assert recording.ended.sum() == 10 and set(recording.obs.ravel()) == {-1, 1}
