"""Raw files as sources: written once into the cache, and again only when something has changed."""

import gc
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from streampack import PackedDataset, PackedLoader, ShardWriter, load_config, register_shape, show_samples
from streampack.catalog import by_file, raw, raw_source, recipe
from streampack.catalog.prepared import list_prepared
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, ShardError, StateError
from streampack.records.shapes.adapters import CUSTOM_SHAPES
from streampack.storage.files import Storage
from tests.catalog.hub import REPOSITORY, hub_server
from tests.examples.launch import ROOT, free_port, run_python
from tests.servers import FileServer, s3_bucket
from tests.service.workers import eventually, remote
from tests.support import assert_resumes, make_config, run_epoch
from tests.tokenizers import CHATML
from tests.write.support import chat, convert, energon_folder, files_of, save

datasets = pytest.importorskip("datasets")

CHATS = [chat(f"Question {number}?", f"Answer {number}.") for number in range(30)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("a.jsonl"), CHATS)


@pytest.fixture
def written(monkeypatch):
    """The inputs of each job that has been run."""
    jobs, write = [], raw.write_dataset

    def watched(inputs, *more, **options):
        jobs.append(" ".join(each.short_name for each in inputs))
        return write(inputs, *more, **options)

    monkeypatch.setattr(raw, "write_dataset", watched)
    monkeypatch.setattr(by_file, "write_dataset", watched)
    return jobs


def config_for(sources="a.jsonl", **prepare):
    sources = sources if isinstance(sources, list) else [sources]
    return make_config(sources, 128) | {"prepare": {"tokenizer": "bytes"} | prepare}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    printed = capsys.readouterr()
    assert exit.value.code == 0, printed.err
    return printed.out


def expected_batches():
    convert("a.jsonl", "shards", overwrite=True)
    return run_epoch(PackedLoader(make_config("shards", 128)))


@pytest.mark.slow
def test_a_raw_file_gives_the_batches_of_its_shards_and_is_written_once(written, capsys):
    assert run_epoch(PackedLoader(config_for())) == expected_batches()
    assert "Preparing a.jsonl" in (told := capsys.readouterr().err) and "30 read, 30 written" in told
    assert_resumes(lambda: PackedLoader(config_for()))
    spawning = load_config(config_for(), ["loader.num_workers=1", "loader.multiprocessing_context=spawn"])
    assert run_epoch(PackedLoader(spawning)) == run_epoch(PackedDataset(config_for())) == expected_batches()
    assert written == ["a.jsonl"] and not capsys.readouterr().err


def test_a_later_use_reads_no_input_and_loads_no_tokenizer(build_tokenizer, monkeypatch, written):
    build_tokenizer().save_pretrained("tokenizer")
    first = run_epoch(PackedLoader(config_for(tokenizer="tokenizer")))
    with monkeypatch.context() as patch:
        patch.setattr(recipe.RecipeFinder, "_read", None)
        patch.setattr(raw_source, "tokenizer_of", lambda _: pytest.fail("The tokenizer was loaded."))
        assert run_epoch(PackedLoader(config_for(tokenizer="tokenizer"))) == first
    Path("a.jsonl").touch()
    Path("moved").mkdir()
    PackedLoader(config_for(str(Path("a.jsonl").rename("moved/a.jsonl")), tokenizer="tokenizer"))
    assert len(written) == 1


def test_any_change_rebuilds_that_source_alone_and_a_resume_says_what_it_was(build_tokenizer, written):
    build_tokenizer().save_pretrained("tokenizer")
    save(Path("b.jsonl"), CHATS[:9]), save(Path("own.jinja"), CHATML)
    own = {"chat_template": "own.jinja"}
    config = config_for(["b.jsonl", {"path": "a.jsonl", "prepare": own}], tokenizer="tokenizer")

    def rebuilt(change, what, first="a.jsonl"):
        state = PackedLoader(config).state_dict()
        written.clear()
        change()
        with pytest.raises(StateError, match=f"For {first}, {what} changed.*name its old shards, (.*), in"):
            PackedLoader(config).load_state_dict(state)
        return written

    def same_size_and_time():
        before = os.stat("a.jsonl")
        Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("Answer 7", "Answer 8"))
        os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert rebuilt(same_size_and_time, "its files") == ["a.jsonl"]
    assert rebuilt(lambda: own.update(train_on="all"), "the options under prepare") == ["a.jsonl"]
    with pytest.warns(UserWarning, match="a.jsonl and b.jsonl were written with different chat templates"):
        other = "{{ bos_token }}" + CHATML
        assert rebuilt(lambda: save(Path("own.jinja"), other), "the chat template.*") == ["a.jsonl"]
        larger = build_tokenizer(words="Question Answer")
        both = rebuilt(lambda: larger.save_pretrained("tokenizer"), "the tokenizer", "b.jsonl")
        assert both == ["b.jsonl", "a.jsonl"]


