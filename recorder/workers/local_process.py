"""Sets up a local worker process: its share of the cores and GPUs, its signals, and its own child processes."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

from . import worker

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PARENT_POLL_SECONDS = 0.5


def worker_environment(slot: int, workers: int, cores: int, gpus: list[str]) -> dict[str, str]:
    """A worker's environment variables: an equal part of the cores, and the GPUs rotated so that "cuda" differs."""
    threads = max(1, cores // workers)
    limits = {name: os.environ.get(name, "") for name in _THREAD_LIMITS}
    variables = {name: str(min(threads, int(limit)) if limit.isdigit() else threads) for name, limit in limits.items()}
    if len(gpus) > 1:
        first = slot % len(gpus)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first:] + gpus[:first])
    return variables


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed.split(",") if listed else []
    count = 0
    if (torch := sys.modules.get("torch")) is not None:
        count = torch.cuda.device_count()  # It counts AMD's too.
    if not count:  # The simulator may use JAX, or only the workers may import torch.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.check_output(["nvidia-smi", "--list-gpus"], stderr=subprocess.DEVNULL, timeout=30)
            count = sum(line.startswith(b"GPU ") for line in lines.splitlines())
    return [str(index) for index in range(count)]


def start_method() -> str:
    """How this process would start a child. Asking without `allow_none` would fix the user's choice for good."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start(parent: int, parents_start_method: str) -> None:
    """Run first in a local worker."""
    # loky makes its own method the default, and that cannot share memory with an AsyncVectorEnv's processes.
    multiprocessing.set_start_method(parents_start_method, force=True)
    _leave_signals_to_parent()
    threading.Thread(target=_exit_when_parent_dies, args=(parent,), daemon=True).start()


def _leave_signals_to_parent() -> None:
    """A terminal or a scheduler signals every process. Only the parent should react, and it then stops the workers.

    Processes that the environment starts would inherit SIG_IGN, and could then not be terminated. A handler that
    does nothing is dropped by exec, and is removed here after a fork.
    """

    def restore_defaults() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=restore_defaults)


def _exit_when_parent_dies(parent: int) -> None:
    if sys.platform == "win32":  # There, getppid() never changes, and may be a virtual environment's launcher.
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
    worker.stop_and_exit()
