"""Ids and places that are worked out equal those that the tokenizer gives."""

import json
import random

import pytest

from streampack.records.tokenizers.encoder import TextEncoder

WORDS = [
    "Hi",
    " there",
    "é",
    "e\u0301",
    "😀",
    "中文",
    "\n",
    "  ",
    "12",
    "\x04",
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    "<",
]


def check(tokenizer, changes, is_quick):
    encoder, rng = TextEncoder(json.loads(tokenizer.backend_tokenizer.to_str()) | changes), random.Random(0)
    assert (encoder._sizes is not None) == is_quick
    for _ in range(60):
        start = "".join(rng.choices(WORDS, k=rng.randrange(8)))
        texts = [start + "".join(rng.choices(WORDS, k=rng.randrange(8))) for _ in range(rng.randrange(1, 5))]
        for text, found in zip(texts, encoder.encode(texts, True), strict=True):
            own = encoder.backend.encode(text, add_special_tokens=False)
            assert found.ids.tolist() == own.ids, text
            assert [(found.starts[at], found.ends[at]) for at in range(len(own))] == own.offsets, text


@pytest.mark.parametrize(("normalizer", "is_quick"), [(None, True), ("NFC", True), ("Lowercase", False)])
def test_on_a_small_vocabulary(build_tokenizer, normalizer, is_quick):
    check(
        build_tokenizer(words="Hi there é 中文 😀"),
        {"normalizer": normalizer and {"type": normalizer}},
        is_quick,
    )


def test_tokens_that_swallow_spaces_are_left_to_the_tokenizer(build_tokenizer):
    check(build_tokenizer(specials=["<|im_"]), {}, False)


def test_on_a_real_vocabulary_that_lacks_some_bytes(smollm):
    check(smollm, {}, True)
