"""Which threads the capture of a CUDA graph could harm, for src/python/pause.c. It needs no torch."""

import sys
import threading

# What `torch.cuda.synchronize` and `torch.accelerator.synchronize` call.
DEVICE_WAITS = frozenset({"_cuda_synchronize", "_accelerator_synchronizeDevice"})


def _may_use_gpu(thread: threading.Thread | None) -> bool:
    """Any progress bar leaves behind a thread that only redraws it."""
    return type(thread).__module__ != "tqdm._monitor"


def other_threads() -> list[int]:
    """The system's id for each other thread of Python that may use a GPU, or 0 where that is unknown."""
    known = {thread.ident: thread for thread in threading.enumerate()}
    threads = [known.get(ident) for ident in sys._current_frames() if ident != threading.get_ident()]
    return [(thread and thread.native_id) or 0 for thread in threads if _may_use_gpu(thread)]
