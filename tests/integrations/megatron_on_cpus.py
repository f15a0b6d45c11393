"""Importing this puts stand-ins in the place of what Megatron takes from a GPU or from a newer Python."""

import os
import sys
import typing
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.runtime.triton_compat
import typing_extensions

torch.utils._triton.has_triton_package()  # torch must learn that there is none before there seems to be one
sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock(__version__="3.6.0")
typing.override = typing_extensions.override
torch.cuda.current_device = lambda: "cpu"
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
