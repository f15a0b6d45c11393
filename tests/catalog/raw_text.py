"""Raw files of numbered texts, and those texts out of batches."""

import gzip
import json

from tests.support import make_config

END = 257  # of a document, under the `bytes` tokenizer


def documents(name, count, longest=12):
    return [f"{name} {number} " + "é." * (number * 7 % longest) for number in range(count)]


def put(path, texts, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"text": text, "score": at % 4} for at, text in enumerate(texts)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)
        return
    lines = texts if ".txt" in path.suffixes else [json.dumps(each, ensure_ascii=False) for each in records]
    data = "".join(line + "\n" for line in lines).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def text_config(sources, cache, width=128, **prepare):
    prepare = {"tokenizer": "bytes"} | prepare
    return make_config(sources, width, prepare=prepare, storage={"cache_dir": str(cache)})


def pieces_of(batches):
    """The tokens of each sample, or of each of its cuts."""
    pieces = []
    for batch in batches:
        ids, lengths = batch.input_ids.flatten().tolist(), batch.cu_seqlens.diff().tolist()
        spans = zip(batch.cu_seqlens_padded.tolist(), lengths, strict=False)
        pieces += [ids[start : start + length] for start, length in spans if length]
    return pieces


def texts_of(batches):
    return [bytes(ids[:-1]).decode() for ids in pieces_of(batches)]


def shards_in(cache):
    """Each finished shard, with the time at which it was written."""
    paths = [*cache.glob("prepared/**/*.tar"), *cache.glob("prepared/**/*.tar.zst")]
    return {path: path.stat().st_mtime_ns for path in paths if ".draft" not in str(path)}
