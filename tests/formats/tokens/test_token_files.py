"""Other programs' token files are sources like any other."""

import gzip
import itertools
import json
import pickle

import numpy as np
import pytest

from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.cli.main import main
from streampack.errors import ConfigError, ShardError, StateError
from streampack.formats.tokens import byte_file as bytefile
from streampack.formats.tokens import sample_reader as token_reader
from streampack.formats.tokens import token_file
from streampack.storage import ranges
from tests.formats.tokens import writers
from tests.formats.tokens.writers import (
    FORMATS,
    by_key,
    make_documents,
    overwrite,
    write_format,
    write_megatron,
)
from tests.models import toys
from tests.servers import FileServer, s3_bucket
from tests.service.workers import remote
from tests.support import assert_delivers, assert_resumes, keys_of, make_config, run_epoch, write_lengths


def loader_of(*sources, width=64, **sections):
    return PackedLoader(make_config(list(sources), width, **{"loader": {"batch_size": 8}} | sections))


def run(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as exit:
        main([*map(str, arguments)])
    output = " ".join("".join(capsys.readouterr()).split())
    assert exit.value.code == status, output
    return output


def contents(loader):
    """Each sequence's ids and labels, whatever its key."""
    rows = (
        zip(each["input_ids"].unbind(), each["labels"].unbind(), strict=True)
        for each in (batch.samples() for batch in loader)
    )
    return sorted((ids.tolist(), labels.tolist()) for ids, labels in itertools.chain(*rows))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_with_nothing_written_beside_it(tmp_path, name):
    source, samples = write_format(name, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert_delivers(pickle.loads(pickle.dumps(loader_of(source))), samples)
    for batch in loader_of(source, width=8, packing={"overlong": "split"}):
        assert batch.global_loss_tokens == (batch.labels != -100).sum()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_across_shards_and_blocks_of_a_scan(tmp_path, name, monkeypatch):
    monkeypatch.setattr(token_file, "_MIN_DOCUMENTS", 4)
    monkeypatch.setattr(bytefile, "_PASS_BYTES", 64)
    source, samples = write_format(name, tmp_path, 30)
    assert len(open_sources(load_config(make_config([source]))).shards) == 8
    assert_delivers(loader_of(source), samples)


def test_every_integer_type_is_read_in_one_source(tmp_path):
    samples = {}
    for dtype in ("uint8", "int8", "int16", "uint16", "int32", "int64"):
        documents = [*make_documents(5), [min(np.iinfo(dtype).max, 2**31 - 1), 0]]
        write_megatron(tmp_path, documents, dtype, dtype)
        samples |= by_key(dtype, documents)
    assert_delivers(loader_of(tmp_path), samples)


def test_more_files_than_may_be_open_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(token_reader, "_OPEN_FILES", 2)
    samples = {}
    for seed in range(5):
        write_megatron(tmp_path, documents := make_documents(9, seed=seed), name=f"n{seed}")
        samples |= by_key(f"n{seed}", documents)
    assert_delivers(loader_of(tmp_path), samples)


def test_sequences_are_joined_into_documents_and_empty_ones_keep_their_numbers(tmp_path):
    source = write_megatron(tmp_path, [[1, 2, 3, 4, 5, 6]])
    writers.write_index(tmp_path / "a.idx", [2, 1, 0, 3], bounds=[0, 0, 2, 3, 4])
    assert_delivers(loader_of(source), by_key("a", [[], [1, 2, 3], [], [4, 5, 6]]))
    assert keys_of(loader_of(source, data={"exclude": "a:1"})) == ["a:3"]


def test_documents_beyond_2_to_the_32_tokens_are_read(tmp_path):
    writers.write_index(tmp_path / "a.idx", [2**22] * 1100 + [3])
    (tmp_path / "a.bin").touch()
    overwrite(tmp_path / "a.bin", 2 * 1100 * 2**22, np.array([7, 8, 9], np.uint16).tobytes())
    (batch,) = loader = loader_of({"path": tmp_path / "a", "where": "length < 9"})
    assert_delivers([batch], {"a:1100": {"input_ids": [7, 8, 9]}})
    assert batch.sample_ids == ["a/a.bin@1024#76"] and loader.source_names == ["a"]


def test_a_real_megatron_pair_is_read(shared):
    prefix = shared / "data/tokens/ag_news_prompt_inputs_document"
    batches = list(loader_of(prefix, width=256, data={"shuffle": False}))
    assert (sum(len(each.keys) for each in batches), sum(each.num_tokens for each in batches)) == (100, 5945)
    rows = {
        key: ids
        for each in batches
        for key, ids in zip(each.keys, each.samples()["input_ids"].unbind(), strict=True)
    }
    found = [each for number in range(100) for each in rows[f"{prefix.name}:{number}"].tolist()]
    assert found == np.fromfile(f"{prefix}.bin", np.int32).tolist()


def test_every_spelling_gives_the_same_batches(tmp_path):
    write_megatron(folder := tmp_path / "a", make_documents(20))
    expected = run_epoch(loader_of(folder))
    for path in ("a", "a.bin", "a.idx", "*", "*.idx", "[a]", "{a..a}.bin", "**/*.bin"):
        loader = loader_of(folder / path)
        assert run_epoch(loader) == expected
        assert loader.peek().sample_ids[0].startswith("a/a.bin@0#")
    assert run_epoch(loader_of(tmp_path / "*")) == expected


@pytest.mark.parametrize("sections", [{}, {"prepare": {}}])
def test_what_megatron_has_cached_beside_its_data_is_no_data(tmp_path, sections):
    source = write_megatron(tmp_path, [[1, 2]])
    (cache := tmp_path / "a/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / f"{'0f' * 16}-GPTDataset-train-document_index.npy", np.arange(3))
    (cache / f"{'0f' * 16}-GPTDataset-train-description.txt").write_text("settings")
    np.save(tmp_path / "a_train_indexmap_9ns_2048sl_1234s_doc_idx.npy", np.arange(3))
    assert keys_of(loader_of(source, **sections)) == keys_of(loader_of(tmp_path, **sections)) == ["a:0"]


def test_tar_shards_go_before_token_files_and_take_none_of_their_keys(tmp_path):
    samples = write_lengths(tmp_path, [5, 9])
    write_megatron(tmp_path, [[1, 2]])
    assert_delivers(loader_of(tmp_path), samples)
    with pytest.raises(ConfigError, match="has dtype, which is only for token files"):
        loader_of({"path": tmp_path, "dtype": "uint16"})


def test_a_folder_with_splits_needs_a_choice(tmp_path):
    write_megatron(tmp_path, [[1, 2]], name="train")
    write_megatron(tmp_path, [[3, 4]], name="val")
    with pytest.raises(
        ConfigError, match=r"holds the splits train, val. Choose one, as in data.split: train"
    ):
        loader_of(tmp_path)
    with pytest.warns(UserWarning, match="only the split validation is read"):
        assert keys_of(loader_of(tmp_path, data={"split": "validation"})) == ["val:0"]


def test_a_prepare_section_takes_arrow_and_json_but_no_other_token_files(tmp_path):
    arrow, _ = write_format("feather", tmp_path / "arrow", 3)
    dolma, samples = write_format("dolma", tmp_path / "dolma", 3)
    (tmp_path / "rows.bin").write_text('{"input_ids": [1, 2]}')
    assert_delivers(loader_of(dolma, prepare={}), samples)
    assert not any(":" in key for key in keys_of(loader_of(arrow, tmp_path / "rows.bin", prepare={})))


def test_arrays_beside_raw_data_are_not_taken_for_token_files(tmp_path):
    np.save(tmp_path / "clusters.npy", np.arange(3))
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"text\nsome words\n"))
    assert len(keys_of(loader_of(tmp_path, prepare={"tokenizer": "bytes"}))) == 1
    with pytest.raises(ConfigError, match="is raw data and no shards"):
        loader_of(tmp_path)


def test_arrow_columns_may_have_other_names_and_unread_lists_are_named(tmp_path):
    source = writers.write_columns(
        tmp_path, {"tokens": [[4, 5, 6]], "trains": [[0, 0, 1]], "scores": [[0.5]]}
    )
    with pytest.warns(UserWarning, match="without its lists scores"):
        loader = loader_of(source, data={"fields": {"input_ids": "tokens", "loss_mask": "trains"}})
    assert_delivers(loader, {"a:0": {"input_ids": [4, 5, 6], "loss_mask": [0, 0, 1]}})


@pytest.fixture
def blend(tmp_path, monkeypatch):
    """Megatron's files, masked ones and tar shards; and their samples."""
    monkeypatch.setattr(token_file, "_MIN_DOCUMENTS", 8)
    write_megatron(tmp_path / "web", documents := make_documents(40), "int32", "web")
    _, masked = write_format("datatrove with losses", tmp_path / "chat", 12)
    samples = by_key("web", documents) | masked | write_lengths(tmp_path / "tars", [5, 9, 3, 12])
    return [tmp_path / name for name in ("web", "chat", "tars")], samples


def test_they_blend_with_tar_shards_across_ranks_and_lanes_and_resume(blend):
    paths, samples = blend
    config = make_config(paths, 32, data={"lanes": 2}, loader={"batch_size": 4})
    assert_delivers(
        [each for rank in range(3) for each in PackedLoader(config, rank=rank, world_size=3)], samples
    )
    weighted = [{"path": path, "weight": weight} for path, weight in zip(paths, (3, 2, 1), strict=True)]
    sections = {
        "packing": {"overlong": "split"},
        "loader": {"batch_size": 32},
    }
    assert_resumes(lambda: loader_of(*weighted, width=16, **sections))


def test_samples_are_selected_and_a_run_is_changed(blend):
    (web, *_), samples = blend
    own = {key for key in samples if key.startswith("web:")}
    train, held = (
        set(keys_of(loader_of(web, data={"holdout": 0.3, "split": split}))) for split in (None, "validation")
    )
    assert train and held and train == own - held
    long = {key for key in own if len(samples[key]["input_ids"]) > 10}
    assert set(keys_of(loader_of({"path": web, "where": "length > 10"}))) == long
    with pytest.raises(ConfigError, match="score"):
        loader_of({"path": web, "where": "score > 1"})

    first = loader_of(web, loader={"batch_size": 2})
    seen = set(next(iter(first)).keys)
    second = loader_of(web, data={"exclude": ["web/web.bin@8", "web.bin@16#1", "web:39"]})
    second.load_state_dict(first.state_dict(), allow_changes=True)
    gone = {f"web:{number}" for number in (*range(8, 16), 17, 39)}
    assert sorted(keys_of(second)) == sorted(own - seen - gone)


def test_a_whole_file_is_excluded_by_any_of_its_names(blend, tmp_path):
    paths, samples = blend
    web, rest = paths[0], sorted(key for key in samples if not key.startswith("web:"))
    (tmp_path / "bad.txt").write_text("web.bin\n")
    for entry in ("web/web.bin", "web.idx", "web/web", web / "web.bin", web / "web", tmp_path / "bad.txt"):
        assert sorted(keys_of(loader_of(*paths, data={"exclude": str(entry)}))) == rest
    with pytest.raises(ConfigError, match="matches no file, shard or sample"):
        loader_of(*paths, data={"exclude": "chat/web.bin"})
    write_megatron(tmp_path / "more", [[1, 2]], name="web")
    with pytest.raises(ConfigError, match=r"ambiguous.*web/web\.bin or more/web\.bin"):
        loader_of(web, tmp_path / "more", data={"exclude": "web.bin"})
    assert keys_of(loader_of(web, tmp_path / "more", data={"exclude": "web/web.bin"})) == ["web:0"]


def test_a_state_follows_moved_data_and_notices_other_ids(tmp_path):
    state = loader_of(write_megatron(tmp_path / "one", [[1, 2], [3, 4]])).state_dict()
    loader_of(
        write_megatron(tmp_path / "two", [[1, 2], [3, 4]], name="b") | {"vocab_size": 9}
    ).load_state_dict(state)
    with pytest.raises(StateError):
        loader_of(write_megatron(tmp_path / "three", [[1, 2], [3, 5]])).load_state_dict(state)


@pytest.mark.slow
def test_workers_and_data_workers_give_the_same_batches(tmp_path, start):
    config = make_config([write_format("olmo", tmp_path / "data")[0]])
    worker, expected = start(config), run_epoch(PackedLoader(config))
    with PackedLoader(config | {"loader": {"num_workers": 1}}) as loader:
        assert run_epoch(loader) == expected
    with PackedLoader(remote(config, worker.ready())) as loader:
        assert run_epoch(loader) == expected


@pytest.mark.filterwarnings("ignore:This model has no loss")
def test_a_model_is_compared_with_the_vocabulary_that_the_source_gives(tmp_path):
    source, model = write_megatron(tmp_path, make_documents(5)), toys.Convolution()
    size = model.embed.num_embeddings
    assert PackedLoader(make_config([source | {"vocab_size": size}]), model=model).vocab_size == size
    with pytest.raises(ConfigError, match=f"has the token id {size:,}"):
        PackedLoader(make_config([source | {"vocab_size": size + 1}]), model=model)


@pytest.mark.parametrize(
    ("name", "path"), [("megatron", "a"), ("olmo", "token_ids_part_0.npy"), ("arrow", "")]
)
def test_remote_files_are_fetched_once(tmp_path, name, path, monkeypatch):
    monkeypatch.setattr(bytefile, "EXTENT_BYTES", 512)
    monkeypatch.setattr(bytefile, "_SMALL_EXTENT_BYTES", 128)
    monkeypatch.setattr(ranges, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(ranges, "_BLOCK_MULTIPLE", 8)
    source, samples = write_format(name, tmp_path / "data", 40)
    (tmp_path / "data/state.json").write_text(json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    with FileServer(tmp_path) as server:
        source["path"] = f"{server.url}/data/{path}"
        assert_delivers(loader_of(source), samples)
        monkeypatch.setattr(ranges, "_fill", lambda *_: lambda _: pytest.fail("it is fetched again"))
        monkeypatch.setattr(ranges, "_read", lambda *_: pytest.fail("it is fetched again"))
        for method in ("_download", "blocks", "fingerprint"):
            monkeypatch.setattr(bytefile.ByteFile, method, lambda *_: pytest.fail("it is fetched again"))
        assert_delivers(loader_of(source), samples)


def test_the_name_of_a_host_or_bucket_is_no_prefix(tmp_path):
    with FileServer(tmp_path) as server, pytest.raises(ShardError, match="HTTP cannot list a folder"):
        loader_of(server.url)
    assert not any(".idx" in str(request) or ".bin" in str(request) for request in server.asked)


def test_a_folder_in_a_bucket_is_read(tmp_path):
    url, options = s3_bucket()
    _, samples = write_format("datatrove with losses", tmp_path)
    pytest.importorskip("s3fs").S3FileSystem(**options).put(str(tmp_path), f"{url}/data", recursive=True)
    assert_delivers(loader_of(f"{url}/data", storage={"options": options}), samples)


@pytest.mark.parametrize(("name", "path"), [("megatron", "a"), ("dolma", ""), ("datatrove with losses", "*")])
def test_they_are_inspected_verified_and_converted(tmp_path, capsys, name, path):
    source, samples = write_format(name, tmp_path / "data")
    path = tmp_path / "data" / path
    assert "document 3" in run(capsys, "inspect", path, "--width", 64, "--key", "a:3")
    output = run(capsys, "verify", path, "--processes", 1)
    assert (
        "have no checksums" in output and f"No damage in 1 token files and {len(samples)} samples" in output
    )
    assert "outside 0..49" in run(capsys, "verify", path, "--vocab-size", 50, "--processes", 1, status=1)
    run(capsys, "write", path, "--out", tmp_path / "shards", "--processes", 1, "--on-error", "skip")
    assert contents(loader_of(tmp_path / "shards")) == contents(
        loader_of(source | {"where": "loss_tokens > 0"})
    )


def test_write_takes_a_description(tmp_path, capsys):
    source, _ = write_format("nanogpt", tmp_path)
    flags = ["--out", tmp_path / "shards", "--dtype", "uint16", "--eos-token-id", 1]
    assert "--dtype uint16 and --eos-token-id" in run(capsys, "write", source["path"], *flags[:2], status=1)
    run(capsys, "write", source["path"], *flags, "--part", "0/2")
    run(capsys, "write", source["path"], *flags[:-1], 2, "--part", "1/2")
    assert "eos_token_id: 1 against 2" in run(capsys, "merge", flags[1], "--expect", 2, status=1)
    run(capsys, "write", source["path"], *flags, "--part", "1/2")
    run(capsys, "merge", flags[1], "--expect", 2)
    assert contents(loader_of(tmp_path / "shards")) == contents(loader_of(source))
    assert "no input is one" in run(capsys, "write", flags[1], "--out", tmp_path / "b", *flags[2:], status=1)


def test_index_records_a_description_for_every_command(tmp_path, capsys):
    source, samples = write_format("nanogpt", tmp_path)
    path, out = source["path"], ["--out", tmp_path / "shards", "--processes", 1]
    refusal = run(capsys, "write", path, *out, status=1)
    assert "does not say what type its ids have" in refusal and "utf-16" not in refusal
    assert "Choose from" in run(capsys, "index", path, "--dtype", "float32", status=1)
    assert "Checksummed 20 samples" in run(capsys, "index", path, "--dtype", "uint16", "--eos-token-id", 1)
    assert_delivers(loader_of(path), samples)
    assert "no checksums" not in run(capsys, "verify", path)
    assert "document 3" in run(capsys, "inspect", path, "--key", "a:3")
    run(capsys, "write", path, *out)
    assert contents(loader_of(tmp_path / "shards")) == contents(loader_of(source))


@pytest.mark.parametrize("flags", [[], ["--cache"]])
def test_checksums_find_damage_and_change_no_state(tmp_path, capsys, flags):
    source = write_megatron(tmp_path, [[5] * 32_768, [6] * 32_768, [7, 8]], "int32")
    options = {"width": 32_768, "loader": {"batch_size": 3}}
    state = loader_of(source, **options).state_dict()
    run(capsys, "index", tmp_path, *flags)
    assert (tmp_path / "a.bin.checksums").exists() != bool(flags)
    loader_of(source, **options).load_state_dict(state)

    overwrite(tmp_path / "a.bin", 140_000, b"\1")
    problem = "a.bin: bytes 131,072 to 196,607 fail their checksum"
    assert problem in run(capsys, "verify", tmp_path, status=1)
    with pytest.raises(ShardError, match=problem):
        list(loader_of(source, **options))
    with pytest.warns(UserWarning, match=problem):
        (batch,) = loader_of(source, width=32_768, loader={"batch_size": 3, "on_error": "skip"})
    assert set(batch.labels.flatten().tolist()) == {-100, 5, 8}

    write_megatron(tmp_path, [[1, 2]])
    with pytest.raises(ShardError, match="but had 262,152 when it was indexed"):
        loader_of(source)
    run(capsys, "index", tmp_path)
    assert keys_of(loader_of(source)) == ["a:0"]
