"""Ids and places that are worked out equal those that the tokenizer gives."""

import json
import pickle
import random
import string

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from streampack.records.tokenizers import words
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
    saved = json.loads(tokenizer.backend_tokenizer.to_str()) | changes
    encoder, rng = TextEncoder(Tokenizer.from_str(json.dumps(saved)), saved), random.Random(0)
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


PARTS = [*WORDS, *"aZsKK' '\t\r/_<|>.0\x1c\x85\xa0", "'ll", "'r", "e", "start", "\n\n", "x y", "ſ"]  # noqa: RUF001
TO_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
ONLY_TO_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPLITTERS = [
    (True, [TO_BYTES]),
    (True, [pre_tokenizers.Digits(individual_digits=True), TO_BYTES]),
    *((True, [pre_tokenizers.Split(Regex(each), "isolated"), ONLY_TO_BYTES]) for each in words.PATTERNS),
    (True, [pre_tokenizers.Split(Regex(words.PATTERNS[0]), "removed", invert=True), ONLY_TO_BYTES]),
    (False, [ONLY_TO_BYTES]),
    (False, [pre_tokenizers.Split(Regex(r"\w+ ?"), "isolated"), ONLY_TO_BYTES]),
    (False, [pre_tokenizers.Split(Regex(words.PATTERNS[0]), "contiguous"), ONLY_TO_BYTES]),
]


def random_texts(rng, count):
    return ["".join(rng.choices(PARTS, k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def across_words():
    """Its merges span words, so only a pre-tokenizer keeps those apart. It lacks the tilde."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ONLY_TO_BYTES
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=[*string.ascii_letters], show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(random.Random(1), 2000), trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|im_end|>\n", "<|im", "|>a", "Z"])
    tokenizer.add_tokens(["x y", "K.", "\t\t", ">start"])
    return tokenizer.to_str()


@pytest.mark.parametrize("is_normalised", [False, True])
@pytest.mark.parametrize(("by_word", "steps"), SPLITTERS)
def test_words_that_are_looked_up_give_the_ids_of_the_whole_text(
    across_words, monkeypatch, by_word, steps, is_normalised
):
    monkeypatch.setattr(words, "_MOST_BYTES", 100_000)
    tokenizer, rng = Tokenizer.from_str(across_words), random.Random(0)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.NFC() if is_normalised else None
    encoder = pickle.loads(pickle.dumps(TextEncoder(tokenizer, json.loads(tokenizer.to_str()))))
    assert (encoder._words is not None) == by_word
    with_one_start = [[start + text for text in random_texts(rng, 3)] for start in random_texts(rng, 50)]
    for texts in (["a ~b c d"], *with_one_start, *(random_texts(rng, 5) for _ in range(100))):
        expected = [each.ids for each in tokenizer.encode_batch(texts)]
        assert [each.ids.tolist() for each in encoder.encode(texts, False)] == expected, texts
