"""Cases that each rank runs, in the folder of the data."""

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from tests.integrations.frameworks import code_on_page, on_all_ranks


def test_the_manuals_script_divides_long_rows_among_ranks():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    base.save_pretrained("runs/base")
    dist.barrier()
    script = code_on_page("needs torchrun", LONG=128, RANKS_PER_ROW=2, STEP_TOKENS=256, STEPS=2)
    assert script["loader"].world_size == 1 and script["loader"].input_form.context_size == 2
    first, second = on_all_ranks(script["model"].lm_head.weight.detach())
    assert torch.equal(first, second) and not torch.equal(first, base.lm_head.weight)
