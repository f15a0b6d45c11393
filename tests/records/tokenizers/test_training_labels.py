"""What a trainer finally sees of a written chat."""

import pytest

from streampack import PackedLoader, ShardWriter, StreampackError
from tests.write.support import chat


def loader(folder, width, **packing):
    packing = {"max_input_seq_length": width, **packing}
    return PackedLoader({"data": {"sources": str(folder)}, "packing": packing, "loader": {"num_workers": 0}})


def trained_tokens(batches):
    return [label for batch in batches for label in batch.labels.flatten().tolist() if label != -100]


def test_a_cut_that_would_remove_the_answer_is_refused_or_counted(tmp_path):
    with ShardWriter(tmp_path, "bytes") as writer:
        writer.write(chat("q" * 17, "abcd"))  # a prompt of 20 tokens and an answer of 5
        writer.write(chat("q", "z"))
    with pytest.raises(StreampackError, match="overlong"):
        loader(tmp_path, 16)
    for policy in ("drop", "truncate"):
        assert trained_tokens(loader(tmp_path, 16, overlong=policy)) == [*b"z", 257]
    assert sorted(trained_tokens(loader(tmp_path, 22, overlong="truncate"))) == [*b"abz", 257]


def test_the_real_eos_trains_and_padding_with_the_same_id_does_not(build_tokenizer, tmp_path):
    reference = build_tokenizer()
    with ShardWriter(tmp_path, reference) as writer:
        writer.write(chat("Hi", "there"))
    [batch] = loader(tmp_path, 32)
    assert (batch.input_ids == reference.eos_token_id).sum() > 2
    assert reference.decode(trained_tokens([batch])) == "there<|im_end|>"
