"""Digests that tell Hugging Face tokenizers apart. Manifests store them: never change them."""

import hashlib
import json
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii
from typing import Any

_RULE_SECTIONS = ("added_tokens", "normalizer", "pre_tokenizer", "model")


def fingerprint(saved: Mapping[str, Any]) -> str:
    """Return a digest of all that turns text into ids. `saved` is the content of a tokenizer.json."""
    return _digest(_text([saved[section] for section in _RULE_SECTIONS]))


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    """Return a digest of what each id means.

    Unlike the fingerprint, it does not depend on how a library saves its rules.
    """
    return _digest(_text(dict(vocabulary)))


def both_digests(saved: Mapping[str, Any], vocabulary: Mapping[str, int]) -> tuple[str, str]:
    """Return the two above. Most of the work is to sort a vocabulary, which is done once if they share it."""
    model = saved["model"]
    if max(model) != "vocab" or model["vocab"] != vocabulary:
        return fingerprint(saved), vocabulary_digest(vocabulary)
    entries = [f"{encode_basestring_ascii(token)}: {vocabulary[token]}" for token in sorted(vocabulary)]
    text = "{" + ", ".join(entries) + "}"  # as `_text` gives it, in less time
    rules = [saved[section] for section in _RULE_SECTIONS[:-1]]
    before, _, after = _text([*rules, model | {"vocab": None}]).rpartition("null")
    return _digest(before + text + after), _digest(text)


def named_templates(templates: Any) -> dict[str, str]:
    """Return a `chat_template` of any form by its uses: `default`, and `tool_use` where there are two."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, check_circular=False)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
