"""Token files of every format, made from lists of ids."""

import gzip
import struct

import numpy as np
import pyarrow

EOS = 1
_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def make_documents(count, longest=30, seed=0, top=120):
    """Each ends in EOS, and has it nowhere else."""
    rng = np.random.RandomState(seed)
    return [[*rng.randint(2, top, size).tolist(), EOS] for size in rng.randint(1, longest, count)]


def joined(documents, dtype):
    return np.array([each for ids in documents for each in ids], dtype)


def mask_of(ids):
    """Some begin with a loss, some end with one, and some have none."""
    return [int(each % 3 > 0 and len(ids) % 7 > 0) for each in ids]


def by_key(stem, documents, masked=False):
    return {
        f"{stem}:{number}": {"input_ids": ids} | ({"loss_mask": mask_of(ids)} if masked else {})
        for number, ids in enumerate(documents)
        if ids
    }


def write_index(path, lengths, dtype="uint16", bounds=None):
    lengths = np.array(lengths, np.int64)
    bounds = np.arange(len(lengths) + 1) if bounds is None else np.array(bounds)
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, _CODES[dtype], len(lengths), len(bounds))
    path.write_bytes(header + lengths.astype("<i4").tobytes() + offsets.tobytes() + bounds.tobytes())


def write_megatron(folder, documents, dtype="uint16", name="a"):
    folder.mkdir(parents=True, exist_ok=True)
    joined(documents, dtype).tofile(folder / f"{name}.bin")
    write_index(folder / f"{name}.idx", list(map(len, documents)), dtype)
    return {"path": str(folder / name)}


def _ends(documents):
    return np.cumsum(list(map(len, documents)))


def _masks(documents):
    return joined(map(mask_of, documents), np.uint8)


def write_datatrove(folder, documents, masked=False):
    joined(documents, np.uint16).tofile(folder / "a.ds")
    _ends(documents).tofile(folder / "a.ds.index")
    if masked:
        _masks(documents).tofile(folder / "a.ds.loss")
        (folder / "a.ds.metadata").write_text(f"tiny|2\n{_ends(documents)[-1]}\nfew")
    return {"path": str(folder)}


def write_dolma(folder, documents):
    joined(documents, np.uint32).tofile(folder / "a.npy")
    rows = [
        f'{end - len(ids)},{end},"an id, with\na break",x,1\r\n'
        for ids, end in zip(documents, _ends(documents), strict=True)
    ]
    (folder / "a.csv.gz").write_bytes(gzip.compress("".join(rows).encode(), mtime=0))
    return {"path": str(folder)}


def write_olmo(folder, documents):
    joined(documents, np.uint32).tofile(folder / "token_ids_part_0.npy")
    _masks(documents).tofile(folder / "labels_mask_part_0.npy")
    return {"path": str(folder), "dtype": "uint32", "eos_token_id": EOS}


def write_numpy(folder, documents):
    np.save(folder / "a.npy", joined(documents, np.int64))
    return {"path": str(folder / "a.npy"), "eos_token_id": EOS}


def write_nanogpt(folder, documents):
    joined(documents, np.uint16).tofile(folder / "a.bin")
    return {"path": str(folder / "a.bin"), "dtype": "uint16", "eos_token_id": EOS}


def write_llmc(folder, documents):
    ids, header = joined(documents, np.uint16), np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(ids)
    (folder / "a.bin").write_bytes(header.tobytes() + ids.tobytes())
    return {"path": str(folder / "*.bin"), "eos_token_id": EOS}


def write_columns(folder, columns, new=pyarrow.ipc.new_stream, **options):
    table = pyarrow.table(columns)
    with new(folder / "a.arrow", table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return {"path": str(folder / "a.arrow")}


def write_arrow(folder, documents):
    """Padded on both sides, with text between the batches' ids."""
    columns = {
        "text": ["words"] * len(documents),
        "input_ids": pyarrow.array([[0, *ids, 0] for ids in documents], pyarrow.list_(pyarrow.int32())),
        "attention_mask": [[0, *[1] * len(ids), 0] for ids in documents],
        "completion_mask": [[True, *map(bool, mask_of(ids)), True] for ids in documents],
    }
    return write_columns(folder, columns)


def write_feather(folder, documents):
    ids = pyarrow.array(documents, pyarrow.large_list(pyarrow.uint16()))
    return write_columns(folder, {"input_ids": ids}, pyarrow.ipc.new_file)


# By name: the writer, the stem of the keys, and whether it stores `mask_of` each document.
FORMATS = {
    "megatron": (write_megatron, "a", False),
    "datatrove": (write_datatrove, "a", False),
    "datatrove with losses": (lambda *given: write_datatrove(*given, masked=True), "a", True),
    "dolma": (write_dolma, "a", False),
    "olmo": (write_olmo, "token_ids_part_0", True),
    "numpy": (write_numpy, "a", False),
    "nanogpt": (write_nanogpt, "a", False),
    "llm.c": (write_llmc, "a", False),
    "arrow": (write_arrow, "a", True),
    "feather": (write_feather, "a", False),
}


def write_format(name, folder, count=20, **options):
    """Returns the source, and its samples by key."""
    write, stem, masked = FORMATS[name]
    documents = make_documents(count, **options)
    if name == "llm.c":
        documents = [[EOS, *ids[:-1]] for ids in documents]
    folder.mkdir(parents=True, exist_ok=True)
    return write(folder, documents), by_key(stem, documents, masked)


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)
