"""A tokenizer's digests and its bare copy are made by short cuts, and equal those of the plain way."""

import hashlib
import json
import pickle
import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from streampack.records.tokenizers.tokenizer import load_tokenizer

TOKENS = ["<unk>", "x", "null", "z", "é", '"', "\\", "\x7f", "😀", "\uffff", "a b", "a", "a!", "xz", "<s>"]
IDS = {token: number for number, token in enumerate(TOKENS)}
MODELS = {
    "bpe": lambda: models.BPE(IDS, [("x", "z")]),
    "two tokens with one id": lambda: models.WordLevel(IDS | {"y": IDS["z"]}, "<unk>"),
    "wordpiece": lambda: models.WordPiece(IDS, unk_token="<unk>"),
    "unigram": lambda: models.Unigram([(token, -1.0) for token in TOKENS], 0),
}


class OwnVocabulary(PreTrainedTokenizerFast):
    def get_vocab(self):
        return super().get_vocab() | {"unsaved": 99}


def make(model, added, kind=PreTrainedTokenizerFast):
    backend = Tokenizer(MODELS[model]())
    backend.add_special_tokens(["<s>"])
    if added:
        backend.add_tokens([AddedToken("New", lstrip=True), AddedToken("q", single_word=True)])
        backend.add_special_tokens([AddedToken("<end>", rstrip=True)])
        backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.Fuse()
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", IDS["<s>"])])
    return kind(tokenizer_object=backend, split_special_tokens=True)


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, OwnVocabulary])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_the_digests_are_those_that_manifests_store(model, added, kind):
    tokenizer = make(model, added, kind)
    saved, info = json.loads(tokenizer.backend_tokenizer.to_str()), load_tokenizer(tokenizer).info
    rules = [saved[section] for section in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
    assert (info.fingerprint, info.vocabulary) == (digest(rules), digest(tokenizer.get_vocab()))


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_the_copy_adds_pads_and_cuts_nothing_and_leaves_the_users_tokenizer_as_it_is(model, added):
    tokenizer = make(model, added)
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=30)
    copy = load_tokenizer(tokenizer).backend
    assert json.loads(copy.to_str()) == saved | {"post_processor": None}
    plain, text = Tokenizer.from_str(copy.to_str()), "<s>xz NEW q<end>  é a"
    assert copy.encode(text).ids == plain.encode(text).ids and copy.encode(text).ids[0] == IDS["<s>"]
    assert tokenizer("x")["input_ids"] == [IDS["<s>"], IDS["x"]]


def test_a_worker_has_the_very_scores_that_this_process_has():
    """Some floats come back from JSON with another last bit, and ties then fall otherwise."""
    rng = random.Random(0)
    scores = [(token, -20 * rng.random()) for token in (*TOKENS, *map(str, range(200)))]
    backend = Tokenizer(models.Unigram(scores, 0))
    own = PreTrainedTokenizerFast(tokenizer_object=backend)
    own.backend_tokenizer.model = backend.model  # as its classes build one, with no JSON between
    here = load_tokenizer(own)
    assert pickle.loads(pickle.dumps(here)).backend.to_str() == here.backend.to_str()
