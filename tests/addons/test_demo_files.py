"""Unity's `.demo` files, written with the real message definitions."""

from unittest import mock

import gymnasium.spaces as kinds
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jaxrl
from jaxrl.addons import Demonstrations
from tests.support.demos import brain, image, png, record, vector, write, write_cartpole
from tests.support.originals import import_mlagents

EPISODES = [range(1, 6), range(10, 15)]  # The observations of each. The expert acts at all but the last.
PICTURES = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)


def fitted(demonstrations, observation_space, action_space):
    return demonstrations.fitted(jaxrl.Model(observation_space, action_space, jaxrl.Network()), "gail")


def pairs(found):
    return list(zip(found.obs[:, 0].tolist(), found.action[:, 0].tolist(), found.ended.tolist(), strict=True))


def expected(episodes):
    return [(t, t % 3, t == times[-1]) for times in episodes for t in times]


def unitys_way(path, lag_of_ending):
    """A record has the action before its observation, and an episode's first has none but a zero."""
    records = []
    for times in EPISODES:
        for t in times:
            before = 0 if t == times[0] else t - (lag_of_ending if t == times[-1] else 1)
            records.append(record([vector([t])], done=t == times[-1], discrete_actions=[before % 3]))
    return write(path, brain(branches=[3]), records)


def test_a_record_holds_the_action_before_its_observation(tmp_path):
    found = Demonstrations.load(unitys_way(tmp_path / "a.demo", lag_of_ending=1))
    assert pairs(found) == expected([times[:-1] for times in EPISODES])


def test_an_ending_that_only_repeats_the_last_records_action_is_not_taken_for_the_experts(tmp_path):
    found = Demonstrations.load(unitys_way(tmp_path / "a.demo", lag_of_ending=2))
    assert pairs(found) == expected([times[:-2] for times in EPISODES])


def test_an_early_release_holds_the_action_after_it_and_marks_an_episodes_first_record(tmp_path):
    records = [record([vector([t])], t == 10, vector_actions_deprecated=[t % 3]) for t in (*EPISODES[0], *EPISODES[1])]
    old_brain = {"vector_action_size_deprecated": [3]}
    path = write(tmp_path / "a.demo", old_brain, [*records, record([vector([20])], done=True)], api_version=0)
    assert pairs(Demonstrations.load(path)) == expected(EPISODES)


def test_the_setting_overrules_what_the_file_suggests(tmp_path):
    records = [record([vector([t])], vector_actions_deprecated=[t + 0.5]) for t in range(3)]
    old_brain = {"vector_action_size_deprecated": [1], "vector_action_space_type_deprecated": 1}
    path = write(tmp_path / "a.demo", old_brain, records)
    assert pairs(Demonstrations.load(path, action_taken="after")) == [(t, t + 0.5, False) for t in range(3)]
    write(path, old_brain, [*records, record([vector([3])])])
    assert pairs(Demonstrations.load(path, action_taken="before")) == [(t, t + 1.5, False) for t in range(2)]


def test_no_episode_runs_from_one_file_of_a_folder_into_the_next(tmp_path):
    write_cartpole(tmp_path / "b.DEMO", 3), write_cartpole(tmp_path / "a.demo", 2)
    for other in ("a.demo.meta", "._a.demo"):  # Unity and macOS leave these.
        (tmp_path / other).write_text("no recording")
    assert Demonstrations.load(tmp_path).ended.tolist() == [False, True, False, False, False]
    unitys_way(tmp_path / "c.demo", 1)
    with pytest.raises(jaxrl.UsageError, match=r"a.demo has .*\(4,\).* but c.demo has .*\(1,\)"):
        Demonstrations.load(tmp_path)


def one_step(path, observations):
    action = {"continuous_actions": [0.5, -0.25], "discrete_actions": [2]}
    return Demonstrations.load(write(path / "a.demo", brain(2, [3]), [record(observations, **action)] * 2))


@pytest.mark.parametrize(
    ("channels", "files", "mapping"),
    [(3, 1, []), (1, 1, []), (4, 2, []), (2, 2, [0, 0, 0, 1, 1, 1]), (4, 2, [3, 2, 1, -1, 0, -1])],
)
def test_images_are_decoded_as_the_original_does_in_either_layout(tmp_path, channels, files, mapping):
    import_mlagents()
    from mlagents_envs import rpc_utils

    data = png(*PICTURES[:files])
    with mock.patch.object(rpc_utils, "Image", Image):
        theirs = rpc_utils.process_pixels(data, channels, mapping)
    for array, properties in [(theirs, [1, 2, 2]), (theirs.transpose(1, 2, 0), [2, 2, 1])]:
        for given in (properties, []):
            sensor = image(array.shape, data, compressed_channel_mapping=mapping, dimension_properties=given)
            assert_allclose(one_step(tmp_path, [sensor]).obs[0], array, atol=1e-6)


