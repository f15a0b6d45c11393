"""Ranks that read different streams are stopped, and no others."""

import itertools
import os
import socket
import sys
import warnings

import pytest
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, StreampackError
from tests.support import make_config, random_lengths, run_epoch, snapshot, write_lengths


def take(loader, steps):
    return list(itertools.islice(loader, steps))


def in_turn(rank, action):
    """Rank 0 first, since an earlier rank cannot know of a later one. What it raises becomes a warning."""
    for turn in range(2):
        if turn == rank:
            try:
                action()
            except StreampackError as error:
                warnings.warn(f"stopped: {error}", stacklevel=1)
        dist.barrier()


def other_seed(rank, folder):
    in_turn(rank, lambda: list(PackedLoader(make_config(folder / "a", data={"seed": rank}))))


def other_data(rank, folder):
    in_turn(rank, lambda: list(PackedDataset(make_config(folder / "ab"[rank]))))


def other_batch_size(rank, folder):
    loader = PackedLoader(make_config(folder / "a", loader={"batch_size": 1 + rank}), rank=rank, world_size=2)
    in_turn(rank, lambda: list(loader))


def one_makes_a_loader_first(rank, folder):
    """As when rank 0 fills the cache, and looks at a batch."""
    if rank == 0:
        next(iter(PackedLoader(make_config(folder / "a"))))
    for name in "ba":
        in_turn(rank, lambda name=name: list(PackedLoader(make_config(folder / name))))


def made_before_the_group(name):
    def case(rank, folder):
        in_turn(rank, lambda: next(iter(EARLY[name])) if rank or name == "given" else None)

    return case


def early_by_variables(rank, folder):
    in_turn(rank, lambda: list(EARLY["variables"]))


def looks(steps, then=lambda loader: None):
    def case(rank, folder):
        loader = PackedLoader(make_config(folder / "a"))
        if rank == 0:
            take(loader, steps)
            then(loader)
        in_turn(rank, lambda: [list(loader) for _ in range(2)])

    return case


def dataset_looks(workers, ranks):
    def case(rank, folder):
        loader = DataLoader(PackedDataset(make_config(folder / "a")), batch_size=None, num_workers=workers)
        if rank in ranks:
            take(loader, 1)
        in_turn(rank, lambda: list(loader))

    return case


def one_restores(rank, folder):
    loader = PackedLoader(make_config(folder / "a"))
    if rank:
        loader.load_state_dict(loader.state_dict() | {"position": 4})
    in_turn(rank, lambda: take(loader, 2))


def steers(*by_rank):
    """Each rank's step, and the weight that it sets after that."""

    def case(rank, folder):
        loader = PackedLoader(make_config([{"name": name, "path": folder / name} for name in "ab"]))

        def loop():
            for step, _ in enumerate(loader):
                if step == by_rank[rank][0]:
                    loader.set_weights({"a": by_rank[rank][1], "b": 1})

        in_turn(rank, loop)

    return case


def all_do_the_same(rank, folder):
    loader = PackedLoader(make_config(folder / "a"))
    if rank == 0:
        loader.peek()
        list(PackedLoader(make_config(folder / "b"), rank=0, world_size=1))
    for steps in (1, 3, 5, None, 2):
        take(loader, steps)
    loader.rewind()
    list(loader)


EARLY = {}  # loaders that were made before the process group
CASES = {
    made_before_the_group("loader"): "made as rank 0 of 1, before the process group",
    made_before_the_group("dataset"): "made as rank 0 of 1, before the process group",
    made_before_the_group("given"): None,
    early_by_variables: "data.seed is",
    one_makes_a_loader_first: None,
    other_seed: "data.seed is",
    other_data: "the data's fingerprint is",
    other_batch_size: "loader.batch_size is",
    looks(1): "this loop began at epoch 0 after 0 packs here, and at epoch 0 after 2 packs on rank 0",
    looks(3): "rank 0 left the loop from epoch 0 after 0 packs early",
    one_restores: "this loop began at",
    dataset_looks(0, [0]): "rank 0 left the loop",
    looks(1, PackedLoader.rewind): None,
    looks(3, PackedLoader.rewind): None,
    dataset_looks(0, [0, 1]): None,
    all_do_the_same: None,
    steers((0, 2), (0, 2)): None,
    steers(
        (2, 2), (2, 3)
    ): "the weights are set to [3.0, 1.0] at epoch 0 after 6 packs here, and to [2.0, 1.0]",
    steers((1, 2), (2, 2)): "at epoch 0 after 4 packs on rank 0",
    steers((2, 2), (None, 0)): "rank 0 set weights at epoch 0 after 6 packs, and this one did not",
    dataset_looks(2, [0]): "rank 0 left the loop",
    dataset_looks(2, [0, 1]): None,
}


def run_cases(rank, folder, address):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    config = make_config(folder / "a")
    EARLY.update(loader=PackedLoader(config), dataset=PackedDataset(config))
    EARLY.update(given=PackedLoader(config, rank=0, world_size=1))
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    EARLY.update(variables=PackedLoader(make_config(folder / "a", data={"seed": rank})))
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    warnings.simplefilter("always")
    for number, case in enumerate(CASES):

        def note(message, *_, log=folder / f"{number}.log"):
            with log.open("a") as file:
                print(" ".join(str(message).split()), file=file)

        warnings.showwarning = note
        note("")
        case(rank, folder)
        dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["file", "tcp"])
def test_ranks_that_disagree_are_stopped_and_told_how(tmp_path, store):
    write_lengths(tmp_path / "a", random_lengths(600), 600)
    write_lengths(tmp_path / "b", random_lengths(50))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = (
            f"file://{tmp_path}/store" if store == "file" else f"tcp://127.0.0.1:{free.getsockname()[1]}"
        )
    torch.multiprocessing.start_processes(run_cases, (tmp_path, address), 2, start_method="fork")
    for number, expected in enumerate(CASES.values()):
        told = [line for line in (tmp_path / f"{number}.log").read_text().splitlines() if "stopped" in line]
        assert [expected in line for line in told] == ([True] if expected else []), (number, told)


@pytest.mark.parametrize("workers", [0, 2])
def test_peek_shows_the_next_batch_and_consumes_nothing(tmp_path, workers):
    write_lengths(tmp_path, random_lengths(60))
    plain = PackedLoader(make_config(tmp_path))
    expected = run_epoch(plain) + run_epoch(plain)[:1]
    with PackedLoader(make_config(tmp_path, loader={"num_workers": workers})) as loader:
        peeked, seen = [snapshot(loader.peek())], []
        for batch in loader:
            seen.append(snapshot(batch))
            peeked.append(snapshot(loader.peek()))
        assert (seen, peeked, loader.stats.batches) == (expected[:-1], expected, len(seen))
    assert PackedLoader(make_config(tmp_path, loader={"batch_size": 99, "tail": "drop"})).peek() is None
