"""The tokenizer or processor to save with a model, so that it is prompted as it was trained."""

import contextlib
import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

from streampack.errors import ConfigError, require
from streampack.formats.manifest import TokenizerInfo
from streampack.loader.loader import PackedLoader
from streampack.media.kinds import KINDS
from streampack.models.tokenizer import WrongTokenizerError

__all__ = ["tokenizer_as_trained"]


def tokenizer_as_trained(loader: PackedLoader, tokenizer: Any = None) -> Any:
    """Give a tokenizer or processor the chat template, its variables and the media settings of the data.

    It is changed in place and returned; call its `save_pretrained` with the model's folder. Without one,
    the one that wrote the shards is loaded from this machine.
    """
    if tokenizer is None and (tokenizer := find_tokenizer(loader)) is None:
        raise ConfigError(
            "The tokenizer or processor that wrote the shards is not on this machine, or needs "
            "torchvision. Load it, and pass it: tokenizer_as_trained(loader, tokenizer)."
        )
    adopt_settings(loader, tokenizer)
    loader.check_tokenizer(tokenizer)
    return tokenizer


def adopt_settings(loader: PackedLoader, tokenizer: Any) -> None:
    """Data that was written with several chat templates has no right one, so the tokenizer keeps its own."""
    inner = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one, with a template of its own
    written = [info for info in loader.feed.demands().tokenizers.values() if info.chat_templates]
    if len(written) == 1 and hasattr(inner, "chat_template"):
        tokenizer.chat_template = inner.chat_template = _template_of(written[0], inner.special_tokens_map)
    trained = loader.feed.shape.processor
    for kind in KINDS:
        if trained and kind.placeholder_id(trained) is not None:
            kind.adopt_settings(tokenizer, trained)


def _template_of(info: TokenizerInfo, special_tokens: Mapping[str, Any]) -> str | dict[str, str]:
    """The variables become defaults, which a caller can override. Jinja drops the newline after a block."""
    preamble = ""
    for name, value in (info.template_variables or {}).items():
        default = f"{{% set {name} = {value!r} %}}"
        is_always_passed = name in special_tokens
        preamble += default if is_always_passed else f"{{% if {name} is not defined %}}{default}{{% endif %}}"
        preamble += "\n"
    templates = {use: preamble + source for use, source in (info.chat_templates or {}).items()}
    return templates["default"] if templates.keys() == {"default"} else templates


def find_tokenizer(loader: PackedLoader, names: Iterable[str] = ()) -> Any:
    """Return a tokenizer that fits the shards, or for media a processor, with their settings; or None.

    It is sought under `names`, then as the config and the shards name it. Nothing is downloaded.
    """
    if not (written := [info.name for info in loader.feed.demands().tokenizers.values()]):
        return None
    prepare, has_media = loader.config.prepare, loader.feed.shape.processor is not None
    configured: Any = prepare and (prepare.processor or prepare.tokenizer)
    for source in filter(None, (*names, configured, *written)):
        is_name = isinstance(source, str | os.PathLike)
        tokenizer = _load(source, has_media) if is_name else copy.deepcopy(source)
        if hasattr(tokenizer, "tokenizer" if has_media else "save_pretrained"):
            adopt_settings(loader, tokenizer)
            with contextlib.suppress(WrongTokenizerError):
                loader.check_tokenizer(tokenizer)
                return tokenizer
    return None


def _load(name: str | os.PathLike[str], has_media: bool) -> Any:
    transformers = require("transformers", "hf")
    kind = transformers.AutoProcessor if has_media else transformers.AutoTokenizer
    try:
        loaded = kind.from_pretrained(os.fspath(name), local_files_only=True, trust_remote_code=False)
    except Exception:  # the cache, the files and the converters each raise kinds of their own
        return None
    # A folder with only a model's config can give a tokenizer that has nothing but its special tokens.
    inner = getattr(loaded, "tokenizer", loaded)
    return loaded if len(inner) > len(inner.all_special_tokens) else None
