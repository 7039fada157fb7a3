import pytest

from benchmarks import faults


@pytest.mark.heavy
@pytest.mark.parametrize("scenario", ["ppo", "sac", "mappo", "sweep"])
def test_a_run_that_is_killed_and_resumed_ends_bit_for_bit_the_same(scenario, tmp_path):
    assert faults.trial(scenario, 2, tmp_path) == [True]
    assert len(faults.contents(tmp_path / "run_0")[1]) == 40 * (4 if scenario == "sweep" else 1)
