"""The tests in this folder need a CUDA device. `make gpu` runs them."""

import pytest
import torch

from tests.models.conftest import data  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
