"""Whether a model's tokenizer is the one that wrote the shards."""

import json
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from streampack.errors import ConfigError, warn
from streampack.formats.manifest import TokenizerInfo
from streampack.models.runner import find_config
from streampack.records.tokenizers.identity import fingerprint, named_templates, vocabulary_digest


class WrongTokenizerError(ConfigError):
    """The ids in the shards mean other tokens to the model."""


def check_tokenizer(written: Mapping[str, TokenizerInfo], tokenizer: Any) -> None:
    """Refuse another vocabulary, and warn of another chat template. `written` is keyed by folder."""
    templates = named_templates(getattr(tokenizer, "chat_template", None))
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if not written or not hasattr(tokenizer, "get_vocab"):
        return
    vocabulary = tokenizer.get_vocab()
    if vocabulary.keys() <= set(getattr(tokenizer, "all_special_tokens", ())):
        return  # a stand-in for a trainer that insists on one: it can spell nothing
    name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
    for folder, info in written.items():
        if not _is_same(info, tokenizer, vocabulary):
            raise WrongTokenizerError(
                f"{folder} was written with the tokenizer {info.name!r} ({info.vocab_size:,} ids), but the "
                f"model's is {name!r} ({len(vocabulary):,} ids), to which those ids mean other tokens. Write "
                "the shards again with the model's tokenizer, or pass the one that wrote them."
            )
        # An exported template may set its variables in front of the one that wrote the shards.
        if not all(
            templates.get(use, "").endswith(text) for use, text in (info.chat_templates or {}).items()
        ):
            warn(
                f"The conversations in {folder} were written with a chat template that the tokenizer "
                f"{name!r} does not have, so a saved model would be prompted in another way than it was "
                "trained. Save it with streampack.integrations.prompting.save_as_trained(model, loader, "
                "folder).",
                stacklevel=2,
            )


def check_own_tokenizer(model: Any, written: Mapping[str, TokenizerInfo]) -> None:
    """As `check_tokenizer`, with the tokenizer that lies beside the model's weights, if there is one."""
    try:
        check_tokenizer(written, own_tokenizer(model, written))
    except WrongTokenizerError as error:
        raise WrongTokenizerError(
            f"{error} If this is meant, make the loader with check_tokenizer=False."
        ) from None


def _is_same(info: TokenizerInfo, tokenizer: Any, vocabulary: Mapping[str, int]) -> bool:
    """Tokens that were added after those of the shards, such as a pad token, change nothing."""
    if info.vocabulary is not None:
        known = {token: number for token, number in vocabulary.items() if number < info.vocab_size}
        return vocabulary_digest(known) == info.vocabulary
    if not hasattr(tokenizer, "backend_tokenizer"):
        return len(vocabulary) >= info.vocab_size and info.name != "bytes"
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < info.vocab_size]
    return fingerprint(saved) == info.fingerprint


def own_tokenizer(model: Any, written: Mapping[str, TokenizerInfo]) -> Any:
    """The tokenizer that lies beside the model's weights on this machine, or None. Nothing is downloaded."""
    config: Any = find_config(model) if written and isinstance(model, nn.Module) else None
    if not (name := getattr(config, "name_or_path", "")):
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.fspath(name), local_files_only=True, trust_remote_code=False
        )
    except Exception:  # the cache, the files and the converters each raise kinds of their own
        return None
    size = next(iter(written.values())).vocab_size
    was_resized = getattr(config.get_text_config(), "vocab_size", None) == size != len(tokenizer)
    return None if was_resized else tokenizer
