"""Exports and loads that run in several threads at once."""

import concurrent.futures
import threading
import warnings

import torch

import export
from tests.support.exports import assert_close, make_policy, observe, reopen


def test_exports_in_threads_each_write_their_own_policy_and_leave_the_process_as_it_was(tmp_path):
    names = ["a.pt2", "b.pt2", "c.pt", "d.pt", "e.onnx", "f.pth"]
    policies, start = [make_policy(seed=seed) for seed in range(len(names))], threading.Barrier(len(names))
    for name in ("first.pt2", "first.pt"):  # What they import adds filters.
        export.save(policies[0], tmp_path / name)
    filters, generator = list(warnings.filters), torch.get_rng_state()

    def save(policy, name):
        start.wait()
        path = export.save(policy, tmp_path / name).path
        for _ in range(5 if path.suffix in (".pt", ".pth") else 0):
            export.to_torch(export.load(path))
        return path

    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        paths = list(pool.map(save, policies, names))
    assert warnings.filters == filters and torch.equal(torch.get_rng_state(), generator)
    for policy, path in zip(policies, paths, strict=True):
        assert_close(reopen(policy, path)(obs := observe(policy))[0], policy.act(obs)[0])
