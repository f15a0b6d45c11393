"""What the writer needs of a tokenizer, the built-in one of bytes, and loading any other.

    <|tools|>JSON<|end|><|user|>TEXT<|end|><|assistant|><|think|>TEXT<|answer|>TEXT<|call|>JSON<|end|>

No text can spell a control token. Stored datasets depend on these ids: never change them.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from streampack.base.garbage import loading_for_good
from streampack.config.prepare import PrepareConfig, check_processor_options
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.media.processor import ProcessorInfo
from streampack.records.shapes.content import Conversation, Document, Example, Message, Pieces
from streampack.records.tokenizers.dropped import LOST_NAMES, named_roles
from streampack.records.tokenizers.fim import REARRANGED, FillInMiddle
from streampack.records.tokenizers.hf_tokenizer import HuggingFaceTokenizer

_CONTROLS = ("pad", "end", "system", "user", "assistant", "tool", "tools", "call", "think", "answer")
_IDS = {name: np.array([256 + number], np.uint16) for number, name in enumerate(_CONTROLS)}
_MARKERS = {f"<|{name}|>": ids for name, ids in _IDS.items()}
_IDS["developer"] = _IDS["system"]


class ByteTokenizer:
    info = TokenizerInfo(
        name="bytes",
        fingerprint=hashlib.sha256(" ".join(("bytes", *_CONTROLS)).encode()).hexdigest()[:32],
        vocab_size=256 + len(_CONTROLS),
        pad_token_id=256,
    )
    rules = ""
    processor: ProcessorInfo | None = None

    def __init__(self, fim: FillInMiddle | None = None) -> None:
        self._fim = fim

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        results: list[dict[str, np.ndarray] | InputError] = []
        for example in examples:
            if isinstance(example.content, Document):
                results.append(
                    self._rearranged(example, example.content) or _encode_document(example.content)
                )
            elif isinstance(example.content, Conversation):
                if example.content.variables:
                    example.notes.add(
                        "'chat_template_kwargs' has no effect, as the 'bytes' tokenizer has no template"
                    )
                if named_roles(example.content):
                    example.notes.add(LOST_NAMES)
                results.append(_encode_chat(example.content))
        return results

    def _rearranged(self, example: Example, document: Document) -> dict[str, np.ndarray] | None:
        if not (self._fim and document.pieces is None and (parts := self._fim.arrange(document.text))):
            return None
        example.notes.add(REARRANGED)
        arrays = [_MARKERS[text] if is_marker else _bytes(text) for text, is_marker in parts]
        return {"input_ids": np.concatenate([*arrays, _IDS["end"]])}

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        pieces = []
        for is_byte, run in groupby(map(int, ids), key=lambda token: token < 256):
            if is_byte:
                pieces.append(bytes(run).decode(errors="replace"))
            else:
                pieces += [f"<|{_CONTROLS[token - 256]}|>" for token in run]
        return "".join(pieces)


def _bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _json(value: object) -> np.ndarray:
    return _bytes(json.dumps(value, ensure_ascii=False))


def _fields(pieces: Sequence[tuple[np.ndarray, bool]]) -> dict[str, np.ndarray]:
    flags = np.array([trained for _, trained in pieces], np.uint8)
    mask = np.repeat(flags, [len(ids) for ids, _ in pieces])
    return {"input_ids": np.concatenate([ids for ids, _ in pieces]), "loss_mask": mask}


def _encode_document(document: Document) -> dict[str, np.ndarray]:
    if document.pieces is None:
        return {"input_ids": np.concatenate([_bytes(document.text), _IDS["end"]])}
    pieces = [(_bytes(text), trained) for text, trained in document.pieces]
    return _fields([*pieces, (_IDS["end"], pieces[-1][1])])


def _body(message: Message, trained: bool, texts: Pieces | None) -> list[tuple[np.ndarray, bool]]:
    before = []
    if "reasoning_content" in message:
        before = [_IDS["think"], _bytes(message["reasoning_content"]), _IDS["answer"]]
    after = [ids for call in message.get("tool_calls", ()) for ids in (_IDS["call"], _json(call["function"]))]
    return [
        *((ids, trained) for ids in before),
        *((_bytes(text), trained and flag) for text, flag in texts or [(message["content"], True)]),
        *((ids, trained) for ids in (*after, _IDS["end"])),
    ]


def _encode_chat(chat: Conversation) -> dict[str, np.ndarray]:
    head = [_IDS["tools"], _json(chat.tools), _IDS["end"]] if chat.tools else []
    pieces = [(ids, chat.train_prompts) for ids in head]
    weights, piece_weights = chat.trained_weights, {}
    for index, (message, trained) in enumerate(zip(chat.messages, chat.trained, strict=True)):
        trained = trained if message["role"] == "assistant" else chat.train_prompts
        pieces.append((_IDS[message["role"]], chat.train_prompts))
        first = len(pieces)
        pieces += _body(message, trained, chat.pieces.get(index))
        if index in weights:
            piece_weights.update(dict.fromkeys(range(first, len(pieces)), weights[index]))
    fields = _fields([*pieces, (_IDS["assistant"], False)] if chat.is_prompt else pieces)
    if weights:
        factors = np.array([piece_weights.get(at, 1) for at in range(len(pieces))], np.float32)
        fields[LOSS_WEIGHT] = factors.repeat([len(ids) for ids, _ in pieces])
    return fields


class Tokenizer(Protocol):
    """Picklable, so that worker processes need no download."""

    info: TokenizerInfo
    processor: ProcessorInfo | None  # if it takes media
    rules: str  # all besides the vocabulary that decides the tokens, such as the chat template

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        """Return each example's `input_ids`, with any mask, weights and spans; or why it has none."""

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text of the tokens, special ones included."""


def tokenizer_of(config: PrepareConfig) -> Tokenizer | None:
    """Return the tokenizer of the config's `processor` or `tokenizer`.

    Token ids need none, even with a `ProcessorInfo`.
    """
    check_processor_options(config)
    if config.processor is not None:
        return (
            None if isinstance(config.processor, ProcessorInfo) else HuggingFaceTokenizer.of_processor(config)
        )
    return None if config.tokenizer is None else load_tokenizer(config.tokenizer, config)


@loading_for_good()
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
    return ByteTokenizer(FillInMiddle.of(config, _MARKERS, ("<|think|>", "<|call|>", "<|answer|>")))
