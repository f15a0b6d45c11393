"""What each of two ranks runs: the probe and the documented loop, on wrapped models."""

import copy
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.tiny_models import tiny_model
from streampack import PackedLoader, load_config, model_loss
from tests.models import toys
from tests.support import make_config


def shard(model):
    for part in [*model.model.layers, model]:
        fully_shard(part)
    return model


def gradients(model, config, **place):
    loader = PackedLoader(config, model=model, **place)
    (batch,) = loader
    for micro in batch.micro_batches():
        (model_loss(model, micro) * loader.world_size).backward()
    actual = [weight.grad for weight in model.parameters()]
    return loader.input_form, [
        each.full_tensor() if hasattr(each, "full_tensor") else each for each in actual
    ]


def main(folder):
    config = make_config(
        f"{folder}/shards", loader={"global_batch_size": 4}, mb_spec={"max_tokens_per_mb": 64}
    )
    for architecture in ("llama", "lfm2"):  # the second raises in the middle of a pass
        model = tiny_model(architecture)
        expected = gradients(copy.deepcopy(model), config, rank=0, world_size=1)
        for wrap in (DistributedDataParallel, shard):
            wrapped = wrap(copy.deepcopy(model))
            kinds = [type(weight) for weight in wrapped.parameters()]
            PackedLoader(config, model=wrapped)
            assert [type(weight) for weight in wrapped.parameters()] == kinds
            form, actual = gradients(wrapped, config)
            assert form == expected[0]
            torch.testing.assert_close(actual, expected[1], atol=1e-5, rtol=1e-4)

    leaks_on_one = toys.Convolution() if dist.get_rank() else toys.WithSeqIdx()
    assert PackedLoader(config, model=leaks_on_one).input_form.is_padded

    # Whatever the ranks and the micro-batches, the router's term is in a step once.
    for count in (1, 4):
        totals = []
        for weight in (0.0, 1.0):
            model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=weight)
            for layer in model.model.layers:
                layer.mlp.gate.weight.data.zero_()  # so that the term is 2 in every pass
            (batch,) = PackedLoader(load_config(config, [f"mb_spec.n_mbs={count}"]), model=model)
            totals.append(sum(model_loss(model, micro) for micro in batch.micro_batches()).detach())
            dist.all_reduce(totals[-1])
        torch.testing.assert_close(totals[1] - totals[0], torch.tensor(2.0))
    print("all held", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1])
    dist.destroy_process_group()
