"""The built-in tokenizer: one token for each UTF-8 byte, and a chat layout that needs no template.

    <|tools|>JSON<|end|><|user|>TEXT<|end|><|assistant|><|think|>TEXT<|answer|>TEXT<|call|>JSON<|end|>

No text can spell a control token. Stored datasets depend on these ids: never change them.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from streampack.errors import InputError
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.processor_info import ProcessorInfo
from streampack.records.shapes.content import Conversation, Document, Example, Message, Pieces

_CONTROLS = ("pad", "end", "system", "user", "assistant", "tool", "tools", "call", "think", "answer")
_IDS = {name: np.array([256 + number], np.uint16) for number, name in enumerate(_CONTROLS)}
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

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        results: list[dict[str, np.ndarray] | InputError] = []
        for example in examples:
            if isinstance(example.content, Document):
                results.append(_encode_document(example.content))
            elif isinstance(example.content, Conversation):
                if example.content.variables:
                    example.notes.add(
                        "'chat_template_kwargs' has no effect, as the 'bytes' tokenizer has no template"
                    )
                results.append(_encode_chat(example.content))
        return results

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
    for index, (message, trained) in enumerate(zip(chat.messages, chat.trained, strict=True)):
        trained = trained if message["role"] == "assistant" else chat.train_prompts
        pieces.append((_IDS[message["role"]], chat.train_prompts))
        pieces += _body(message, trained, chat.pieces.get(index))
    return _fields(pieces)
