"""Data workers for the tests of the service and of its client."""

import numpy as np
import pytest

from streampack.formats.manifest import TokenizerInfo
from tests.service.workers import Worker
from tests.support import make_config, make_samples, random_lengths, write_dataset, write_lengths


@pytest.fixture(scope="session")
def plain_config(tmp_path_factory):
    """Wide, nearly empty packs, so that an epoch of 151 of them takes several requests."""
    folder = tmp_path_factory.mktemp("plain")
    write_lengths(folder, random_lengths(301), per_shard=50)
    return make_config(folder, 4096, packing={"max_sequences_per_bin": 2}, loader={"batch_size": 4})


@pytest.fixture(scope="session")
def blend_config(tmp_path_factory):
    """Two weighted sources, one compressed, with lanes, split samples, further fields and a tokenizer."""
    sources = []
    for name, weight, options in (("a", 3, {}), ("b", 0.5, {"compress": "zstd"})):
        samples = make_samples(random_lengths(60, 90, seed=ord(name)), name)
        for number, sample in enumerate(samples):
            sample |= {"advantage": sample["input_ids"].astype(np.float32) / 7, "reward": number / 4}
        folder = tmp_path_factory.mktemp(name)
        tokenizer = TokenizerInfo("tiny", "f" * 32, 256, pad_token_id=255)
        write_dataset(folder, [samples[:25], samples[25:]], tokenizer=tokenizer, **options)
        sources.append({"path": str(folder), "weight": weight})
    packing = {"overlong": "split", "make_sequence_length_divisible_by": 4}
    return make_config(sources, data={"lanes": 4, "seed": 3}, packing=packing, loader={"batch_size": 4})


@pytest.fixture(scope="session")
def shared_workers(tmp_path_factory, plain_config, blend_config):
    # What a worker's own config says of batches must not reach any trainer.
    ignored = {"loader": {"batch_size": 3, "tail": "drop", "on_error": "skip"}, "mb_spec": {"n_mbs": 7}}
    ignored["packing"] = plain_config["packing"] | {"pad_token_id": 99}
    configs = [plain_config | ignored, blend_config, blend_config]
    workers = [Worker(tmp_path_factory.mktemp("worker"), config) for config in configs]
    try:
        yield [worker.ready() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture
def worker(shared_workers):
    return shared_workers[0]


@pytest.fixture
def blend_workers(shared_workers):
    return shared_workers[1:]


@pytest.fixture
def start(tmp_path):
    """Starts a worker that the test may harm."""
    workers = []

    def start_one(config, *flags, **options):
        workers.append(Worker(tmp_path / f"worker{len(workers)}", config, *flags, **options))
        return workers[-1]

    yield start_one
    for worker in workers:
        worker.kill()