def test_a_change_to_a_registered_shape_rebuilds(written, monkeypatch):
    monkeypatch.setitem(CUSTOM_SHAPES, "own", None)
    register_shape("own", "messages")(lambda record: {"text": "one"})
    assert str(show_samples(config_for())[0]) == "o[[ne<|end|>]]"
    register_shape("own", "messages")(lambda record: {"text": "two"})
    assert str(show_samples(config_for())[0]) == "t[[wo<|end|>]]"


def test_after_an_upgrade_a_resume_reads_the_shards_that_its_state_names(monkeypatch, capsys):
    loader = PackedLoader(config_for())
    next(iter(loader))
    state, rest = json.loads(json.dumps(loader.state_dict())), run_epoch(loader)
    assert len(json.dumps(state)) < 2000
    monkeypatch.setattr(recipe, "RULES", -1)
    monkeypatch.setattr("streampack.records.tokenizers.tokenizer._bytes", lambda text: np.ones(3, "u1"))
    resumed = PackedLoader(config_for())
    assert run_epoch(resumed) != rest
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state and run_epoch(resumed) == rest
    del loader, resumed
    gc.collect()
    command(capsys, "cache", "--clear")
    with pytest.raises(StateError, match=r"this release's way of writing changed.*start without the state"):
        PackedLoader(config_for()).load_state_dict(state)
    forged = state["data"] | {"fingerprint": 'x {"prepared": ["../../etc"]}'}
    with pytest.raises(StateError, match="'fingerprint' is"):
        PackedLoader(config_for()).load_state_dict(state | {"data": forged})


def test_folders_globs_and_splits(written):
    (
        save(Path("set/train-00000-of-00001.jsonl"), CHATS),
        save(Path("set/test-00000-of-00001.jsonl"), CHATS[:4]),
    )
    assert run_epoch(PackedLoader(config_for("set"))) == expected_batches()
    assert run_epoch(PackedLoader(config_for("set/train*"))) == expected_batches() and len(written) == 1
    assert "4 samples" in repr(PackedLoader(load_config(config_for("set"), ["data.split=test"])))
    with pytest.raises(InputError, match="has no split 'test'"):
        PackedLoader(load_config(config_for(), ["data.split=test"]))
    folder = str(energon_folder(Path("energon")))
    assert sorted(map(str, show_samples(config_for(folder), 9))) == [
        f"{text[0]}[[{text[1]}<|end|>]]" for text in ("0a", "1a", "1b")
    ]


def test_shards_stay_where_they_are_beside_raw_sources(written):
    convert("a.jsonl", "shards")
    Path("foreign").mkdir()
    Path("foreign/x.tar").write_bytes(Path("shards/shard-000000.tar").read_bytes())
    with FileServer("shards") as server:
        paths = ["shards", "shards/*.tar", "foreign", server.url, "a.jsonl"]
        loader = PackedLoader(config_for([{"path": path, "weight": 1} for path in paths]))
        assert "150 samples" in repr(loader) and written == ["a.jsonl"]


def test_a_url_is_a_source_and_a_new_version_of_it_is_noticed(written):
    with FileServer(".") as server:
        config = config_for(f"{server.url}/a.jsonl?signature=secret")
        assert run_epoch(PackedLoader(config)) == run_epoch(PackedLoader(config)) == expected_batches()
        save(Path("a.jsonl"), CHATS[1:])
        assert run_epoch(PackedLoader(config)) == expected_batches() and len(written) == 2


def test_an_unchanged_object_in_a_store_is_not_downloaded_again(written, monkeypatch):
    bucket, options = s3_bucket()
    config = config_for(f"{bucket}/raw") | {"storage": {"options": options}}
    monkeypatch.setattr(recipe.RecipeFinder, "_read", None)
    for records in (CHATS, CHATS, CHATS[1:]):
        Storage(options).write(f"{bucket}/raw/a.jsonl", save(Path("a.jsonl"), records).read_bytes())
        assert run_epoch(PackedLoader(config)) == expected_batches()
    assert len(written) == 2


