"""The share of a step that ranks wait: by a cost model beside verl and Megatron, and by the clock on gloo.

`python -m benchmarks.even_steps install` fetches those two peers. Only their schedulers are run.
"""

import functools
import subprocess
import sys
import tempfile
import time
import typing
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import typing_extensions

import streampack
from benchmarks.peers.environments import folder_of
from benchmarks.scale import write_sparse
from benchmarks.timing import race, table
from streampack.loader.feed.feed import open_planner
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.models.attention import packed_attention
from streampack.plan.dealing import deal
from streampack.plan.packs import HOMES
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream

PEERS, PEER_FOLDER = ["verl==0.9.1", "megatron-core==0.21.0"], folder_of("schedulers")
# Each source's documents, the mean and deviation of their logarithms, the longest, and the weight.
MIX = {
    "web": (1_500_000, 6.3, 1.2, 10**6, 0.55),
    "code": (300_000, 7.5, 1.6, 10**6, 0.25),
    "books": (8_000, 11.2, 0.8, 2 * 10**6, 0.2),
}
RANKS, PACKS, STEPS, PEER_STEPS = 64, 8, 12, 2


def flops(lengths):
    """Of Llama-3-8B. The loader is not told: it deals by its default."""
    lengths = np.asarray(lengths, float)
    return 6 * 7.5e9 * lengths.sum() + 6 * 32 * 4096 * (lengths * lengths).sum()


def lost(steps):
    """For each step's [ranks, passes] times, where ranks meet after every pass."""
    ideal = sum(np.sum(step) / len(step) for step in steps)
    return f"{1 - ideal / sum(np.max(step, 0).sum() for step in steps):.1%}"


def config_of(root, width, packs, names=MIX, **loader):
    return {
        "data": {"sources": [{"name": n, "path": str(root / n), "weight": MIX[n][-1]} for n in names]},
        "packing": {"max_input_seq_length": width, "overlong": "split"},
        "loader": {"batch_size": packs, **loader},
        "mb_spec": {"max_tokens_per_mb": width},
    }


def schedule_of(config, ranks):
    config = streampack.load_config(config)
    layout = RankLayout.of(config, 0, ranks)
    stream = PackStream(open_planner(config), batch_size=layout.global_batch_size)
    return Schedule(stream, layout, micro_batch_spec(config))


def planned_times(planned):
    lengths = np.split(planned.packs.pieces["length"], planned.packs.offsets[1:-1])
    return np.array(list(map(flops, lengths)))[planned.assigned]


def share_away(planned):
    if (homes := planned.packs.homes) is None:
        return "no homes"
    homes, ranks = homes[planned.assigned], planned.assigned.shape[1]
    return f"{(homes * ranks // HOMES != np.arange(ranks)[:, None])[homes >= 0].mean():.0%}"


