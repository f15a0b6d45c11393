"""`streampack index`, `verify` and `plan`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from streampack import PackedLoader
from streampack.base.container import VERSION
from streampack.cli.main import main
from streampack.formats.manifest import TokenizerInfo
from tests.formats.tar.tars import flip, flip_token, npy, token_members, write_tar
from tests.support import (
    LARGE_FRAMES,
    assert_delivers,
    make_config,
    make_samples,
    random_lengths,
    write_dataset,
    write_lengths,
)


@pytest.fixture
def run(capsys):
    def run(*arguments, processes=1):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, arguments), "--processes", str(processes)])
        return exit.value.code, "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_foreign(folder, count=5):
    samples = make_samples(random_lengths(3 * count))
    for number in range(count):
        write_tar(folder / f"{number}.tar", token_members(samples[3 * number :][:3]))
    return {sample["__key__"]: sample for sample in samples}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_index_rebuilds_the_writers_own_bytes(tmp_path, run, processes):
    samples = [{"input_ids": [n, 2], "value": [1.0, 2.0], "pair": [3, 4], "txt": b"a"} for n in range(9)]
    options = {"pad_values": {"value": -1}, "per_sample": ("pair",), "tokenizer": TokenizerInfo("t", "f", 10)}
    before = contents(write_dataset(tmp_path, [samples], max_shard_samples=3, **options))
    flip(tmp_path / "shard-000001.tar.index", 100)
    (tmp_path / "shard-000002.tar.index").unlink()
    assert run("index", tmp_path, processes=processes) == (
        0,
        f"Indexed 3 shards, 9 samples and 18 tokens into {tmp_path}.\n",
    )
    assert contents(tmp_path) == before


def test_index_says_what_it_accepts_and_mends_a_manifest(tmp_path, run):
    write_lengths(tmp_path, [5] * 30)
    flip_token(tmp_path / "shard-000001.tar", "s12")
    (tmp_path / "shard-000002.tar").unlink()
    code, output = run("index", tmp_path)
    assert code == 0 and "shard-000001.tar has changed" in output and "shard-000002.tar is gone" in output
    (tmp_path / "manifest.json").write_text("{")
    assert "manifest was damaged" in run("index", tmp_path)[1]
    assert run("verify", tmp_path) == (0, "No damage in 2 shards and 20 samples.\n")


def test_index_leaves_a_newer_manifest_alone(tmp_path, run):
    write_lengths(tmp_path, [5])
    path = tmp_path / "manifest.json"
    path.write_text(newer := path.read_text().replace(f'"version": {VERSION}', f'"version": {VERSION + 1}'))
    code, output = run("index", tmp_path)
    assert (code, path.read_text()) == (1, newer) and "Upgrade" in output


def test_read_only_data_is_indexed_into_the_cache(tmp_path, run):
    foreign, ours = write_foreign(tmp_path / "foreign"), write_lengths(tmp_path / "ours", [5] * 20)
    flip(tmp_path / "ours/shard-000001.tar.index", 100)
    before = contents(tmp_path / "foreign"), contents(tmp_path / "ours")
    assert run("index", tmp_path / "ours", "--cache")[0] == 0
    assert_delivers(PackedLoader(make_config(tmp_path / "ours")), ours)
    (tmp_path / "foreign").chmod(0o555)
    for _ in range(2):
        assert_delivers(PackedLoader(make_config(tmp_path / "foreign")), foreign)
        assert run("index", tmp_path / "foreign")[0] == 0
    assert (contents(tmp_path / "foreign"), contents(tmp_path / "ours")) == before


def test_a_field_map_given_to_index_needs_no_config(tmp_path, run):
    write_tar(tmp_path / "a.tar", [("a.tokens.npy", npy([1, 2]))])
    assert "1 samples have no token ids" in run("index", tmp_path)[1]
    run("index", tmp_path, "--field", "input_ids=tokens")
    assert_delivers(PackedLoader(make_config(tmp_path)), {"a": {"input_ids": [1, 2]}})


@pytest.mark.slow
def test_a_killed_indexing_process_names_its_shard_and_the_rerun_goes_on(tmp_path, run):
    samples = write_foreign(tmp_path)
    stuck = tmp_path / "2.tar"
    data = stuck.read_bytes()
    stuck.unlink()
    os.mkfifo(stuck)
    job = subprocess.Popen(
        [sys.executable, "-m", "streampack", "index", tmp_path, "--processes", "2"],
        stderr=subprocess.PIPE,
        text=True,
    )
    with open(stuck, "wb"):  # returns once a worker reads it
        progress = os.path.join(os.environ["STREAMPACK_CACHE"], "indexes")
        while (
            sum(name[0] != "." and "." not in name for _, _, names in os.walk(progress) for name in names) < 2
        ):
            time.sleep(0.05)
        for child in psutil.Process(job.pid).children():
            if "spawn_main" in " ".join(child.cmdline()):
                child.send_signal(signal.SIGKILL)
        message = job.communicate()[1]
    assert job.returncode == 1 and "2.tar" in message and "Traceback" not in message
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".tar"] * 5
    stuck.unlink()
    stuck.write_bytes(data)
    assert "2 shards were done by an earlier run" in run("index", tmp_path)[1]
    assert_delivers(PackedLoader(make_config(tmp_path)), samples)


def _index(folder):
    main(["index", str(folder), "--processes", "1"])


def test_many_ranks_may_run_index_at_once(tmp_path, run):
    write_foreign(tmp_path, 20)
    ranks = [multiprocessing.get_context("fork").Process(target=_index, args=(tmp_path,)) for _ in range(4)]
    for rank in ranks:
        rank.start()
    assert [rank.join() or rank.exitcode for rank in ranks] == [0] * 4
    assert run("verify", tmp_path) == (0, "No damage in 20 shards and 60 samples.\n")


def test_verify_lists_all_damage(tmp_path, run):
    write_lengths(tmp_path, [5] * 70)
    shards = sorted(tmp_path.glob("*.tar"))
    flip_token(shards[0], "s3")
    flip_token(shards[0], "s7")
    shards[1].write_bytes(shards[1].read_bytes()[: 9 * 2048])
    shards[2].unlink()
    flip(tmp_path / "shard-000003.tar.index", 900)
    flip(shards[4], -1)
    (tmp_path / "stray.tar").write_bytes(shards[5].read_bytes())
    code, output = run("verify", tmp_path)
    expected = [
        "stray.tar is not in the manifest",
        "000000.tar: sample 's3' fails",
        "000000.tar: sample 's7' fails",
        "000001.tar has 18432 bytes",
        "000001.tar: sample 's19' fails",
        "000002.tar is missing",
        "000003.tar is damaged or stale",
        "000004.tar has changed outside its samples",
        "Problems found: 8; sound samples: 47",
    ]
    assert code == 1 and all(part in line for part, line in zip(expected, output.splitlines(), strict=True))
    (tmp_path / "manifest.json").write_text("{")
    output = run("verify", tmp_path)[1]
    assert "manifest.json is damaged" in output and "'s7' fails" in output


def test_verify_reads_compressed_and_unindexed_shards(tmp_path, run):
    write_lengths(tmp_path / "zstd", [5] * 300, 300, compress=LARGE_FRAMES)
    write_lengths(tmp_path / "small", [5] * 1200, 1200, compress="zstd")
    write_tar(tmp_path / "gzip/a.tgz", [("README", b"a"), *token_members(make_samples([4, 5]))], mode="w:gz")
    assert "only their structure" in run("verify", tmp_path / "gzip")[1]
    run("index", tmp_path / "gzip")
    assert [run("verify", tmp_path / name)[0] for name in ("zstd", "small", "gzip")] == [0, 0, 0]
    flip(tmp_path / "small/shard-000000.tar.zst", 200)
    assert "Problems found: 2; sound samples: 1,198" in run("verify", tmp_path / "small")[1]
    flip(tmp_path / "zstd/shard-000000.tar.zst", 200)
    assert "Problems found: 128; sound samples: 172" in run("verify", tmp_path / "zstd")[1]


@pytest.mark.parametrize("command", ["index", "verify", "plan"])
def test_an_error_is_one_message_with_no_control_codes(tmp_path, run, command):
    code, output = run(command, tmp_path / "\x1b[2J[red]")
    assert code == 1 and output.startswith("error: ") and output.count("\n") == 1
    assert "\\x1b[2J[red]" in output
