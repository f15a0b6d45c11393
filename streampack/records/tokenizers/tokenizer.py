"""What the writer needs of a tokenizer, and how to get one by name."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from streampack.config.prepare import PrepareConfig, check_picture_options
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.processor_info import ProcessorInfo
from streampack.records.shapes.content import Example
from streampack.records.tokenizers.byte_tokenizer import ByteTokenizer
from streampack.records.tokenizers.hf_tokenizer import HuggingFaceTokenizer


class Tokenizer(Protocol):
    """Picklable, so that worker processes need no download."""

    info: TokenizerInfo
    processor: ProcessorInfo | None  # if it takes pictures
    rules: str  # all besides the vocabulary that decides the tokens, such as the chat template

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        """Return each example's `input_ids` and any `loss_mask` and `pictures`, or why it has none."""

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text of the tokens, special ones included."""


def tokenizer_of(config: PrepareConfig) -> Tokenizer | None:
    """Return the tokenizer of the config's `processor` or `tokenizer`.

    Token ids need none, even with a `ProcessorInfo`.
    """
    check_picture_options(config)
    if config.processor is not None:
        return (
            None if isinstance(config.processor, ProcessorInfo) else HuggingFaceTokenizer.of_processor(config)
        )
    return None if config.tokenizer is None else load_tokenizer(config.tokenizer, config)


def load_tokenizer(name: Any, config: PrepareConfig | None = None) -> Tokenizer:
    """Return the built-in `bytes` tokenizer, or a Hugging Face one from a name, a folder or an object.

    Its template and the rules for special tokens come from the config.
    """
    config = config or PrepareConfig()
    if name != "bytes":
        return HuggingFaceTokenizer.of_tokenizer(
            os.fspath(name) if isinstance(name, os.PathLike) else name, config
        )
    if config.chat_template is not None:
        raise ConfigError(
            "The 'bytes' tokenizer has its own chat layout. "
            "Leave " + Option("prepare.chat_template") + " out, or name another tokenizer."
        )
    return ByteTokenizer()
