"""The memory and the time of one pass with a large vocabulary: python -m benchmarks.loss

The model is a single small layer, so that the figures are those of its output layer and its loss. Every token
is trained. Contenders must give the same loss and the same gradient. It needs Linux, for the peak memory.
"""

import argparse
import copy
import re
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM
from trl.trainer.utils import add_fused_lm_head

from benchmarks.timing import table
from streampack import MicroBatchSpec, model_logprobs, model_loss, pack_batch

SAMPLE = 256  # tokens


def resident_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(model, compute, micro):
    """The loss, the output layer's gradient, the added bytes and the seconds of a pass with its backward."""
    model.zero_grad()
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
    before, start = resident_bytes("VmRSS"), time.process_time()
    loss = compute(model, micro)
    loss.backward()
    seconds, added = time.process_time() - start, resident_bytes("VmHWM") - before
    return loss.item(), model.lm_head.weight.grad, added, seconds


def own_loss(model, micro):
    return model(**micro.model_inputs()).loss


def own_loss_by_sample(model, micro):
    """The same arithmetic on a sample's logits at a time, which holds one copy of them and not three."""
    hidden = model.model(**micro.model_inputs(labels=False)).last_hidden_state
    parts = zip(hidden.split(SAMPLE, 1), micro.labels.split(SAMPLE, 1), strict=True)
    words, count = model.config.vocab_size, micro.global_loss_tokens
    return sum(model.loss_function(model.lm_head(part), labels, words, count) for part, labels in parts)


def trls_loss(model, micro):
    return model(**micro.model_inputs(), fused_lm_head=True).loss


def torchs_loss(model, micro):
    hidden = model.model(**micro.model_inputs(labels=False)).last_hidden_state[0, :-1]
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden, model.lm_head.weight, micro.labels[0, 1:], options=options)


def from_logprobs(model, micro):
    return -model_logprobs(model, micro).values().sum() / micro.global_loss_tokens


def compare(contenders, model, tokens):
    words, features = model.lm_head.weight.shape
    records = [{"input_ids": ids} for ids in torch.randint(words, (tokens // SAMPLE, SAMPLE))]
    spec, short = MicroBatchSpec(max_tokens_per_mb=tokens), [{"input_ids": records[0]["input_ids"][:8]}]
    (warm_up,), (micro,) = (pack_batch(part, spec, model=model)[0] for part in (short, records))
    rows, first = [], None
    for name, contender in contenders.items():
        measure(*contender, warm_up)
        *result, added, seconds = measure(*contender, micro)
        first = first or result
        torch.testing.assert_close(result, first, rtol=1e-3, atol=1e-6)
        rows.append([name, f"{added / 1e6:,.0f}", f"{added / (4 * tokens * words):.2f}", f"{seconds:.1f}"])
    title = f"A pass of {tokens:,} tokens, {words:,} words and {features} features"
    table(title, ["Loss", "Added MB", "Times the float32 logits", "CPU seconds"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--compared-tokens", type=int, default=1024, help="for the others; 4096 takes 9 GB")
    parser.add_argument("--words", type=int, default=152_000)
    parser.add_argument("--features", type=int, default=64)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": options.features, "intermediate_size": options.features, "num_hidden_layers": 1}
    model = Qwen2ForCausalLM(
        Qwen2Config(vocab_size=options.words, num_attention_heads=1, num_key_value_heads=1, **sizes)
    ).train()
    add_fused_lm_head(with_trls_head := copy.deepcopy(model))
    contenders = {
        "`model_loss`": (model, model_loss),
        "`model_logprobs`": (model, from_logprobs),
        "The model's own loss, a sample at a time": (model, own_loss_by_sample),
        "The model's own loss": (model, own_loss),
        "TRL's fused head": (with_trls_head, trls_loss),
    }
    if hasattr(F, "linear_cross_entropy"):
        contenders["torch's `linear_cross_entropy`"] = model, torchs_loss
    compare(contenders, model, options.compared_tokens)
    if options.tokens != options.compared_tokens:
        compare(dict(list(contenders.items())[:3]), model, options.tokens)


if __name__ == "__main__":
    main()
