"""megatron-core's GPTDataset, with no attention mask and no resets at the ends of documents: its fastest."""

import types

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from benchmarks.peers.child import serve


def ways(work):
    tokenizer = types.SimpleNamespace(
        eod=0, pad=-1, vocab_size=work.vocab_size, unique_identifiers={"class": "none"}
    )
    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=work.width,
        blend=([work.prefix], None),
        split="1,0,0",
        path_to_cache=work.folder,
        tokenizer=tokenizer,
        **dict.fromkeys(off, False),
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [None, None, None], lambda: True, config).build()[0]
    loader = torch.utils.data.DataLoader(dataset, work.batch_size)
    return {"torch's DataLoader": lambda: sum(batch["tokens"].numel() for batch in loader)}


if __name__ == "__main__":
    serve(ways)
