"""A fast kernel is compared with the plain way at its first use on a device, and used only if it agrees."""

import concurrent.futures
import logging
from collections.abc import Callable

import torch

_log = logging.getLogger("streampack")


def agrees(compare: Callable[[], bool], device: torch.device, kernel: str, otherwise: str) -> bool:
    """Run the comparison. If it fails in any way, warn that `kernel` is not used, and of what is instead."""

    def run() -> bool:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # of this thread, or pinning would take memory on the first card
        return compare()

    # A new thread has none of the caller's grad mode, autocast or checkpointing hooks.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            problem = None if thread.submit(run).result() else "gives other results than the plain way"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # as on an older card, or without the compiler that Triton needs
            problem = f"raises {type(error).__name__} ({str(error).partition(chr(10))[0][:200]})"
    if problem:
        _log.warning("On %s, %s %s. %s", device, kernel, problem, otherwise)
    return not problem
