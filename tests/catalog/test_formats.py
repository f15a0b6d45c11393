"""The shard protocol is enough for a new format: this one is a folder of text files, a sample a line."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from streampack import PackedLoader
from streampack.base.arrays import offsets_of
from streampack.catalog import opening
from streampack.formats.columns import Column
from streampack.formats.manifest import ShardSummary
from streampack.formats.shard import OpenedPath
from streampack.report.report import make_report
from streampack.report.target import open_target
from tests.support import assert_delivers, assert_resumes, make_config, write_lengths


@dataclasses.dataclass(frozen=True)
class LineShard:
    url: str
    excluded = ()
    is_remote = is_solid = False
    column_names = ("line",)

    @property
    def name(self):
        return self.url

    def lines(self):
        return [np.frombuffer(line, np.uint8) for line in Path(self.url).read_bytes().splitlines()]

    @property
    def summary(self):
        data, (lengths, losses) = Path(self.url).read_bytes(), self.lengths()
        counts = {"samples": len(lengths), "tokens": lengths.sum(), "loss_tokens": losses.sum()}
        peaks = {"max_length": lengths.max(), "max_token_id": max(data)}
        return ShardSummary(
            size=len(data), digest=hashlib.md5(data).hexdigest(), untokenized=0, **counts, **peaks
        )

    def check_tokens(self):
        pass

    def lengths(self):
        lengths = np.array([len(line) for line in self.lines()], np.int32)
        return lengths, lengths - 1

    def loss_edges(self):
        lengths, _ = self.lengths()
        return offsets_of(np.full(len(lengths), 2)), np.column_stack([0 * lengths, lengths]).ravel()

    def column_digest(self, name):
        return name

    def columns(self, names):
        return {name: Column(np.arange(len(self.lines()))) for name in names}

    def content_digests(self):
        return np.array([xxh3_64_intdigest(line) for line in self.lines()], np.uint64)

    def keys(self, samples):
        return [f"{Path(self.url).stem}-{sample}" for sample in samples]

    def origin(self, key):
        return f"line {key}"

    def new_reader(self, *, salvage):
        return LineReader()


class LineReader:
    def start_task(self, coming):
        pass

    def read_into(self, wanted, target):
        lines, keys = wanted.shard.lines(), wanted.shard.keys(wanted.samples)
        target.put_bytes("__key__", wanted.rows, [key.encode() for key in keys])
        for sample, row in zip(wanted.samples, wanted.rows, strict=True):
            target.put_tokens(row, lines[sample], None, {})

    def close(self):
        pass


class LineFormat:
    source_keys = ()

    def __init__(self, data, storage):
        pass

    def accepts(self, listing):
        return any(url.endswith(".lines") for url in listing.files)

    def open(self, source, listings):
        urls = [url for listing in listings for url in listing.files]
        return OpenedPath([LineShard(url) for url in urls if url.endswith(".lines")])


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """The samples by key, which are in the folder `lines`."""
    monkeypatch.setattr(opening, "FORMATS", [LineFormat, *opening.FORMATS])
    (tmp_path / "lines").mkdir()
    samples = {}
    for name in ("one", "two"):
        texts = [f"{name} {'x' * 3 * number}".encode() for number in range(7)]
        (tmp_path / f"lines/{name}.lines").write_bytes(b"\n".join(texts))
        samples |= {f"{name}-{at}": {"input_ids": list(text)} for at, text in enumerate(texts)}
    return samples


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_read_beside_tar_shards(tmp_path, lines, workers):
    samples = lines | write_lengths(tmp_path / "tars", [5, 9, 3, 12])
    config = make_config([tmp_path / "lines", tmp_path / "tars"], 32, loader={"num_workers": workers})
    assert_delivers(PackedLoader(config), samples)


def test_it_is_blended_split_and_resumed(tmp_path, lines):
    write_lengths(tmp_path / "tars", [5, 9, 3, 12])
    sources = [{"path": tmp_path / "lines", "weight": 2}, {"path": tmp_path / "tars", "weight": 1}]
    config = make_config(sources, 16, packing={"overlong": "split"}, loader={"batch_size": 4})
    assert_resumes(lambda: PackedLoader(config))
    assert all(batch.global_loss_tokens == (batch.labels != -100).sum() for batch in PackedLoader(config))


@pytest.mark.parametrize("path", ["lines", "lines/*.lines", "lines/{one,two}.lines"])
@pytest.mark.parametrize("sections", [{}, {"prepare": {"tokenizer": "bytes"}}])
def test_it_is_found_by_any_kind_of_path_and_is_not_prepared(tmp_path, lines, path, sections):
    assert_delivers(PackedLoader(make_config(tmp_path / path, 32) | sections), lines)


def test_it_is_inspected(tmp_path, lines):
    report = make_report(open_target(str(tmp_path / "lines"), width=32), step=0, show=1)
    assert report.dataset.tokens == sum(len(sample["input_ids"]) for sample in lines.values())
    (shown,) = report.samples
    assert shown.source == f"line {shown.key}"
    assert " ".join(part.text for part in shown.stretches).split() == list(
        map(str, lines[shown.key]["input_ids"])
    )
