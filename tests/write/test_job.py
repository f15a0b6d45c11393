import contextlib
import importlib.util
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, Option, WorkerError
from streampack.formats.keys import describe_source
from streampack.formats.tar.reindex import reindex
from streampack.records.tokenizers.tokenizer import ByteTokenizer
from streampack.report.search.search import find
from streampack.storage.files import Storage
from streampack.write.disk_sort import sort_on_disk
from tests.formats.tokens.writers import write_index
from tests.support import make_config
from tests.write.support import (
    call,
    chat,
    convert,
    files_of,
    jsonl,
    samples_in,
    save,
    say,
    shown,
)

ROOT = Path(__file__).parents[2]
RECORDS = [chat(f"Question {number}", "Answer " * (1 + number % 7)) for number in range(50)]
SMALL = {"max_shard_samples": 10}
RAY_HEAD = """
import sys, ray
context = ray.init(
    address="local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=100 << 20, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


class Fragile(ByteTokenizer):
    """Kills its own process at record 36, once, if the fuse file is there."""

    def __init__(self, fuse):
        self.fuse = fuse

    def encode(self, examples):
        if any(example.content.messages[0]["content"] == "Question 35" for example in examples):
            with contextlib.suppress(FileNotFoundError):
                self.fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(examples)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in.jsonl", RECORDS)


@pytest.fixture
def expected(source, tmp_path):
    convert(source, tmp_path / "expected", **SMALL)
    return files_of(tmp_path / "expected", "*")


@pytest.mark.slow
def test_a_process_pool_writes_the_bytes_of_one_process(chatml, tmp_path):
    unrendered = {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call("Oslo")])]}
    source = save(tmp_path / "in.jsonl", jsonl([*RECORDS, unrendered]) + "broken\n")
    for processes in (1, 2):
        out = tmp_path / str(processes)
        convert(source, out, chatml, **SMALL, shuffle=True, seed=3, on_error="skip", processes=processes)
    assert files_of(tmp_path / "1", "*") == files_of(tmp_path / "2", "*")
    assert len(files_of(tmp_path / "2", "*.tar")) > 4
    assert len((tmp_path / "2/rejects.jsonl").read_text().splitlines()) == 2


@pytest.mark.slow
def test_a_killed_pool_process_is_named_and_the_job_resumes(source, expected, tmp_path):
    tokenizer, out = Fragile(save(tmp_path / "fuse", "")), tmp_path / "out"
    with pytest.raises(WorkerError, match=r"part 3 \(10 records from .*in\.jsonl, line 31\)"):
        convert(source, out, tokenizer, **SMALL, processes=2)
    assert not (out / "manifest.json").exists()
    assert convert(source, out, tokenizer, **SMALL).reused_parts >= 2
    assert files_of(out, "*") == expected


def write_until_killed(source, out, fuse):
    convert(source, out, Fragile(Path(fuse)), **SMALL)


@pytest.mark.slow
def test_a_job_killed_outright_resumes_without_rewriting_finished_parts(source, expected, tmp_path):
    out = tmp_path / "out"
    assert run_in_new_process(write_until_killed, source, out, save(tmp_path / "fuse", "")) == -signal.SIGKILL
    written = sorted((path.stat().st_ino, path.stat().st_mtime_ns) for path in out.glob(".staging/*.staged"))
    assert convert(source, out, **SMALL).reused_parts == 3
    assert (
        sorted((path.stat().st_ino, path.stat().st_mtime_ns) for path in sorted(out.glob("*.tar"))[:3])
        == written
    )
    assert files_of(out, "*") == expected


def test_after_an_input_is_mended_only_parts_with_the_same_records_are_kept(source, expected, tmp_path):
    save(source, [*RECORDS[:15], chat("Changed", "later"), *RECORDS[16:45], {"wrong": 1}])
    with pytest.raises(InputError, match="line 46"):
        convert(source, tmp_path / "out", **SMALL)
    assert convert(save(source, RECORDS), tmp_path / "out", **SMALL).reused_parts == 3
    assert files_of(tmp_path / "out", "*") == expected


@pytest.mark.parametrize("change", ["tokenizer", "train_on"])
def test_parts_written_with_other_options_are_not_kept(source, chatml, tmp_path, change):
    save(source, [*RECORDS, {"wrong": 1}])
    first = {"tokenizer": chatml} if change == "tokenizer" else {"train_on": "all"}
    with pytest.raises(InputError):
        convert(source, tmp_path / "out", **SMALL, **first)
    assert list(tmp_path.glob("out/.staging/*.receipt"))
    assert convert(save(source, RECORDS), tmp_path / "out", **SMALL).reused_parts == 0


def run_in_new_process(function, *arguments, **environment):
    """Calls a function of this module with strings, and gives the exit status."""
    code = f"import sys, {__name__} as module; module.{function.__name__}(*sys.argv[1:])"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=ROOT, env=os.environ | environment
    ).returncode


def write_on_ray(address, source, out, fuse):
    convert(source, out, Fragile(Path(fuse)), **SMALL, ray_address=address)
    for index in Path(out).glob("*.index"):
        index.unlink()
    reindex(out, Storage(), field_map={}, ray_address=address)
    config = {"prepare": {"tokenizer": "bytes", **SMALL}, "storage": {"cache_dir": f"{out}-cache"}}
    path = save(Path(f"{out}.json"), json.dumps(make_config(source) | config))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["prepare", str(path), "--ray", address])
    convert(source, f"{out}-plain", **SMALL)
    assert files_of(next(Path(f"{out}-cache/prepared").glob("*/"))) == files_of(f"{out}-plain")
    with pytest.raises(ConfigError, match=r"^Records of the shape 'messages' need a tokenizer") as error:
        convert(source, f"{out}-failed", None, ray_address=address)
    assert error.value.options == (Option("prepare.tokenizer"),) and "Pass --tokenizer" in str(error.value)
    write_pictures_on_ray(address, Path(out).parent)
    plan_on_ray(address, Path(out).parent)
    items = save(Path(f"{out}-eval.txt"), "Answer " * 7)
    for query in ({"text": "Question 3"}, {"against": items}, {"duplicates": True}):
        here, there = (
            find(make_config([out, f"{out}-plain"]), **query, show=0, ray_address=at)
            for at in (None, address)
        )
        assert here.ids == there.ids != []


def plan_on_ray(address, folder):
    """The source is large enough to be read in chunks. Its tokens are a sparse file."""
    write_index(folder / "large.idx", lengths := list(range(1000, 5000)) * 6)
    with open(folder / "large.bin", "wb") as file:
        file.truncate(2 * sum(lengths))
    for name, flags in (("here", ["--processes", "1"]), ("there", ["--ray", address])):
        storage = {"plan_dir": str(folder / f"plan-{name}"), "cache_dir": str(folder / f"cache-{name}")}
        config = make_config(folder / "large.bin", 8192, loader={"global_batch_size": 16}, storage=storage)
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["plan", str(save(folder / f"{name}.json", json.dumps(config))), *flags])
    here, there = (
        {path.name: path.read_bytes() for path in (folder / name).rglob("*.chunks")}
        for name in ("plan-here", "plan-there")
    )
    assert here == there != {}


def write_pictures_on_ray(address, folder):
    """The paths are relative, and the workers began in another folder."""
    from tests.media.pictures.processors import encoded, noise, tiny_processor

    os.chdir(folder)
    tiny_processor("idefics3").save_pretrained("model")
    for number in range(3):
        save(Path(f"photos/{number}.png"), encoded(noise(20, 9 + 9 * number)))
    save(Path("chats/in.jsonl"), [chat("<image>What?", "It") | {"image": f"{at}.png"} for at in range(3)])
    command = "write chats/in.jsonl --processor model --picture-root photos --max-shard-samples 1"
    for flags in ("--out here --processes 1", f"--out there --ray {address}"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(f"{command} {flags}".split())
    assert files_of("there") == files_of("here")


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
@pytest.mark.long
def test_ray_writes_and_indexes_the_same_bytes_though_a_worker_is_killed(source, expected, tmp_path):
    # Without this file Ray asks the clouds' metadata services where it is, even with usage stats off.
    save(tmp_path / "ray_bootstrap_config.yaml", "provider: {type: local}\n")
    settings = {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps it on loopback, on Linux too
    }
    fuse, pipes = save(tmp_path / "fuse", ""), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,  # short, since it holds Unix sockets
        subprocess.Popen(
            [sys.executable, "-c", RAY_HEAD, folder], env=os.environ | settings, text=True, **pipes
        ) as head,
    ):
        address = next(line.split()[1] for line in head.stdout if line.startswith("address"))
        assert address.startswith("127.0.0.1:")
        assert run_in_new_process(write_on_ray, address, source, tmp_path / "out", fuse, **settings) == 0
    assert not fuse.exists()
    assert files_of(tmp_path / "out", "*") == expected


def test_a_ray_address_where_nothing_listens_fails_at_once(source, tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerError, match="No Ray cluster answers"):
            convert(source, tmp_path / "out", ray_address=f"127.0.0.1:{closed.getsockname()[1]}")


def test_rejects_hold_every_record_that_was_not_written(chatml, tmp_path):
    unrendered = {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call("Oslo")])]}
    records = [RECORDS[0], {"wrong": 1}, unrendered, {"input_ids": [10**6]}, RECORDS[1]]
    source = save(tmp_path / "in.jsonl", "\n" + jsonl(records) + "{broken\n")
    info = convert(source, tmp_path / "out", chatml, on_error="skip").manifest.info
    rejects = list(map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines()))
    assert (info["records"], info["written"], info["rejected"]) == (6, 2, 4)
    assert [reject["record"] for reject in rejects] == [*records[1:4], "{broken"]
    assert [reject["where"] for reject in rejects] == [f"{source}, line {line}" for line in (3, 4, 5, 7)]
    keys = list(samples_in(tmp_path / "out"))
    assert [describe_source(key, info) for key in keys] == [f"{source}, record 1", f"{source}, record 5"]
    assert describe_source("2-000000001", info) is describe_source("cat", info) is None

    convert(save(source, RECORDS), tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out/rejects.jsonl").exists()


def test_a_users_own_file_is_not_replaced_by_rejects(source, tmp_path):
    own = save(tmp_path / "out/rejects.jsonl", "mine")
    with pytest.raises(InputError, match="which is another file"):
        convert(source, tmp_path / "out", on_error="skip")
    convert(source, tmp_path / "out")
    assert own.read_text() == "mine"


def test_a_failed_overwrite_leaves_the_old_dataset(source, expected, tmp_path):
    with pytest.raises(InputError, match=r"All 1 records were rejected.*line 1: no known shape"):
        convert(save(source, [{"wrong": 1}]), tmp_path / "expected", on_error="skip", overwrite=True)
    assert files_of(tmp_path / "expected", "*") == expected


def test_a_per_token_field_must_be_in_every_part(tmp_path):
    source = save(tmp_path / "in.jsonl", [{"input_ids": [1, 2], "gain": [0.5, 1.0]}, {"input_ids": [1, 2]}])
    with pytest.raises(InputError, match="per-token field 'gain'"):
        convert(source, tmp_path / "out", None, max_shard_samples=1)


def test_shuffling_mixes_the_inputs_in_an_order_fixed_by_the_seed(tmp_path):
    sources = [save(tmp_path / f"{name}.txt", "".join(f"{name}{n}\n" for n in range(1, 5))) for name in "ab"]
    orders = []
    for seed in (0, 1):
        convert(sources, tmp_path / str(seed), shuffle=True, seed=seed)
        samples = samples_in(tmp_path / str(seed))
        assert all(shown(sample)[1:3] == " ab"[int(key[0])] + key[-1] for key, sample in samples.items())
        orders.append(" ".join(shown(sample)[1:3] for sample in samples.values()))
    assert orders == ["b3 a3 b1 a4 a2 b4 a1 b2", "b3 b2 a3 a4 b4 a2 b1 a1"]


@pytest.mark.parametrize("run_bytes", [1, 100_000, 1 << 30])
def test_the_sort_on_disk_is_a_sort_whatever_fits_in_memory(tmp_path, run_bytes):
    rng = random.Random(run_bytes)
    items = [
        (rng.getrandbits(63), number, rng.randbytes(rng.choice([0, 9, 70_000]))) for number in range(100)
    ]
    assert list(sort_on_disk(items, str(tmp_path), run_bytes)) == sorted(items)


def test_compressed_shards_unpack_to_the_plain_ones(source, expected, tmp_path):
    convert(source, tmp_path / "out", max_shard_samples=10, compress="zstd")
    unpacked = {
        name.removesuffix(".zst"): zstandard.ZstdDecompressor()
        .stream_reader(data, read_across_frames=True)
        .read()
        for name, data in files_of(tmp_path / "out", "*.zst").items()
    }
    assert unpacked == {name: data for name, data in expected.items() if name.endswith(".tar")}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_memory_does_not_grow_with_the_input(tmp_path, name):
    peaks = []
    for count in (10, 300, 1500):
        records = [{"text": "word " * 2000}] * count
        source = save(tmp_path / name, records if name == "in.jsonl" else json.dumps(records))
        tracemalloc.start()
        convert(source, tmp_path / "out", max_shard_bytes=1 << 20, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.slow
def test_every_real_file_converts_whole(shared, tmp_path):
    rows = [line.split("|") for line in (shared / "data/sft/SOURCES.md").read_text().splitlines()]
    counts = {row[1].strip(): int(row[7]) for row in rows if len(row) > 8 and row[7].strip().isdigit()}
    report = convert([shared / "data/sft" / name for name in counts], tmp_path / "out", side="chosen")
    info, keys = report.manifest.info, samples_in(tmp_path / "out")
    written = Counter(Path(describe_source(key, info).rpartition(",")[0]).name for key in keys)
    assert written == counts
    assert not info["unused_columns"]


def test_real_agent_logs_give_the_same_shards_from_parquet(shared, tmp_path):
    source = shared / "data/sft/retail_agent_tools.jsonl"
    rows = list(map(json.loads, source.read_text().splitlines()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    convert(source, tmp_path / "jsonl")
    convert(tmp_path / "in.parquet", tmp_path / "parquet")
    assert files_of(tmp_path / "parquet") == files_of(tmp_path / "jsonl")
