"""A source means the same shards however it is spelt, to the loader, to `verify` and to `write`."""

import gzip
import json
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest

from streampack import PackedLoader, ShardWriter, load_config
from streampack.catalog.opening import open_sources
from streampack.errors import ConfigError, InputError, ShardError, StorageError, StreampackError
from streampack.formats.listing import Kind
from streampack.formats.resolve import Resolver
from streampack.formats.verify import verify
from streampack.storage.files import Storage
from streampack.storage.listing import Glob
from streampack.write.inputs.files import find_inputs
from tests.formats.tar.tars import token_members, write_tar
from tests.formats.tokens.writers import write_datatrove, write_megatron
from tests.servers import FileServer, s3_bucket
from tests.support import keys_of, make_config, make_samples, write_dataset
from tests.write.support import save

SPELLINGS = ["all", "all/*", "all/*/shard-*.tar", "all/**/*.tar", "al?", "all/**"]
each_spelling = pytest.mark.parametrize("source", SPELLINGS)


@pytest.fixture(autouse=True)
def _datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("code", "web"):
        write_dataset(f"all/{name}", [make_samples([3] * 2, f"{name}{shard}-") for shard in range(2)])


def loaded(source, **sections):
    return sorted(keys_of(PackedLoader(make_config(source, **sections))))


def to_write(source, remarks=None):
    return find_inputs([source], Storage(), "out", [] if remarks is None else remarks)


def problems(source):
    return " ".join(problem for found in verify(source, Storage()) for problem in found.problems)


def assert_all_see(source, shards):
    assert len(keys := loaded(source)) == len(set(keys)) == 2 * shards
    assert sum(found.shards for found in verify(source, Storage())) == len(to_write(source)) == shards


def assert_all_refuse(source, message):
    for read in (loaded, to_write):
        with pytest.raises(StreampackError, match=message):
            read(source)
    assert message in problems(source)


@each_spelling
def test_a_linked_folder_is_read(source):
    os.rename("all/code", "elsewhere")
    os.symlink("../elsewhere", "all/code")
    assert_all_see(source, 4)


@each_spelling
@pytest.mark.parametrize("target", ["web", ".", ".."])
@pytest.mark.filterwarnings("ignore:Links lead to")
def test_a_link_brings_no_shard_twice_and_changes_no_state(source, target):
    state = PackedLoader(make_config(source)).state_dict()
    os.symlink(target, "all/a-link")
    assert_all_see(source, 4)
    assert PackedLoader(make_config(source)).state_dict() == state


def test_a_second_way_to_a_shard_is_reported_and_refused_where_it_is_named():
    os.symlink("web", "all/latest")
    os.symlink("code/shard-000000.tar", "all/first.tar")
    with pytest.warns(UserWarning, match=r"Links lead to 3 files a second time"):
        assert len(loaded("all")) == 8
    for named in (["all/web", "all/latest"], "all/{latest,web}", ["all/first.tar", "all/code"]):
        with pytest.raises(ConfigError, match="twice, once through a link"):
            loaded(named)


@each_spelling
def test_a_dangling_link_is_refused(source):
    os.symlink("../not-mounted", "all/math")
    assert_all_refuse(source, "all/math is a link to ../not-mounted")