@pytest.mark.parametrize("inner", ["", "/data", "/data/train-*", "/data/train-00000-of-00001.parquet"])
def test_a_dataset_on_the_hub(written, inner):
    Path("hub/data").mkdir(parents=True), save(Path("hub/README.md"), "A dataset.")
    for name, records in (("train", CHATS), ("test", CHATS[:3])):
        datasets.Dataset.from_list(records).to_parquet(f"hub/data/{name}-00000-of-00001.parquet")
    with hub_server("hub") as server:
        config = config_for(f"hf://datasets/{REPOSITORY}{inner}")
        config["storage"] = {"options": {"endpoint": server.url, "token": False}}
        assert run_epoch(PackedLoader(config)) == expected_batches()
        server.served.clear()
        PackedLoader(config)
        assert not server.served and len(written) == 1


def test_a_dataset_object(written):
    dataset = datasets.Dataset.from_list(CHATS[::-1]).select(range(29, -1, -1))
    assert run_epoch(PackedLoader(config_for([dataset]))) == expected_batches()
    config = load_config(config_for([{"path": dataset, "weight": 1}]))
    assert run_epoch(PackedLoader(config)) and written == ["Dataset of 30 rows"]
    assert run_epoch(PackedLoader(config_for([dataset.shuffle(1)]))) != expected_batches()
    for message, wrong in {
        "Pass one, as in": datasets.DatasetDict(train=dataset),
        "IterableDataset cannot": dataset.to_iterable_dataset(),
        "dataset.map": dataset.with_transform(dict),
    }.items():
        with pytest.raises(ConfigError, match=message):
            PackedLoader(config_for([wrong]))


def test_mistakes_are_explained_in_the_configs_own_terms():
    save(Path("folder/b.csv"), "text\nHi\n")
    for source in ("a.jsonl", "folder", "*.jsonl", datasets.Dataset.from_list(CHATS)):
        with pytest.raises(ConfigError, match=r"is raw data.*\n  prepare:\n    tokenizer: "):
            PackedLoader(make_config([source]))
    with pytest.raises(ShardError, match="with a prepare section"):
        PackedLoader(make_config(energon_folder(Path("energon"))))
    for wrong, kind in (("folder", "a folder"), ("a.jsonl", "data")):
        with pytest.raises(ConfigError, match=rf"is {kind}, and a config is.*\n  data: {{sources: {wrong}}}"):
            PackedLoader(wrong)
    with pytest.raises(ConfigError, match=r"prepare\.map is not a setting.*Did you mean prepare\.columns"):
        PackedLoader(config_for(map={}))
    save(Path("bad.jsonl"), [CHATS[0], {"dialog": CHATS[0]["messages"]}])
    with pytest.raises(
        InputError, match=r"line 2.*prepare\.columns: \{messages: dialog\}.*prepare\.on_error: skip\."
    ):
        PackedLoader(config_for("bad.jsonl"))
    assert "1 samples" in repr(PackedLoader(config_for("bad.jsonl", on_error="skip")))


def test_a_file_that_changes_meanwhile_or_a_damaged_entry_is_never_served(written, monkeypatch, cache_dir):
    write = raw.write_dataset
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="changed while it was being prepared"),
    ):
        patch.setattr(
            raw,
            "write_dataset",
            lambda *given, **more: save(Path("a.jsonl"), CHATS[2:]) and write(*given, **more),
        )
        PackedLoader(config_for())
    save(Path("a.jsonl"), CHATS)
    assert run_epoch(PackedLoader(config_for())) == expected_batches()
    next(cache_dir.glob("prepared/*/*.tar")).unlink()
    assert run_epoch(PackedLoader(config_for())) == expected_batches()


UNGUARDED = """
import json, os, sys, time, streampack
from streampack.write.runner import PartRunner
run = PartRunner.__call__
def slowly(self, part):
    while part.number == 2 and not os.path.exists("go"):
        open("stuck", "w").close()
        time.sleep(0.02)
    return run(self, part)
PartRunner.__call__ = slowly
loader = streampack.PackedLoader("config.json")
print("keys", sum(len(batch.keys) for batch in loader), flush=True)
"""


