"""The worker for RLtools. It compiles rltools_peer.cpp with the flags that RLtools' own Python package uses."""

import ctypes
import importlib.metadata
import subprocess
import tempfile
import timeit
from pathlib import Path

import scipy_openblas32 as openblas

from benchmarks.speed import worker
from benchmarks.speed.worker import Result, Trainer
from benchmarks.speed.workloads import Work

_RLTOOLS = importlib.metadata.distribution("rltools")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffast-math", "-shared", "-fPIC"]
_FLAGS += ["-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS", "-DRL_TOOLS_DISABLE_UNALIGNED_MEMORY_ALLOCATIONS"]
_FLAGS += ["-Dcblas_sgemm=scipy_cblas_sgemm", "-Dcblas_dgemm=scipy_cblas_dgemm"]  # The names in that wheel.


def start(work: Work) -> Result:
    if work.env != "Pendulum-v1" or work.seeds != 1:
        raise ValueError(f"The driver trains one seed of Pendulum-v1, not {work.seeds} of {work.env}.")
    return {"version": _RLTOOLS.version}


def make_trainer(work: Work) -> Trainer:
    """With the number of OpenBLAS threads that is fastest."""
    names = ("num_envs", "rollout_length", "batch_size", "num_epochs", "activation", "learning_rate")
    sizes = [f"-DWORK_{name}={getattr(work, name)}".upper() for name in names]
    headers, blas = _RLTOOLS.locate_file("rltools/external/rl_tools/include"), openblas.get_lib_dir()
    linking = [f"-L{blas}", f"-Wl,-rpath,{blas}", f"-l{openblas.get_library()}"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/rltools.so"
        subprocess.run(["g++", *_FLAGS, *sizes, f"-I{headers}", source, *linking, "-o", built], check=True)
        program = ctypes.CDLL(built)
    program.train.restype, seconds = ctypes.c_float, {}
    for threads in {1, worker.cores()}:
        program.scipy_openblas_set_num_threads(threads)
        seconds[threads] = min(timeit.repeat(lambda: program.train(10), number=1, repeat=3))
    program.scipy_openblas_set_num_threads(min(seconds, key=seconds.__getitem__))
    return program.train


if __name__ == "__main__":
    worker.serve(start, make_trainer)