def by_verl(lengths, width):
    """As its trainer does: samples to ranks, and then micro-batches, whose count ranks raise together."""
    from tensordict import TensorDict
    from verl.utils import seqlen_balancing as verl

    lengths = np.append(lengths, np.ones(-len(lengths) % RANKS, np.int64))  # it needs equal counts
    workloads = verl.calculate_workload(torch.from_numpy(lengths)).tolist()
    by_rank = [lengths[part] for part in verl.get_seqlen_balanced_partitions(workloads, RANKS, True)]

    def cut(own, count):
        offsets = torch.from_numpy(np.append(0, own.cumsum()))
        ids = torch.nested.nested_tensor_from_jagged(torch.empty(own.sum(), dtype=torch.uint8), offsets)
        batch = TensorDict(input_ids=ids, batch_size=[len(own)])
        return [
            flops(own[part])
            for part in verl.rearrange_micro_batches(batch, width, None, None, True, count)[1]
        ]

    times, count = [[]] * RANKS, max(-(-int(own.sum()) // width) for own in by_rank)
    while any(len(own) != count for own in times):
        for rank, own in enumerate(by_rank):
            if len(times[rank]) != count:
                times[rank] = cut(own, count)
                count = len(times[rank])
    return times


def by_megatron(name, lengths, width):
    """A sample that several ranks share costs each an equal part, and their exchange is free."""
    import torch._inductor.runtime.triton_compat

    if not torch.utils._triton.has_triton_package():  # it imports GPU kernels, which no scheduler calls
        sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock(__version__="3.6.0")
    typing.override = typing_extensions.override  # its only need of Python 3.12
    from megatron.core.datasets import data_schedule

    scheduler = getattr(data_schedule, name)(width, 1, RANKS, None)
    passes = scheduler.get_groups_and_subsamples(list(enumerate(lengths.tolist())))
    sharers = np.bincount([sample for ranks in passes for own in ranks for sample in own])
    costs = np.array([flops(length) for length in lengths]) / sharers
    return np.array([[costs[own].sum() for own in ranks] for ranks in passes]).T


def simulate(root):
    peers = {"verl": by_verl}
    peers["Megatron `dp_balanced`"] = functools.partial(by_megatron, "DpBalancedScheduler")
    peers["Megatron `default_dynamic_cp`"] = functools.partial(by_megatron, "DefaultDynamicCPScheduler")
    if not PEER_FOLDER.exists():
        print("verl and Megatron are left out. Run python -m benchmarks.even_steps install.")
        peers = {}
    sys.path.append(str(PEER_FOLDER))
    for width in (32_768, 131_072):
        rows = []
        for balance in ("none", "kk", "auto"):
            config = config_of(root, width, PACKS, balance=balance)
            planned = schedule_of(config, RANKS).plan(Cursor(0, 0), STEPS)
            times = planned_times(planned)
            with streampack.PackedLoader(config, rank=5, world_size=RANKS) as loader:
                real = [flops(micro.sequences.length) for micro in loader.peek().micro_batches()]
            assert np.allclose(real, times[0, 5])
            rows.append(
                [f"`balance: {balance}`", lost(times[:PEER_STEPS]), lost(times), PACKS, share_away(planned)]
            )
        for name, peer in peers.items():
            steps = (
                planned.packs.cut(at * RANKS * PACKS, (at + 1) * RANKS * PACKS) for at in range(PEER_STEPS)
            )
            times = [peer(step.pieces["length"].astype(np.int64), width) for step in steps]
            rows.append([name, lost(times), "", max(len(step[0]) for step in times), ""])
        header = ["Scheduler", f"Lost in {PEER_STEPS} steps", f"In {STEPS}", "Passes", "Packs away from home"]
        table(f"Width {width:,}, {RANKS} ranks of {PACKS} packs", header, rows)


def narrow(root):
    rows = []
    for ranks, steps in ((16, 200), (2048, 2)):
        for cap in (8192, None):
            schedule = schedule_of(config_of(root, 8192, 2) | {"mb_spec": {"max_tokens_per_mb": cap}}, ranks)
            planned, work = schedule.plan(Cursor(0, 0), steps), schedule.work
            times, step = planned_times(planned), planned.packs.cut(0, 2 * ranks)
            homes = np.full(len(step), -1) if step.homes is None else step.homes * ranks // HOMES

            def deal_one(step=step, work=work, schedule=schedule, homes=homes, ranks=ranks):
                costs = work.of(step, schedule.stream.planner.pieces)
                deal(costs[None], homes[None], ranks, work.passes(2, 8192))

            seconds = race({"deal": deal_one}, clock=time.process_time)["deal"]
            times = times if cap else times.sum(2, keepdims=True)
            rows.append([ranks, times.shape[2], lost(times), share_away(planned), f"{seconds * 1e3:.2f}"])
    table("Width 8,192, 2 packs a rank", ["Ranks", "Passes", "Lost", "Packs away", "ms to deal a step"], rows)


def timed_rank(rank, root):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, rows = LlamaForCausalLM(LlamaConfig(vocab_size=1000, max_position_embeddings=4096, **sizes)), []
    loaders = {
        balance: streampack.PackedLoader(
            config_of(root, 3072, 4, ["web", "code"], balance=balance), model=model
        )
        for balance in ("none", "auto")
    }
    passes = {balance: [] for balance in loaders}  # the cost, processor seconds and seconds with the wait
    for _, *batches in zip(range(9), *loaders.values(), strict=False):
        for balance, batch in zip(loaders, batches, strict=True):
            for micro in batch.micro_batches():
                began, used = time.perf_counter(), time.process_time()
                with packed_attention(model):  # as under `streampack.backward`
                    streampack.model_loss(model, micro).backward()
                used = time.process_time() - used
                dist.barrier()
                lengths = micro.sequences.slots
                cost = micro.input_form.costs.of_runs(np.array([0, len(lengths)]), lengths)[0]
                passes[balance].append([cost, used, time.perf_counter() - began])
    for balance, own in passes.items():
        dist.all_gather_object(both := [None, None], own[4:])  # the first step warms up
        costs, used, seconds = np.moveaxis(np.array(both), 2, 0)
        fit = np.corrcoef(costs.ravel(), used.ravel())[0, 1]
        rows.append([balance, lost([costs]), lost([used]), f"{fit:.2f}", f"{4 * seconds[0].mean():.2f}"])
    if rank == 0:
        header = [
            "`balance`",
            "Lost, by the model",
            "By the clock",
            "Correlation of passes",
            "Seconds a step",
        ]
        table("A tiny Llama on 2 gloo ranks that meet after each of 4 passes", header, rows)
    dist.destroy_process_group()


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for seed, (name, (count, mean, deviation, longest, _)) in enumerate(MIX.items(), 1):
            lengths = np.random.default_rng(seed).lognormal(mean, deviation, count)
            write_sparse(root / name, lengths.clip(8, longest).astype(np.int64))
        simulate(root)
        narrow(root)
        torch.multiprocessing.spawn(timed_rank, (root,), 2)


if __name__ == "__main__":
    if sys.argv[1:] == ["install"]:
        options = ["--quiet", "--no-deps", "--ignore-requires-python", "--upgrade", "--target", PEER_FOLDER]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *PEERS], check=True)
    else:
        main()
