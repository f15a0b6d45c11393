import numpy as np
import pytest

from streampack import PackedLoader, ShardWriter
from streampack.errors import ConfigError
from streampack.formats.manifest import TokenizerInfo
from streampack.records.tokenizers.byte_tokenizer import ByteTokenizer
from streampack.report.report import make_report
from streampack.report.samples import cut_stretches
from streampack.report.subject import open_subject
from tests.support import make_config, make_samples, random_lengths, write_dataset, write_lengths


def show(folder, count, *overrides, width=None, **options):
    return make_report(open_subject(str(folder), overrides, width), overview=False, show=count, **options)


def stretches(sample):
    return [(stretch.text, stretch.trained) for stretch in sample.stretches]


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_the_marks_on_a_steps_ids_are_the_loaders_labels(tmp_path, compress):
    write_lengths(tmp_path, random_lengths(9, 100), compress=compress)
    config = make_config(tmp_path, packing={"overlong": "split"}, loader={"batch_size": 20})
    (batch,) = PackedLoader(config)
    report = show(tmp_path, 99, "packing.overlong=split", "loader.batch_size=20", width=64, step=0)
    rows = batch.samples()
    assert len(report.samples) > 9 and "name no tokenizer" in report.notes[0]
    for sample, ids, labels in zip(report.samples, rows["input_ids"], rows["labels"], strict=True):
        shown = [(int(token), trained) for text, trained in stretches(sample) for token in text.split()]
        assert shown == list(zip(ids.tolist(), (labels != -100).tolist(), strict=True))


def test_each_source_of_a_blend_is_shown_in_turn(tmp_path):
    write_dataset(tmp_path / "a", [make_samples([3], "a"), make_samples([3, 3], "b")])
    write_dataset(tmp_path / "c", [make_samples([3], "c")])
    sources = f"data.sources=[{{path: {tmp_path}/a, weight: 1}}, {{path: {tmp_path}/c, weight: 1}}]"
    assert [sample.key for sample in show(tmp_path, 9, sources).samples] == ["a0", "c0", "b0", "b1"]


def test_a_character_is_not_cut_in_two():
    ids = np.frombuffer("日本 ok".encode(), np.uint8)
    found = cut_stretches(ids, np.array([0, 1, 1, 1, 1, 1, 0, 1, 1], bool), ByteTokenizer())
    assert [(part.text, part.trained) for part in found] == [("日本", True), (" ", False), ("ok", True)]


def test_a_tokenizer_that_drops_leading_spaces_loses_none(tmp_path):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = {word: number for number, word in enumerate(["<unk>", "</s>", "▁red", "▁green", "▁blue"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        tmp_path / "t"
    )
    with ShardWriter(tmp_path / "data", str(tmp_path / "t")) as writer:
        writer.write({"input_ids": [2, 3, 4, 2], "loss_mask": [0, 0, 1, 1]})
    assert stretches(show(tmp_path / "data", 1).samples[0]) == [("red green", False), (" blue red", True)]


def test_a_tokenizer_that_does_not_fit_never_decodes(tmp_path):
    sample = {"__key__": "k", "input_ids": np.array([104, 105, 900])}
    write_dataset(tmp_path / "changed", [[sample]], tokenizer=TokenizerInfo("bytes", "other", 1000))
    report = show(tmp_path / "changed", 1)
    assert stretches(report.samples[0]) == [("104", False), ("105 900", True)]
    assert "another vocabulary" in report.notes[0]
    write_dataset(tmp_path / "unnamed", [[sample]])
    with pytest.raises(ConfigError, match="266 tokens, but the shards hold id 900"):
        show(tmp_path / "unnamed", 1, tokenizer="bytes")
