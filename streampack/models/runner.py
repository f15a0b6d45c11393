"""Running somebody's model, and leaving it as it was."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from streampack.base.seeding import borrowed_generators
from streampack.errors import ConfigError
from streampack.models.pooling import sequence_head, unpooled
from streampack.models.sharding import reset_fsdp, reset_zero

_SMALL_BUFFER = 1 << 16  # counters and frequencies, which a forward pass may change, are smaller than this
_UNKNOWN_ARGUMENT = re.compile(r"unexpected keyword argument '(\w+)'")
_PROBED: list[nn.Module] = []


class ModelFailure(Exception):
    """The model raised an error for these inputs. That error is the cause."""


class UnrunnableModelError(ConfigError):
    """The probe cannot get logits from the model, and so knows nothing of it."""


def is_probing() -> bool:
    """Whether a model is under test, and so must get its inputs as they are."""
    return bool(_PROBED)


def unwrap(model: nn.Module) -> nn.Module:
    """The model without compilation, and without DDP, which would wait for a backward pass. FSDP stays."""
    if not isinstance(model, nn.Module):
        raise UnrunnableModelError(
            f"model is a {type(model).__name__}. Pass the torch module that you train."
        )
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def find_config(model: nn.Module) -> Any:
    """The outermost transformers config in the model, or None."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((config for config in configs if hasattr(config, "get_text_config")), None)


def owners_of_config(model: nn.Module) -> list[Any]:
    """Return the modules that hold the outermost config, from the outside in."""
    config = find_config(model)
    return [each for each in model.modules() if config is not None and vars(each).get("config") is config]


def stock_model(model: nn.Module) -> Any:
    """Return the transformers model inside wrappers such as PEFT's and DDP, or None."""
    return next((each for each in owners_of_config(model) if hasattr(type(each), "base_model_prefix")), None)


def layer_settings(config: Any, name: str) -> list[Any]:
    """Return a setting of the config's text part: one value, or one for each layer that has its own."""
    text: Any = None if config is None else config.get_text_config()
    parts = text.per_layer_config if name in (getattr(text, "per_layer_attributes", None) or ()) else [text]
    return [value for part in parts if (value := getattr(part, name, None)) is not None]


def text_setting(config: Any, name: str) -> Any:
    """Return a setting of the config's text part, or None. The layers that have it must agree."""
    first, *others = layer_settings(config, name) or [None]
    if any(other != first for other in others):
        raise ConfigError(
            f"The model's layers differ in their {name}, so Streampack cannot show that it keeps packed "
            "samples apart. Leave out model=, and call it yourself on one sample at a time."
        )
    return first


def logits_of(output: Any) -> torch.Tensor:
    """The logits in a transformers output, a dict, a tuple or a bare tensor."""
    if isinstance(output, Mapping):
        candidates = [output.get("logits")]
    else:
        candidates = list(output) if isinstance(output, tuple | list) else [getattr(output, "logits", output)]
    for value in candidates:
        if isinstance(value, torch.Tensor) and value.ndim == 3:
            return value
    raise ConfigError("The model returned no logits of the shape [rows, width, vocabulary].")


def loss_of(output: Any) -> torch.Tensor | None:
    if isinstance(output, tuple | list):
        loss = output[0]
    else:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None


class ModelRunner:
    """A model under test. `left_out` gathers the arguments that it has turned out not to take."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrap(model)
        self.config = find_config(self.model)
        owner = next(iter(owners_of_config(self.model)), self.model)
        self.name = type(owner).__name__.removeprefix("FSDP")
        weights = [weight for weight in self.model.parameters() if weight.is_floating_point()]
        # Offloaded weights are on `meta` until a hook brings them.
        devices = [weight.device for weight in weights if not weight.is_meta] or [torch.device("cpu")]
        self.device, self.dtype = devices[0], weights[0].dtype if weights else torch.float32
        self._accelerators = sorted({device.index or 0 for device in devices if device.type != "cpu"})
        self.has_8_bit_weights = any(weight.dtype == torch.int8 for weight in self.model.parameters())
        self.left_out: set[str] = set()
        self.head = sequence_head(self.model)

    def setting(self, name: str) -> Any:
        return text_setting(self.config, name)

    @property
    def has_flash_attention(self) -> bool:
        """Whether any part of the model uses flash attention."""
        configs = (vars(module).get("config") for module in self.model.modules())
        return any("flash" in str(getattr(config, "_attn_implementation", "")) for config in configs)

    def _call(self, **inputs: Any) -> Any:
        """A head for whole sequences shows what it reads at each token, which the trials take for logits."""
        with unpooled(self.head, hidden=True):
            return self.model(**inputs)

    def run(self, inputs: Mapping[str, Any], call: Callable[..., Any] | None = None) -> Any:
        """One forward pass. Each starts from the same random state, in case some dropout stays on."""
        while True:
            given = {name: value for name, value in inputs.items() if name not in self.left_out}
            try:
                with self.same_randomness(), self._precision():
                    return (call or self._call)(**given)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # models raise every kind
                reset_fsdp(self.model)
                reset_zero(self.model)
                unknown = _UNKNOWN_ARGUMENT.search(str(error)) if isinstance(error, TypeError) else None
                if unknown is None or unknown[1] not in given.keys() - {"input_ids"}:
                    first_line = (str(error).strip().splitlines() or [""])[0][:200].rstrip(". ")
                    raise ModelFailure(f"it raises {type(error).__name__} ({first_line})") from error
                self.left_out.add(unknown[1])

    @contextlib.contextmanager
    def same_randomness(self) -> Iterator[None]:
        """What is drawn inside is put back."""
        kind = self.device.type if self._accelerators else "cuda"
        with borrowed_generators(), torch.random.fork_rng(self._accelerators, device_type=kind):
            yield

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Flash attention takes no float32, so a model with such weights can only train under autocast."""
        kind = self.device.type
        if self.dtype == torch.float32 and self.has_flash_attention and not torch.is_autocast_enabled(kind):
            return torch.autocast(kind, torch.bfloat16, cache_enabled=False)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def untouched(self, plain_inputs: Mapping[str, Any]) -> Iterator[None]:
        """Evaluation mode without gradients, compilation or warnings. Afterwards all is as it was."""
        modules = list(self.model.modules())
        modes = [module.training for module in modules]
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= _SMALL_BUFFER
        ]
        weights = [
            (weight, weight._version) for weight in self.model.parameters() if not weight.is_inference()
        ]
        is_compiled = "torch._dynamo" in sys.modules
        eager = torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()
        with eager, torch.no_grad(), warnings.catch_warnings(action="ignore"):
            _PROBED.append(self.model)
            try:
                for module in modules:
                    module.training = False
                yield
            finally:
                _PROBED.pop()
                for module, mode in zip(modules, modes, strict=True):
                    module.training = mode
                if any(modes) and any(weight._version != version for weight, version in weights):
                    # RWKV scales its weights for evaluation, and scales them back in its next training pass.
                    with contextlib.suppress(ModelFailure):
                        self.run(plain_inputs)
                reset_fsdp(self.model)
                for module, name, buffer, saved in buffers:
                    if not buffer.is_inference() and not buffer.is_meta and not torch.equal(buffer, saved):
                        buffer.copy_(saved)
                    if getattr(module, name).dtype == buffer.dtype:  # FSDP casts buffers in its first pass
                        setattr(module, name, buffer)
                torch.clear_autocast_cache()  # its copies of the weights carry no gradient
