import pytest

from streampack import PackedLoader
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError
from streampack.records.shapes.content import Document, Example
from streampack.records.tokenizers.tokenizer import tokenizer_of
from tests.catalog.raw_text import END, documents, pieces_of, put, text_config

PREFIX, SUFFIX, MIDDLE = 264, 263, 265
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def restored(ids):
    """The text, and its order."""
    assert ids.pop() == END
    if ids[0] != PREFIX:
        return bytes(ids).decode(), "plain"
    suffix, middle = ids.index(SUFFIX), ids.index(MIDDLE)
    parts = [bytes(part).decode() for part in (ids[1:suffix], ids[middle + 1 :], ids[suffix + 1 : middle])]
    return "".join(parts), "prefix first" if parts[0] else "suffix first"


def test_the_shares_hold_and_a_text_is_cut_alike_wherever_it_lies(tmp_path):
    texts = documents("a long enough text, of which few cuts fall on the very first character", 600)
    put(tmp_path / "one.jsonl", texts)
    put(tmp_path / "other.parquet", texts[::-1])

    def read(name, **options):
        config = text_config(tmp_path / name, tmp_path / "cache", fim_rate=0.6, fim_spm_rate=0.25, **options)
        return sorted(pieces_of(PackedLoader(config)))

    assert read("one.jsonl") == read("other.parquet") != read("one.jsonl", seed=1)
    whole, orders = zip(*map(restored, read("one.jsonl")), strict=True)
    assert sorted(whole) == sorted(texts)
    shares = [orders.count(order) / 600 for order in ("plain", "prefix first", "suffix first")]
    assert shares == pytest.approx([0.4, 0.45, 0.15], abs=0.06)


def test_a_tokenizers_own_markers_are_found_and_spelt_ones_stay_text(build_tokenizer):
    loaded = build_tokenizer(add_bos=True)
    with pytest.raises(ConfigError, match="needs three of the tokenizer's added tokens"):
        tokenizer_of(PrepareConfig(tokenizer=loaded, fim_rate=1))
    loaded.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer = tokenizer_of(PrepareConfig(tokenizer=loaded, fim_rate=1, fim_spm_rate=0))
    texts = ["Hi there, it is fine today.", 'Write "<|fim_middle|>" there.']
    cut, spelt = (
        each["input_ids"] for each in tokenizer.encode([Example("text", Document(t)) for t in texts])
    )
    prefix, _, rest = tokenizer.decode(cut).removeprefix("<s>" + MARKERS[0]).partition(MARKERS[1])
    suffix, _, middle = rest.removesuffix("<|im_end|>").partition(MARKERS[2])
    markers = loaded.convert_tokens_to_ids(MARKERS)
    assert prefix + middle + suffix == texts[0] and [each for each in cut if each in markers] == markers
    assert texts[1] in tokenizer.decode(spelt) and set(markers).isdisjoint(spelt)