@each_spelling
def test_a_folder_that_cannot_be_listed_is_refused(source, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("code"):  # root may list any folder, whatever its mode
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for read in (loaded, to_write):
        with pytest.raises(StorageError, match=r"Cannot list .*code"):
            read(source)
    assert "Cannot list" in problems(source)


@each_spelling
def test_an_unfinished_dataset_is_refused(source):
    writer = ShardWriter("all/math", max_shard_samples=1)
    writer.write({"input_ids": [1, 2]})
    assert_all_refuse(source, "math is not a whole dataset")
    assert len(find_inputs([source], Storage(), "all/math", [])) == 4  # but not by its own job


@each_spelling
@pytest.mark.parametrize("gone", ["*1.tar*", "*.tar*"])
def test_a_listed_shard_that_is_gone_is_refused(tmp_path, source, gone):
    for path in tmp_path.glob(f"all/code/{gone}"):
        path.unlink()
    assert_all_refuse(source, ".tar is missing")


@each_spelling
def test_a_shard_that_its_manifest_does_not_list_is_reported_and_not_read(source):
    shutil.copy("all/web/shard-000000.tar", "all/web/shard-new-000000.tar")
    with pytest.warns(UserWarning, match="shard-new-000000.tar"):
        assert len(loaded(source)) == 8
    assert len(to_write(source, remarks := [])) == 4 and "shard-new-000000.tar" in remarks[0]
    assert "not in the manifest" in problems(source)


def energon(tmp_path, split_parts):
    for name in ("shard-a", "shard-b"):
        write_tar(tmp_path / f"all/chat/{name}.tar", token_members(make_samples([3] * 2, name)))
    (tmp_path / "all/chat/.nv-meta").mkdir()
    (tmp_path / "all/chat/.nv-meta/split.json").write_text(json.dumps({"split_parts": split_parts}))


@each_spelling
def test_energons_validation_shards_are_not_trained_on(tmp_path, source):
    energon(tmp_path, {"train": ["shard-a.tar"], "val": ["shard-b.tar"]})
    assert len(keys := loaded(source)) == 10 and "shard-b0" not in keys
    assert len(to_write(source)) == 5 and not problems(source)
    assert (
        loaded("all/chat/*-b.tar")
        == loaded("all/chat/*.tar", data={"split": "val"})
        == ["shard-b0", "shard-b1"]
    )


def test_a_split_file_may_not_name_a_shard_outside_its_folder(tmp_path):
    energon(tmp_path, {"train": ["../web/shard-000000.tar"]})
    with pytest.raises(ShardError, match="outside its folder"):
        loaded("all/chat")


def test_another_programs_manifest_in_a_folder_without_shards_is_no_damage(tmp_path):
    (tmp_path / "all/speech").mkdir()
    (tmp_path / "all/speech/manifest.json").write_text('{"a": 1}\n{"a": 2}\n')
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_all_see("all", 4)


def test_a_glob_of_raw_files_reports_the_folders_that_it_leaves_out(tmp_path):
    for name in ("raw/a.jsonl", "raw/old/b.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    remarks = []
    assert [each.url for each in to_write("raw/*", remarks)] == ["raw/a.jsonl"]
    assert "b.jsonl" in remarks[0]
    assert [each.url for each in to_write("raw/o*")] == ["raw/old/b.jsonl"]
    with pytest.raises(InputError, match="No file matches"):
        to_write("raw/*.csv")


def files_in(folder, *names):
    for name in names:
        save(Path(folder, name), [{"text": name}])


def names_to_write(source, remarks=None):
    return [each.short_name for each in to_write(source, remarks)]


@pytest.mark.parametrize("source", ["raw", "raw/*", "raw/**"])
def test_a_datasets_documentation_is_no_data(source):
    notes = ["CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "LICENSE-MIT.txt", "README.md", "README_zh.md"]
    files_in("raw", "chats.jsonl", "changelog.jsonl", *notes)
    assert names_to_write(source, remarks := []) == ["changelog.jsonl", "chats.jsonl"]
    assert "passed over (6): CHANGELOG.md" in remarks[0]
    assert names_to_write("raw/CHANGELOG.md") == ["CHANGELOG.md"] and len(to_write("raw/*.md")) == 4


@pytest.mark.parametrize(
    "names",
    [
        ["chats.jsonl", "notes.md"],
        ["a.txt", "b.parquet"],
        ["0.parquet", "0.tar"],
        ["0.tar", "stats.json"],
        ["chats.csv", "chats.jsonl.gz"],
    ],
)
def test_a_folder_that_mixes_formats_ambiguously_is_refused_and_each_choice_works(names):
    files_in("raw", *names)
    with pytest.raises(InputError, match=f"holds both {names[0]} and {names[1]}") as error:
        to_write("raw")
    choices = re.findall(r"'(raw/.*?)'", str(error.value))
    may_be_copies = len({name.partition(".")[0] for name in names}) == 1
    together = [] if may_be_copies else [names]
    assert [names_to_write(choice) for choice in choices] == [names[:1], names[1:], *together]


def test_other_mixtures_are_read_in_name_order():
    files_in("tables", "b.csv", "a.jsonl", "c/a.parquet")
    files_in("prose", "b.md", "a.txt")
    assert names_to_write("tables") == ["a.jsonl", "b.csv", "c/a.parquet"]
    assert names_to_write("prose") == ["a.txt", "b.md"]


@pytest.mark.parametrize(
    ("names", "path", "kind", "kind_with_a_tokenizer"),
    [
        ("a.tar a.jsonl a.bin", "d", Kind.SHARDS, Kind.SHARDS),
        ("a.bin a.idx README.md", "d", Kind.TOKENS, Kind.TOKENS),
        ("a.bin a.idx README.md", "d/*", Kind.TOKENS, Kind.TOKENS),
        ("a.npy a.csv.gz", "d", Kind.TOKENS, Kind.TOKENS),
        ("a.bin a.idx b.jsonl", "d", Kind.TOKENS, Kind.RECORDS),
        ("a.bin a.idx a/b.jsonl", "d/a", Kind.TOKENS, Kind.RECORDS),
        ("a.arrow", "d", Kind.TOKENS, Kind.RECORDS),
        ("a.arrow", "d/a.arrow", Kind.TOKENS, Kind.RECORDS),
        ("a.jsonl", "d", Kind.RECORDS, Kind.RECORDS),
        ("part-0", "d/part-0", Kind.RECORDS, Kind.RECORDS),
        ("README.md a.png", "d", Kind.UNKNOWN, Kind.UNKNOWN),
    ],
)
@pytest.mark.parametrize("is_remote", [False, True])
def test_what_a_path_is_taken_for(tmp_path, names, path, kind, kind_with_a_tokenizer, is_remote):
    storage, root = Storage(), f"memory://{tmp_path.name}" if is_remote else str(tmp_path)
    for name in names.split():
        storage.write(f"{root}/d/{name}", b"{}")
    if is_remote and path == "d/part-0":  # nothing shows that it exists, so only a reader of records tries it
        kind = Kind.UNKNOWN
    for prefers_records, expected in ((False, kind), (True, kind_with_a_tokenizer)):
        (listing,) = Resolver(storage, prefers_records=prefers_records).resolve(f"{root}/{path}")
        assert listing.kind is expected


def test_a_tar_is_known_by_its_content_under_any_name():
    Path("data.gz").write_bytes(gzip.compress(Path("all/web/shard-000000.tar").read_bytes()))
    assert loaded("data.gz") == ["web0-0", "web0-1"]


def test_a_pattern_whose_names_hold_different_kinds_is_refused():
    write_megatron(Path("all/tokens"), [[1, 2]])
    for read in (loaded, problems):
        with pytest.raises(ShardError, match=r"tokens holds token files, but .*web holds tar shards"):
            read("all/{tokens,web}")


@pytest.mark.parametrize("sections", [{}, {"prepare": {"tokenizer": "bytes"}}])
def test_opening_a_remote_dataset_takes_one_request(sections):
    with FileServer("all") as server:
        open_sources(load_config(make_config(f"{server.url}/web") | sections))
    assert [path for path, _ in server.asked] == ["/web/manifest.json"]


@pytest.mark.parametrize("sections", [{}, {"prepare": {"tokenizer": "bytes"}}])
@pytest.mark.parametrize("kind", ["shards", "tokens"])
def test_each_folder_is_listed_once(monkeypatch, sections, kind):
    write_megatron(Path("tokens/inner"), [[1, 2]])
    root, listed, scandir = os.path.abspath("all" if kind == "shards" else kind), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    open_sources(load_config(make_config(root) | sections))
    inside = [path for path in listed if path.startswith(root)]
    assert len(inside) == len(set(inside)) == (3 if kind == "shards" else 2)


def test_a_bucket_is_resolved_like_a_disk(tmp_path):
    bucket, options = s3_bucket()
    storage, sections = Storage(options), {"storage": {"options": options}}
    for path in tmp_path.glob("all/*/*"):
        storage.write(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
    assert all(loaded(f"{bucket}/{source}", **sections) == loaded("all") for source in SPELLINGS)
    storage.write(f"{bucket}/all/math/.staging/job", b"1")
    for source in SPELLINGS:
        with pytest.raises(ShardError, match="not a whole dataset"):
            loaded(f"{bucket}/{source}", **sections)


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("*.tar", "a.tar"),
        ("**/*.tar", "a.tar b/a.tar b/c/a.tar"),
        ("*/**/a.tar", "b/a.tar b/c/a.tar"),
        ("[bx]/?.tar", "b/a.tar"),
        (".*/*", ".d/a.tar"),
    ],
)
def test_what_a_glob_matches(pattern, matched):
    names = ["a.tar", "b/a.tar", "b/c/a.tar", ".d/a.tar", "b/.a.tar"]
    assert [name for name in names if Glob(f"s3://x/{pattern}").matches(f"s3://x/{name}")] == matched.split()


def test_the_total_of_datatroves_merger_is_no_missing_file(tmp_path):
    (tmp_path / "merged").mkdir()
    write_datatrove(tmp_path / "merged", [[5, 6, 1], [7, 1]])
    (tmp_path / "merged/web.ds.metadata").write_text("tiny|2\n5\nfew")
    assert sorted(loaded("merged")) == sorted(loaded("merged/*")) == ["a:0", "a:1"]
    shutil.copy(tmp_path / "merged/a.ds.index", tmp_path / "merged/web.ds.index")
    with pytest.raises(ShardError, match=r"web\.ds does not exist"):
        loaded("merged")


@pytest.mark.parametrize("sections", [{}, {"prepare": {"tokenizer": "bytes"}}])
def test_the_name_of_a_hub_dataset_leads_to_its_url(tmp_path, sections):
    (tmp_path / "here").mkdir()
    for path in ("teknium/OpenHermes-2.5", "here/absent", "absent/chats.jsonl", "absent"):
        with pytest.raises(StreampackError, match="does not exist") as error:
            PackedLoader(make_config(path) | sections)
        assert (f"hf://datasets/{path}" in str(error.value)) == path.startswith("teknium")


def test_braces_whose_many_names_are_absent_are_refused_early(tmp_path):
    with pytest.raises(ConfigError, match="names over 1,000 paths"):
        PackedLoader(make_config(f"{tmp_path}/s{{0..99999}}.tar"))


def test_naming_prefixes_one_by_one_never_lists_their_folder(tmp_path, monkeypatch):
    sources = [write_megatron(tmp_path / "corpus", [[2 + at, 1]], name=f"part{at}") for at in range(3)]
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert len(loaded(sources)) == 3 and str(tmp_path / "corpus") not in listed
    assert len(loaded("corpus")) == 3 and str(tmp_path / "corpus") in listed
