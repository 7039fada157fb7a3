"""`Game` with real sockets and processes."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import process, server
from jaxrl.envs.unity.game import Game, GameClosed, check_build
from jaxrl.envs.unity.options import GameOptions
from tests.support import unity_scenes
from tests.support.unity_game import STAND_IN, behavior, build, events, free_port, random_actions
from tests.support.waiting import are_gone, wait_until

heavy = pytest.mark.heavy


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def game_of(tmp_path, log):
    """Makes a game. Afterwards, nothing of it may be left: no process, and no port."""
    before, port = set(psutil.Process().children()), free_port(2)
    yield lambda *flags, **options: Game(GameOptions(build(tmp_path, "--log", log, *flags), base_port=port, **options))
    assert set(psutil.Process().children()) <= before
    wait_until(lambda: are_gone(builds(log)))
    assert server.free_addresses(port) and server.free_addresses(port + 1)


def builds(log):
    found = {each.pid: each for each in psutil.process_iter()}
    return [found[event["pid"]] for event in events(log, "start") if event["pid"] in found]


def play(game, count):
    steps = [game.reset()]
    for _ in range(count):
        steps.append(game.step(random_actions(game, steps[-1], np.random.default_rng(0))))
    return steps


def script(path, text="", mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_two_builds_are_served_on_loopback_and_are_asked_to_quit(game_of, log):
    with game_of(num_envs=2) as game:
        assert len(play(game, 3)[-1].decisions["3DBall"].agents) == 24
        ports = {game.options.base_port, game.options.base_port + 1}
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        hosts = [ipaddress.ip_address(each.ip.removeprefix("::ffff:")) for each in listening if each.port in ports]
        assert len(hosts) >= 2 and all(host.is_loopback for host in hosts)
        assert all(os.getpgid(each.pid) != os.getpgrp() for each in builds(log))
    assert {event["port"] for event in events(log, "quit")} == ports


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("Game.x86_64", "Game"),
        ("Game.x86_64", "Game.exe"),
        ("Game.v2.x86", "Game.v2"),
        ("Game", "Game.x86_64"),
        ("my.app.d/Game[1].x86_64", "my.app.d/Game[1]"),
        ("Game.app/Contents/MacOS/My Game", "Game"),
        ("Game/UnityEnvironment.exe", "Game"),
    ],
)
def test_a_build_is_found_without_its_suffix(file, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script(tmp_path / file)
    script((tmp_path / file).with_name("UnityCrashHandler64.exe"))
    assert process.command(given) == [str(tmp_path / file)]


def test_a_build_that_cannot_run_gets_one_line(tmp_path):
    port = free_port()
    with pytest.raises(GameError, match=r"There is no build at .*Absent; give --env"):
        check_build(GameOptions(tmp_path / "Absent", base_port=port))
    with pytest.raises(GameError, match=r"Game\.x86_64 is not executable; allow it with chmod \+x"):
        check_build(GameOptions(script(tmp_path / "Game.x86_64", mode=0o644), base_port=port))
    with pytest.raises(GameError, match=r"cannot be started \(Exec format error\)"):
        Game(GameOptions(script(tmp_path / "Game.exe", "MZ"), base_port=port)).start()
    broken = script(tmp_path / "broken", "#!/bin/sh\necho loading >&2; echo no libGL >&2; exit 127")
    words = r"ended with exit code 127 \(no libGL\) before its first step"
    with pytest.raises(GameError, match=words), Game(GameOptions(broken, base_port=port)) as game:
        game.reset()
    assert server.free_addresses(port)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_envs": 2}, "there is one Editor"),
        ({"num_envs": 0}, "--num-envs is 0"),
        ({"num_areas": 0}, "--num-areas is 0"),
        ({"timeout_wait": 0}, "--timeout-wait is 0"),
        ({"seed": 2**31}, "seed 2147483648"),
        ({"env_path": STAND_IN, "num_envs": 2, "base_port": 65535}, "--base-port is 65535; choose one from 1 to 65534"),
    ],
)
def test_an_impossible_option_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        check_build(GameOptions(**options))


def test_a_port_in_use_at_any_loopback_address_is_refused_before_a_build_starts(game_of, log):
    game = game_of(num_envs=2)
    port = game.options.base_port + 1
    for address in server.free_addresses(port):
        host = address.rpartition(":")[0].strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        other = socket.create_server((host, port), family=family, reuse_port=True)
        with other, pytest.raises(GameError, match=f"Port {port} is in use"):
            game.start()
    assert not events(log)


def test_our_port_is_not_shared():
    with Game(GameOptions(base_port=(port := free_port()))), pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port), reuse_port=True)


def test_an_editor_that_never_plays_times_out(capsys):
    words = r"The Unity Editor gave no answer within 0.1 s \(--timeout-wait\) before its first step; press Play"
    port = free_port()
    with pytest.raises(GameError, match=words), Game(GameOptions(base_port=port, timeout_wait=0.1)) as game:
        game.reset()
    assert capsys.readouterr().err == f"Listening on port {port}. Press Play in the Unity Editor.\n"


@heavy
def test_the_editor_plays_until_it_is_stopped():
    with Game(GameOptions(base_port=(port := free_port()))) as game:
        command = [sys.executable, unity_scenes.__file__, "--mlagents-port", str(port), "--fault", "quit"]
        editor = subprocess.Popen(command)
        play(game, 2)
        with pytest.raises(GameClosed, match="The Unity Editor has quit"):
            play(game, 1)
    assert editor.wait(60) == 0


@heavy
def test_the_example_runs_by_its_path_with_its_own_flags():
    options = GameOptions(STAND_IN, ("--game", "simple", "--agents", "2"), base_port=free_port(), no_graphics=True)
    with Game(options) as game:
        assert play(game, 2)[-1].decisions["Simple"].agents == [0, 1]


@heavy
def test_a_message_may_exceed_grpcs_usual_4_mib(game_of):
    with game_of(behavior("A", obs=["chw:3x400x400"], continuous=1)) as game:
        assert game.reset().decisions["A"].obs[0].nbytes > 5 * 2**20


@heavy
@pytest.mark.parametrize(("fault", "words"), [("crash", "crashes on purpose"), ("hang", "no answer within 5 s")])
def test_a_build_that_crashes_or_hangs_is_replaced(fault, words, game_of, log, tmp_path):
    game = game_of("--fault", fault, "--fault-once", tmp_path / "once", timeout_wait=5)
    with game, pytest.warns(UserWarning, match=words):
        assert [step.is_reset for step in play(game, 4)] == [True, False, False, True, False]
        assert len(events(log, "start")) == 2 and len(builds(log)) == 1


@heavy
def test_a_build_that_is_killed_while_it_waits_for_actions_is_replaced(game_of, log):
    with game_of(num_envs=2) as game, pytest.warns(UserWarning, match="ended by signal 9"):
        step = game.reset()
        builds(log)[0].kill()
        assert game.step(random_actions(game, step, np.random.default_rng(0))).is_reset
        assert len(play(game, 2)[-1].decisions["3DBall"].agents) == 24


@heavy
def test_a_build_that_never_connects_times_out_and_is_killed(game_of):
    with pytest.raises(GameError, match="no answer within 1 s"), game_of("--fault", "silent", timeout_wait=1) as game:
        game.reset()


@heavy
def test_a_build_that_will_not_quit_is_killed(game_of, log):
    with game_of("--fault", "deaf") as game:
        game.reset()
    assert events(log, "hang")


@heavy
def test_ctrl_c_interrupts_a_wait(game_of, log):
    def interrupt():
        wait_until(lambda: events(log, "hang"))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt), game_of("--fault", "hang", timeout_wait=3600) as game:
        play(game, 4)


@heavy
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit()"])
def test_no_build_outlives_a_trainer_that_never_closes_it(ending, log, tmp_path):
    """The trainer starts a wrapper, which would stay long after the game has lost its connection."""
    inner = build(tmp_path, "--log", log)
    wrapper = script(tmp_path / "wrapper", f'#!/bin/sh\n{inner} "$@"\nsleep 3600\n')
    code = (
        "import os, sys; from jaxrl.envs.unity.game import Game, GameOptions; "
        f"game = Game(GameOptions({str(wrapper)!r}, base_port={free_port()})); game.reset(); print(flush=True); "
        f"sys.stdin.read(); {ending}"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        started = psutil.Process(trainer.pid).children(recursive=True)
        assert builds(log)[0] in started
    wait_until(lambda: are_gone(started))
