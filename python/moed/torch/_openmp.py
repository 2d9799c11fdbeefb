"""Keeps PyTorch's idle threads off the cores that a server on this host needs."""

import ctypes
import os
import threading
import weakref

import torch


def let_threads_sleep(owner: object) -> None:
    """Makes OpenMP's idle threads sleep soon, for as long as `owner` lives.

    They normally spin for milliseconds after each of PyTorch's ops, which is all through a call to
    the server. OMP_WAIT_POLICY is read only at start-up. But OpenMP also stops spinning while it
    has more threads than there are CPUs, so this gives it a second team, which never works.
    """
    if not torch.backends.openmp.is_available():
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # finds the copy that PyTorch has linked
    released = threading.Event()
    spare_cpus = max(len(os.sched_getaffinity(0)) - torch.get_num_threads(), 0)

    def keep_team() -> None:
        # The team's first thread is this one, which OpenMP does not count.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, spare_cpus + 2, 0)
        released.wait()  # a team ends with the thread that made it

    threading.Thread(target=keep_team, name="moed-idle-team", daemon=True).start()
    weakref.finalize(owner, released.set).atexit = False
