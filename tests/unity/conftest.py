import pytest

from jaxrl.unity import api, loop
from tests.support.unity_game import LocalGame


@pytest.fixture
def local_game(tmp_path, monkeypatch):
    """Builds are stand-ins in this process, whose flags are the `env_args`. The results lie in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "Game", LocalGame)
    monkeypatch.setattr(loop, "check_build", lambda _: None)
    monkeypatch.setattr(api, "Game", LocalGame)
