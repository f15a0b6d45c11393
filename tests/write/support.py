"""Helpers that write datasets and read them back with `tarfile`, so that no reader of ours is trusted."""

import importlib.util
import io
import json
import tarfile
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from streampack.catalog.opening import open_sources
from streampack.config.load import load_config
from streampack.config.prepare import prepare_config
from streampack.errors import spelling
from streampack.formats.columns import scalars_of
from streampack.formats.verify import verify
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.tokenizers.tokenizer import load_tokenizer
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from streampack.write.job import write_dataset

BYTES = load_tokenizer("bytes")
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Tell the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts):
    """A record in which the user and the assistant speak in turn."""
    return {"messages": [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]}


def call(city, number=1, *, as_string=True):
    arguments = json.dumps({"city": city}) if as_string else {"city": city}
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def reply(text, number=1):
    return say("tool", text, tool_call_id=f"call0000{number}", name="get_weather")


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = jsonl(data) if isinstance(data, list) else data
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@spelling("command")
def convert(inputs, out, tokenizer=BYTES, **options):
    """Does what `streampack write` does, so its errors name flags."""
    of_the_job = ("overwrite", "append", "task", "processes", "ray_address")
    running = {name: options.pop(name) for name in of_the_job if name in options}
    preparation = Preparation(prepare_config(**options), Storage(), tokenizer)
    inputs = inputs if isinstance(inputs, list) else [inputs]
    return write_dataset(list(map(str, inputs)), str(out), preparation, **running)


def files_of(folder, pattern="shard-*"):
    files = {path.name: path.read_bytes() for path in sorted(Path(folder).glob(pattern))}
    assert files
    return files


def samples_in(folder):
    """Each sample's fields by its key, in the stored order."""
    samples = {}
    for data in files_of(folder, "*.tar").values():
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                key, _, name = member.name.partition(".")
                value = archive.extractfile(member).read()
                if name.endswith("npy"):
                    name, value = name.removesuffix(".npy"), np.load(io.BytesIO(value))
                samples.setdefault(key, {})[name] = json.loads(value) if name == "json" else value
    return samples


def shards_in(folder, **data):
    """The shards as a loader opens them."""
    config = load_config({"data": {"sources": str(folder), **data}, "packing": {"max_input_seq_length": 64}})
    return open_sources(config).shards


def column_in(folder, name):
    """Each sample's value, or None."""
    return [value for shard in shards_in(folder) for value in scalars_of(shard.columns([name])[name])]


def digests_in(folder):
    return [digest for shard in shards_in(folder) for digest in shard.content_digests().tolist()]


def keys_in(folder):
    return [key for shard in shards_in(folder) for key in shard.keys(np.arange(shard.summary.samples))]


def problems_in(folder):
    return [problem for found in verify(str(folder), Storage()) for problem in found.problems]


def shown(sample, tokenizer=BYTES):
    """The sample's text, with «» around the tokens that the mask trains."""
    ids = sample["input_ids"]
    runs = groupby(
        zip(ids, sample.get("loss_mask", np.ones(len(ids))), strict=True), key=lambda pair: pair[1]
    )
    return "".join(
        ("«{}»" if trained else "{}").format(tokenizer.decode([token for token, _ in run]))
        for trained, run in runs
    )


@spelling("command")
def example_of(record, **options):
    return ShapeReader(prepare_config(**options)).read(record)


@spelling("command")
def encode(record, tokenizer=BYTES, **options):
    """One record's sample and notes, or its error raised."""
    example = example_of(record, **options)
    [sample] = tokenizer.encode([example])
    if isinstance(sample, Exception):
        raise sample
    return sample, example.notes


def labelled(record, tokenizer=BYTES, **options):
    return shown(encode(record, tokenizer, **options)[0], tokenizer)


def trl_templates():
    spec = importlib.util.find_spec("trl")
    if spec is None:
        pytest.skip("TRL is not installed")
    return Path(spec.origin).parent / "chat_templates"


def energon_folder(root, name="split.yaml"):
    """Three text shards of two samples each. The last is for validation, and one sample is excluded."""
    root.mkdir()
    for number in range(3):
        with tarfile.open(root / f"part{number}.tar", "w") as archive:
            for key in "ab":
                member = tarfile.TarInfo(f"{key}.txt")
                member.size = 2
                archive.addfile(member, io.BytesIO(f"{number}{key}".encode()))
    parts = {"train": ["part{0..1}.tar"], "val": ["part2.tar"]}
    save(root / ".nv-meta" / name, json.dumps({"split_parts": parts, "exclude": ["part0.tar/b"]}))
    return root
