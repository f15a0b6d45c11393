"""Digests that tell Hugging Face tokenizers apart. Manifests store them: never change them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_RULE_SECTIONS = ("added_tokens", "normalizer", "pre_tokenizer", "model")


def fingerprint(saved: Mapping[str, Any]) -> str:
    """Return a digest of all that turns text into ids. `saved` is the content of a tokenizer.json."""
    return _digest([saved[section] for section in _RULE_SECTIONS])


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    """Return a digest of what each id means.

    Unlike the fingerprint, it does not depend on how a library saves its rules.
    """
    return _digest(dict(vocabulary))


def named_templates(templates: Any) -> dict[str, str]:
    """Return a `chat_template` of any form by its uses: `default`, and `tool_use` where there are two."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, check_circular=False).encode()).hexdigest()[:32]
