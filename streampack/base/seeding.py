"""A random stream of its own for each sample that a transform gets."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128

from streampack.base.randomness import derive_key


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """The global generators of Python, numpy and torch on the CPU are put back as they were."""
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    torch_state = torch and torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.default_generator.set_state(torch_state)


def seed_generators(seed: int, epoch: int, key: str, ids: np.ndarray) -> None:
    """Keys need not be unique, so a sample is known by its tokens too."""
    digest = xxh3_128(key.encode(errors="surrogateescape"), seed=derive_key(seed, "transform", epoch))
    digest.update(ids.data)
    value = digest.intdigest()
    random.seed(value)
    np.random.seed(value & 0xFFFFFFFF)
    if torch := sys.modules.get("torch"):  # not torch.manual_seed, which reaches the GPUs too
        torch.default_generator.manual_seed(value >> 65)