def test_sensors_and_hybrid_actions_take_the_envs_structure_layout_and_scale(tmp_path):
    found = one_step(tmp_path, [image((3, 5, 7), png(PICTURES[0])), vector([1.0, 2.0])])
    found.save(tmp_path / "a.npz")
    observed = kinds.Dict(camera=kinds.Box(0, 255, (5, 7, 3), np.uint8), speed=kinds.Box(0, 9, (2,)))
    acted = kinds.Dict(fire=kinds.Discrete(3), move=kinds.Box(-1, 1, (2,)))
    for each in (found, Demonstrations.load(tmp_path / "a.npz")):
        once = fitted(each, observed, acted)
        for fit in (once, fitted(once, observed, acted)):
            assert_array_equal(fit.obs["camera"], PICTURES[:1], strict=True)
            assert fit.obs["speed"].tolist() == [[1, 2]]
            assert (fit.action["fire"].tolist(), fit.action["move"].tolist()) == ([2], [[0.5, -0.25]])


def test_vector_sensors_are_joined_for_a_flat_env_and_other_branches_are_refused(tmp_path):
    found, flat = one_step(tmp_path, [vector([1.0, 2.0]), vector([3.0])]), kinds.Box(0, 9, (3,))
    move = kinds.Box(-1, 1, (2,))
    assert fitted(found, flat, kinds.Tuple([move, kinds.MultiDiscrete([3])])).obs.tolist() == [[1, 2, 3]]
    with pytest.raises(jaxrl.UsageError, match=r"MultiDiscrete\(\[3\]\).* but the env has .*Discrete\(5\)"):
        fitted(found, flat, kinds.Tuple([move, kinds.Discrete(5)]))


STEP = record([vector([1.0])], discrete_actions=[1])


@pytest.mark.parametrize(
    ("records", "header", "words"),
    [
        ([STEP] * 2, {"api_version": 2}, "its version is 2"),
        ([STEP] * 2, {"number_steps": 0}, "counts no steps"),
        ([STEP] * 2, {"number_steps": 2**31 - 1}, "cut short"),
        ([STEP], {}, "none of its observations has an action"),
        ([STEP, record([vector([1.0, 2.0])], discrete_actions=[1]), STEP], {}, r"\[\(1,\)\] to \[\(2,\)\]"),
        ([STEP, record([vector([1.0])], discrete_actions=[1, 1])], {}, "2 discrete entries, but 0 and 1"),
        ([record([vector([1.0]) | {"shape": [2]}], discrete_actions=[1])] * 2, {}, "has 1 numbers"),
        ([record([vector([1.0]) | {"shape": [2**30] * 2}], discrete_actions=[1])] * 2, {}, "GB of memory"),
        ([record([vector([np.nan])], discrete_actions=[1])] * 2, {}, "holds nan at step 0"),
        ([record([image((3, 5, 7), png(PICTURES[0])[:60])], discrete_actions=[1])] * 2, {}, "PNG is damaged"),
        ([record([image((3, 6, 7), png(PICTURES[0]))], discrete_actions=[1])] * 2, {}, r"a PNG of \(5, 7\)"),
        ([record([image((4, 5, 7), png(PICTURES[0]))], discrete_actions=[1])] * 2, {}, "needs 4 channels"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, records, header, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        Demonstrations.load(write(tmp_path / "a.demo", brain(branches=[2]), records, **header))


def test_any_damage_gives_an_error_of_ours_or_a_result(tmp_path):
    one_step(tmp_path, [image((3, 5, 7), png(PICTURES[0])), vector([1.0, 2.0])])
    whole, generator, refused = (path := tmp_path / "a.demo").read_bytes(), np.random.default_rng(0), 0
    for place in range(0, len(whole), 2):
        for content in (whole[:place], whole[:place] + generator.bytes(1) + whole[place + 1 :]):
            path.write_bytes(content)
            try:
                Demonstrations.load(path)
            except jaxrl.UsageError:
                refused += 1
    assert refused > len(whole) / 2
