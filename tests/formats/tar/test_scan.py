import io
import tarfile

import numpy as np
import pytest
import xxhash

from streampack.base.container import Container
from streampack.errors import ShardError
from streampack.formats.tar.index import INDEX_FORMAT
from streampack.formats.tar.indexer import index_shard
from streampack.formats.tar.kernels import checksum_spans
from streampack.formats.tar.scan import iter_samples
from streampack.storage.files import Storage
from tests.formats.tar.tars import flip, write_tar


def samples_of(path):
    with open(path, "rb") as file:
        return list(iter_samples(file, path.name))


def summary_of(path):
    return Container.from_buffer(INDEX_FORMAT, index_shard(str(path), Storage(), {})).meta["summary"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["d.v1/a.b.json"], {"d.v1/a": ["b.json"]}),
        (["d/._a.txt", "d/a.txt", "d/._a.json", "d/a.json"], {"d/a": ["txt", "json"]}),
        (["./a.txt", "a.JSON", "A.json"], {"a": ["txt", "json"], "A": ["json"]}),
        (["a.txt", "README", "__meta__/x.json", "d/.hidden", "a.json"], {"a": ["txt", "json"]}),
        (["__m__.json", "d/__m__/x.json", "a."], {"__m__": ["json"], "d/__m__/x": ["json"], "a": [""]}),
    ],
)
def test_members_group_into_samples_by_name(tmp_path, names, expected):
    path = write_tar(tmp_path / "a.tar", [(name, b"x") for name in names])
    assert {key: list(files) for key, files in samples_of(path)} == expected


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_long_names_and_folders_read_as_tarfile_reads_them(tmp_path, tar_format):
    key = "é" * 30 + "/" + "k" * 89
    members = [
        ("d", None),
        ("README", b"r"),
        (f"{key}.txt", b"1" * 600),
        (f"{key}.cls", b""),
        ("z.txt", b"2"),
    ]
    path = write_tar(tmp_path / "a.tar", members, tar_format)
    assert samples_of(path) == [(key, {"txt": b"1" * 600, "cls": b""}), ("z", {"txt": b"2"})]


def test_samples_larger_than_a_chunk_and_across_chunks_are_whole(tmp_path):
    sizes = np.random.RandomState(0).choice([0, 1, 512, 70_000, 1_100_000, 2_500_000], 30)
    members = [(f"{n // 3}.f{n % 3}", bytes([n]) * size) for n, size in enumerate(sizes)]
    found = samples_of(write_tar(tmp_path / "a.tar", members))
    assert [(f"{key}.{name}", data) for key, files in found for name, data in files.items()] == members


def test_a_split_sample_is_refused_but_a_returning_key_is_a_new_sample(tmp_path):
    with pytest.raises(ShardError, match=r"split\.tar.*sample 'a' are not next"):
        summary_of(write_tar(tmp_path / "split.tar", [("a.txt", b""), ("b.txt", b""), ("a.json", b"")]))
    again = write_tar(tmp_path / "again.tar", [("a.txt", b""), ("b.txt", b""), ("a.txt", b"")])
    assert summary_of(again)["samples"] == 3


def test_a_field_twice_in_one_sample_is_refused(tmp_path):
    with pytest.raises(ShardError, match=r"a\.tar holds 'b\.txt' twice"):
        summary_of(
            write_tar(tmp_path / "a.tar", [("a.txt", b""), ("b.txt", b""), ("b.cls", b""), ("b.TXT", b"")])
        )


@pytest.mark.parametrize("size", [0, 100, 512, 600, 1024, 1300, 2048])
def test_a_cut_anywhere_before_the_end_marker_is_an_error(tmp_path, size):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"1" * 300), ("b.txt", b"2" * 300)])
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ShardError, match=r"a\.tar is cut short"):
        summary_of(path)


def test_a_flipped_or_zeroed_header_and_joined_archives_are_errors(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"1"), ("b.txt", b"2")])
    whole = path.read_bytes()
    flip(path, 1024)
    with pytest.raises(ShardError, match=r"damaged tar header.*byte 1024"):
        summary_of(path)
    for data in (whole[:1024] + bytes(512) + whole[1536:], whole + whole):
        path.write_bytes(data)
        with pytest.raises(ShardError, match="data after the end marker"):
            summary_of(path)


def test_a_claimed_size_past_the_limit_is_refused_without_reading_on():
    header = tarfile.TarInfo("a.txt")
    header.size = 1 << 40
    for tar_format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with pytest.raises(ShardError, match="over 1 GiB"):
            list(iter_samples(io.BytesIO(header.tobuf(tar_format) + bytes(2048)), "a.tar"))


def test_the_sample_checksum_is_xxh64():
    raw = np.frombuffer(np.random.RandomState(0).bytes(8192), np.uint8)
    starts, sizes = np.array([0, 512, 1024]), np.array([512, 4096, 7168])
    expected = [xxhash.xxh64_intdigest(raw[at : at + size]) for at, size in zip(starts, sizes, strict=True)]
    assert checksum_spans(raw, starts, sizes).tolist() == expected


def test_tars_that_others_wrote_index_with_the_right_counts(shared):
    expected = {
        "webdataset-sample.tgz": 90,
        "webdataset-compressed.tar": 3,
        "webdataset-mpdata.tar": 100,
        "clipretrieval-image1.tar": 4,
        "clipretrieval-image3.tar": 2,
        "torchdata-json.tar": 3,
        "torchdata-256_ObjectCategories.tar": 6,
    }
    paths = [path for path in (shared / "data/tars").iterdir() if path.suffix in (".tar", ".tgz")]
    assert {path.name: summary_of(path)["samples"] for path in paths} == expected
