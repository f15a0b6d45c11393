"""Plain DDP or FSDP, with checkpoints that resume on any number of ranks.

torchrun --nproc-per-node 2 examples/train_torchrun.py --out runs/ddp [--fsdp] [--resume runs/ddp/step-100]
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import make_model, make_optimizer, make_trainer_parser, parse
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import streampack


def collect_state(model, optimizer, loader, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "loader": loader.state_dict(), "step": step}


def main(argv=None):
    parser = make_trainer_parser(__doc__)
    parser.add_argument("--fsdp", action="store_true")
    args = parse(parser, argv)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_node_local_rank())
        torch.cuda.set_device(device)

    model = make_model(args.vocab_size).to(device)
    if args.fsdp:
        for module in [*model.model.layers, model]:
            fully_shard(module)
    else:
        model = DistributedDataParallel(model)
    optimizer = make_optimizer(model)

    with streampack.PackedLoader(args.config, device=device, model=model) as loader:  # it finds its rank
        step = 0
        if args.resume:
            state = collect_state(model, optimizer, loader, step)
            dcp.load(state, checkpoint_id=args.resume)
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            loader.load_state_dict(state["loader"])
            step = state["step"]

        while loader.epoch < args.epochs:
            for batch in loader:
                loss = streampack.backward(model, batch)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if loader.rank == 0:
                    print(f"step {step} loss {loss:.6f}", flush=True)
                if step % args.save_every == 0:
                    state = collect_state(model, optimizer, loader, step)
                    dcp.save(state, checkpoint_id=f"{args.out}/step-{step}")
    return model


if __name__ == "__main__":
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
