"""What to save with a model, so that it is prompted, and stops, as it was trained."""

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any

from streampack.errors import ConfigError, require, warn
from streampack.formats.manifest import TokenizerInfo
from streampack.loader.loader import PackedLoader
from streampack.media.kinds import KINDS
from streampack.models.runner import unwrap
from streampack.models.tokenizer import WrongTokenizerError
from streampack.records.tokenizers.marks import TurnMarks
from streampack.records.tokenizers.template import ChatTemplate

__all__ = ["save_as_trained", "tokenizer_as_trained"]


def save_as_trained(
    model: Any, loader: PackedLoader, folder: str | os.PathLike[str], tokenizer: Any = None, **options: Any
) -> None:
    """Save a transformers model with `tokenizer_as_trained`, and have it stop where its answers ended.

    `options` go to the model's `save_pretrained`, such as the `state_dict` of a sharded model.
    """
    model = unwrap(model)
    if tokenizer is None:
        tokenizer = find_tokenizer(loader, model)
    tokenizer = tokenizer_as_trained(loader, tokenizer)
    adopt_stop_tokens(loader, tokenizer, model)
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)


def tokenizer_as_trained(loader: PackedLoader, tokenizer: Any = None) -> Any:
    """Give a tokenizer or processor the chat template, its variables and the media settings of the data.

    It is changed in place and returned; call its `save_pretrained` with the model's folder. Without one,
    the one that wrote the shards is loaded from this machine.
    """
    if tokenizer is None and (tokenizer := find_tokenizer(loader)) is None:
        raise ConfigError(
            "The tokenizer or processor that wrote the shards is not on this machine, or needs "
            "torchvision. Load it, and pass it as tokenizer=."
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


def adopt_stop_tokens(loader: PackedLoader, tokenizer: Any, model: Any) -> None:
    """Add the tokens that end the data's answers and texts to those at which the model's `generate` stops.

    A base model knows only its own end of text, which no chat holds.
    """
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    generation = getattr(model, "generation_config", None)
    written = loader.feed.demands().tokenizers
    if generation is None or not written or not hasattr(inner, "get_added_vocab"):
        return
    vocabulary, ends = inner.get_vocab(), [inner.eos_token]
    for folder, info in written.items():
        variables = inner.special_tokens_map | (info.template_variables or {})
        for source in (info.chat_templates or {}).values():
            try:
                stops = TurnMarks(ChatTemplate(source, variables), inner.get_added_vocab()).final_stops
            except ConfigError:  # it is for another use, such as retrieval, and wrote no chat
                continue
            ends += stops
            if not any(stop in vocabulary for stop in stops):
                warn(
                    f"The chat template of {folder} ends an answer with no token of the tokenizer, so the "
                    "model will not stop by itself. Give generate stop_strings, or train with a template "
                    "whose answers end with the tokenizer's EOS token.",
                    stacklevel=2,
                )
    own = generation.eos_token_id
    known = [own] if isinstance(own, int) else list(own or ())
    ids = list(dict.fromkeys([*known, *(vocabulary[token] for token in ends if token in vocabulary)]))
    if ids != known:
        generation.eos_token_id = ids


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


def find_tokenizer(loader: PackedLoader, model: Any = None) -> Any:
    """Return a tokenizer that fits the shards, or for media a processor, with their settings; or None.

    It is sought beside the model's weights, then as the config and the shards name it. Nothing is downloaded.
    """
    if not (written := [info.name for info in loader.feed.demands().tokenizers.values()]):
        return None
    prepare, has_media = loader.config.prepare, loader.feed.shape.processor is not None
    configured: Any = prepare and (prepare.processor or prepare.tokenizer)
    own_name = getattr(getattr(model, "config", None), "name_or_path", "")
    for source in filter(None, (own_name, configured, *written)):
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
