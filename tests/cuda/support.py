import contextlib

import torch

DEVICE = "cuda"
ON_DEVICE = {"use_cpu": DEVICE == "cpu"}  # for a trainer's arguments


@contextlib.contextmanager
def never_waiting():
    """Inside, whatever makes the host wait for the device is an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def relative_error(actual, expected):
    """For two tensors, or two lists or dicts of them, on any devices."""

    def flat(given):
        given = list(given.values()) if isinstance(given, dict) else given
        parts = [given] if torch.is_tensor(given) else given
        return torch.cat([each.detach().flatten().double().cpu() for each in parts])

    return float((flat(actual) - flat(expected)).norm() / flat(expected).norm())