@pytest.mark.slow
def test_ranks_write_once_and_take_over_from_a_killed_writer(cache_dir, tmp_path, capsys):
    save(Path("config.json"), json.dumps(config_for(max_shard_samples=8))), save(Path("script.py"), UNGUARDED)

    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "3", "PYTHONPATH": str(ROOT)}
        with open(f"{rank}.log", "w") as log:
            return subprocess.Popen(
                [sys.executable, "script.py"], env=os.environ | place, stdout=log, stderr=log
            )

    def log(rank):
        return Path(f"{rank}.log").read_text()

    ranks = [start(0)]
    try:
        eventually(Path("stuck").exists)
        ranks += [start(1), start(2)]
        eventually(
            lambda: all("Waiting for another process to prepare a.jsonl" in log(rank) for rank in (1, 2))
        )
        assert "unfinished: kept, as a job uses it" in command(capsys, "cache", "--clear")
        ranks[0].send_signal(signal.SIGKILL)
        ranks[0].wait()
        Path("go").touch()
        assert [rank.wait() for rank in ranks[1:]] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    both = log(1) + log(2)
    assert both.count("Preparing") == 1 and "resumed  2 parts" in both and both.count("keys") == 2

    # Another node, with processes of its own.
    command(capsys, "prepare", "config.json", f"storage.cache_dir={tmp_path / 'other'}", "--processes", 2)
    (ours,), (theirs,) = (Path(root, "prepared").glob("*/") for root in (cache_dir, "other"))
    assert ours.name == theirs.name and files_of(ours, "*") == files_of(theirs, "*")


@pytest.mark.slow
def test_it_works_under_torchrun(tmp_path):
    save(Path("config.json"), json.dumps(config_for(str(tmp_path / "a.jsonl"))))
    script = f"import os; os.chdir({str(tmp_path)!r}); os.dup2(1, 2)" + UNGUARDED
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    output = run_python(*torchrun, "--master-port", free_port(), save(tmp_path / "script.py", script))
    counts = [int(line.split()[1]) for line in output.splitlines() if line.startswith("keys")]
    assert output.count("Preparing") == 1 and len(counts) == 2 and sum(counts) == 30


@pytest.mark.slow
def test_the_commands_take_such_a_config(capsys, start, written):
    save(Path("b.jsonl"), CHATS[:5])
    config = config_for(["a.jsonl", "b.jsonl"])
    save(Path("config.json"), json.dumps(config))
    assert command(capsys, "prepare", "config.json").count("is ready in") == 2
    assert "Epoch 0:" in command(capsys, "plan", "config.json")
    inputs = json.loads(command(capsys, "inspect", "config.json", "--json"))["dataset"]["inputs"]
    assert [(each["name"], each["samples"]) for each in inputs] == [("a.jsonl", 30), ("b.jsonl", 5)]
    assert "Question 0" in command(capsys, "inspect", "a.jsonl", "prepare.tokenizer=bytes", "--show", 1)
    with PackedLoader(remote(config, start(config).ready())) as loader:
        assert run_epoch(loader) == run_epoch(PackedLoader(config))
    assert written == ["a.jsonl", "b.jsonl"]


@pytest.mark.slow
def test_the_cache_is_listed_and_what_is_in_use_stays(capsys, cache_dir):
    save(Path("b.jsonl"), CHATS[:5])
    PackedLoader(config_for("b.jsonl"))
    loader = PackedLoader(config_for())
    gc.collect()
    listing = command(capsys, "cache")
    assert (
        "a.jsonl, bytes: in use" in listing and "b.jsonl, bytes: used 20" in listing and "digests/" in listing
    )
    assert "removed" not in command(capsys, "cache", "--older-than", 1)
    used, unused = (kept.key for kept in list_prepared(str(cache_dir)))
    assert "kept, as a job uses it" in command(capsys, "cache", "--remove", used[:8], "--remove", unused)
    assert [kept.key for kept in list_prepared(str(cache_dir))] == [used] and run_epoch(
        loader
    ) == expected_batches()
    del loader
    gc.collect()
    assert "removed" in command(capsys, "cache", "--older-than", 0)
    assert "holds no prepared shards" in command(capsys, "cache")


def test_loaders_and_writers_say_what_they_are():
    with warnings.catch_warnings(action="error"), ShardWriter("own", "bytes") as writer:
        writer.write({"text": "abc"})
        assert repr(writer) == f"ShardWriter({os.path.abspath('own')!r}, tokenizer 'bytes', 1 records, open)"
    assert repr(writer).endswith("closed with 1 samples)")
    what = "'own': 1 samples, 4 tokens; batches of 1 x 64 as packed rows; rank 0 of 1"
    assert repr(PackedLoader(make_config("own"))) == f"PackedLoader({what}, epoch 0 after 0 packs)"
    assert repr(PackedDataset(make_config("own"))) == f"PackedDataset({what})"
