import json
import math

import pytest
from transformers import AutoTokenizer

from streampack import ShardWriter
from tests.examples.launch import ROOT, call_example, printed_losses
from tests.support import write_lengths

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def train(shards, *arguments):
    config = ROOT / "configs" / "sft.yaml"
    _, printed = call_example("train_sft", "--config", config, f"data.sources={shards}", *arguments)
    return printed_losses(printed), printed.splitlines()[-1]


def test_real_conversations_train_a_small_model_from_two_keys_and_a_tokenizer(shared, tmp_path):
    try:
        vocab_size = len(AutoTokenizer.from_pretrained(TOKENIZER))
    except OSError:
        pytest.skip(f"{TOKENIZER} is neither cached nor reachable")
    config = {
        "prepare": {"tokenizer": TOKENIZER},
        "data": {"sources": str(shared / "data" / "sft" / "gsm8k_chat.jsonl")},
        "packing": {"max_input_seq_length": 1024},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    # Logits over this vocabulary cost most, so the epoch is cut short.
    _, printed = call_example("train_sft", "--config", tmp_path / "config.yaml", "data.epoch_tokens=7000")
    losses = printed_losses(printed)
    assert losses[0] == pytest.approx(math.log(vocab_size), abs=0.05)
    assert len(losses) >= 7 and losses[-1] < losses[0] - 0.5


def test_the_config_as_it_stands_trains_on_every_sample_of_every_epoch(tmp_path):
    with ShardWriter(tmp_path / "shards", "bytes") as writer:
        for number in range(40):
            turns = {"user": f"What is twice {number}?", "assistant": f"It is {2 * number}."}
            writer.write({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    losses, summary = train(tmp_path / "shards", "--epochs", 3)
    assert losses[0] > losses[1] > losses[2] and summary.startswith("120 samples")


@pytest.mark.parametrize(
    ("override", "message"), [("data.sources=absent", "does not exist"), ("data.sed=1", "seed")]
)
def test_a_wrong_start_is_one_message(tmp_path, capsys, override, message):
    write_lengths(tmp_path / "shards", [5])
    with pytest.raises(SystemExit):
        train(tmp_path / "shards", override)
    assert message in capsys.readouterr().err.splitlines()[-1]
