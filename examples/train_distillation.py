"""Distillation from a teacher's top-k logits, which are stored once with the tokens."""

import tempfile

import torch
import torch.nn.functional as F
from common import make_model

import streampack

VOCABULARY, TOP = 32, 8


@torch.no_grad()
def write_logits(folder):
    """Row t of each field is the teacher's view of the token after t."""
    teacher = make_model(VOCABULARY)
    teacher.lm_head.weight.normal_()  # or it would have no opinions
    with streampack.ShardWriter(folder) as writer:
        for length in torch.randint(10, 60, (200,)).tolist():
            ids = torch.randint(VOCABULARY, (length,))
            logits, tokens = teacher(ids[None]).logits[0].topk(TOP)
            writer.write({"input_ids": ids, "top_logits": logits.half(), "top_tokens": tokens.short()})


def main(argv=None):
    """Returns each step's divergence from the teacher."""
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        write_logits(folder)
        student = make_model(VOCABULARY)
        optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)
        config = {"data": {"sources": folder}, "packing": {"max_input_seq_length": 256}}
        for batch in streampack.PackedLoader(config, model=student):
            batch = batch.for_model()
            logits = student(**batch.model_inputs(labels=False)).logits
            predicted = logits.log_softmax(2).gather(2, batch.fields["top_tokens"].long())
            wanted = batch.fields["top_logits"].float().log_softmax(2)
            by_slot = F.kl_div(predicted, wanted, log_target=True, reduction="none").sum(2)
            loss = by_slot[batch.labels.roll(-1, 1) != -100].sum() / batch.global_loss_tokens
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            print(f"step {len(losses)} loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
