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
from streampack.prepare.records.content import Conversation, Document, Example, Message
from streampack.shards.manifest import TokenizerInfo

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

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        results: list[dict[str, np.ndarray] | InputError] = []
        for example in examples:
            if isinstance(example.content, Document):
                results.append({"input_ids": np.concatenate([_bytes(example.content.text), _IDS["end"]])})
            elif isinstance(example.content, Conversation):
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


def _body(message: Message) -> list[np.ndarray]:
    pieces = [_bytes(message["content"])]
    if "reasoning_content" in message:
        pieces = [_IDS["think"], _bytes(message["reasoning_content"]), _IDS["answer"], *pieces]
    for call in message.get("tool_calls", ()):
        pieces += [_IDS["call"], _json(call["function"])]
    return [*pieces, _IDS["end"]]


def _encode_chat(chat: Conversation) -> dict[str, np.ndarray]:
    pieces = [_IDS["tools"], _json(chat.tools), _IDS["end"]] if chat.tools else []
    flags = [chat.train_prompts] * len(pieces)
    for message, trained in zip(chat.messages, chat.trained, strict=True):
        body = _body(message)
        pieces += [_IDS[message["role"]], *body]
        flags.append(chat.train_prompts)
        flags += [trained if message["role"] == "assistant" else chat.train_prompts] * len(body)
    mask = np.repeat(np.array(flags, np.uint8), [len(piece) for piece in pieces])
    return {"input_ids": np.concatenate(pieces), "loss_mask": mask}
