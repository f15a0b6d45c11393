import bz2
import csv
import functools
import gzip
import http.server
import io
import json
import random
import tarfile
import threading

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from streampack.errors import InputError
from streampack.records.checks import MAX_DEPTH, MAX_RECORD_CHARACTERS
from streampack.storage.files import Storage
from streampack.write.inputs.read_text import read_json
from tests.write.support import convert, files_of, jsonl, samples_in, save, shown

RECORDS = [
    {"question": "Café, or tea?", "answer": 'Tea; "green".'},
    {"question": "Two\nlines\u2028here", "answer": "007"},
    {"question": "NA", "answer": "a|b\tc"},
]
LINES = jsonl(RECORDS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, RECORDS)])
    return text.getvalue()


def arrow(open_writer):
    data, sink = pyarrow.Table.from_pylist(RECORDS), io.BytesIO()
    with open_writer(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


def tar(files):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


PARQUET = arrow(pyarrow.parquet.ParquetWriter)
TAR = tar({f"./d/{number}.json": json.dumps(record).encode() for number, record in enumerate(RECORDS)})
SAME = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "joined.jsonl": b"".join(jsonl([record]).encode("utf-8-sig") for record in RECORDS),
    "unended.jsonl": LINES.rstrip(),
    "UPPER.JSONL": LINES.replace('"question"', '"QUESTION"').replace('"answer"', '" Answer"'),
    "no-extension": LINES,
    "lines.txt": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "spread.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "gzip-in-disguise.jsonl": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(jsonl([record]).encode()) for record in RECORDS),
    "a.csv": table(),
    "unicode-text.tsv": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "a.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "excel.csv": ("sep=;\n" + table(";", ("Question", "ANSWER"))).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "Export of March,\n\n" + table() + ",\n\n",
    "a.csv.gz": gzip.compress(table().encode()),
    "a.parquet": PARQUET,
    "a.parquet.gz": gzip.compress(PARQUET),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "a.tar": TAR,
    "a.tgz": gzip.compress(TAR),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    convert(save(folder / "in.jsonl", LINES), folder / "out")
    assert [shown(sample) for sample in samples_in(folder / "out").values()] == [
        "<|user|>{question}<|end|><|assistant|>«{answer}<|end|>»".format(**record) for record in RECORDS
    ]
    return files_of(folder / "out")


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_same_shards_however_it_was_saved(clean, tmp_path, name):
    convert(save(tmp_path / name, SAME[name]), tmp_path / "out")
    assert files_of(tmp_path / "out") == clean


def test_a_named_encoding_is_used(tmp_path):
    path = save(tmp_path / "a.txt", "café".encode("cp1252"))
    convert(path, tmp_path / "out", encoding="cp1252")
    assert list(map(shown, samples_in(tmp_path / "out").values())) == ["«café<|end|>»"]


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.jsonl", "\n", '{"text": "%s"}\n'),
        ("a.json", "[\n", '{"text": "%s"},\n'),
        ("a.csv", "text\n", "%s\n"),
        ("a.txt", "\n", "%s\n"),
    ],
)
def test_a_file_in_another_encoding_stops_the_job_at_its_line_even_when_skipping(tmp_path, name, start, row):
    path = save(tmp_path / name, (start + row % ("tea " * 100) * 200 + row % "café").encode("cp1252"))
    with pytest.raises(InputError, match=f"{name}, line 202: the byte 0xe9") as error:
        convert(path, tmp_path / "out", on_error="skip")
    assert [option.key for option in error.value.options] == ["prepare.encoding"]


BAD = {
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": "b}\n', "line 3: it is not valid JSON.*cut short"),
    "python.jsonl": ("{'text': 'a'}\n", "line 1.*json.dumps"),
    "twice.jsonl": ('{"text": "a", "text": "b"}\n', "line 1: the key 'text' appears twice"),
    "latin.jsonl": (
        '{"text": "a"}\n{"text": "é"}\n'.encode("cp1252"),
        "line 2: the byte 0xe9.*--encoding",
    ),
    "latin.bin": ('{"text": "é"}\n'.encode("cp1252"), "line 1: the byte 0xe9.*--encoding"),
    "wide.jsonl": (json.dumps(RECORDS).encode("utf-16-le"), "--encoding utf-16-le"),
    "digits.jsonl": ('{"text": ' + "1" * 5000 + "}", "line 1: a number has thousands of digits"),
    "deep.jsonl": (
        '{"text": "a", "b": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}",
        "line 1.*limit of 100 levels",
    ),
    "deeper.json": ("[" * 200_000, "line 1.*limit of 100 levels"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}\n', "line 4: the file ends before its array"),
    "syntax.json": ('[\n{"text": "a"},\n{"text"\n "b"}]', "line 4: it is not valid JSON"),
    "shape.json": ('[\n{"text": "a"},\n{"txet": "b"}]', r"line 3 \(record 2\): no known shape"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cut short"),
    "cut.jsonl.zst": (zstandard.compress(LINES.encode())[:-2], "cut short"),
    "cut.parquet": (PARQUET[:-20], "damaged, cut short"),
    "cut.tar": (TAR[:1024], "cut short"),
    "ragged.csv": ('question,answer\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells, but the header has 2"),
    "quote.csv": ('question,answer\na,"b\nc,d\n', "line 2: its quotes do not pair up"),
    "unknown.csv": ("body;kind\na;b\n", "'body', 'kind'.*--map"),
    "late.csv": ("body,kind\na,text\nb,code\n", "line 2: this could be the header"),
    "double.csv": ("text,text\na,b\n", "mean the same"),
    "a.xlsx": (b"PK\x03\x04", "Excel"),
    "lfs.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "unclear": ("Some words\n", "--format"),
    "empty.jsonl": ("", "no record"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_name_and_leaves_nothing(tmp_path, name):
    data, message = BAD[name]
    with pytest.raises(InputError, match=message) as error:
        convert(save(tmp_path / name, data), tmp_path / "out")
    assert name in str(error.value)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n"), ("a.txt", "")],
)
def test_a_record_past_the_size_limit_is_refused_before_its_end(tmp_path, name, start):
    block = zstandard.compress(b"x" * MAX_RECORD_CHARACTERS)
    path = save(tmp_path / f"{name}.zst", zstandard.compress(start.encode()) + block * 8 + b"never reached")
    with pytest.raises(InputError, match="limit of 64 MiB"):
        convert(path, tmp_path / "out", on_error="skip")


def test_an_array_is_parsed_alike_wherever_its_chunks_end():
    rng = random.Random(0)
    values = [True, None, -1.5e-7, 'é😀"\\', [[], {}], "]", 10**20]
    records = [{"text": rng.choices(values, k=rng.randrange(4))} for _ in range(40)]
    for chunk in range(1, 30):
        text = json.dumps(records, indent=chunk % 2 or None)
        blocks = (text[start : start + chunk] for start in range(0, len(text), chunk))
        assert [record.value for record in read_json(blocks, "[", lambda _: False)] == records


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", [" a", "b", "c"]), ("paragraph", [" a\nb", "c"]), ("file", [" a\nb\n\nc"])]
)
def test_a_text_file_is_cut_by_the_chosen_unit(tmp_path, unit, texts):
    convert(
        save(tmp_path / "a.txt", "\r\n a\r\nb\r\n\r\nc\r\n"),
        tmp_path / "out",
        text_unit=unit,
    )
    assert list(map(shown, samples_in(tmp_path / "out").values())) == [f"«{text}<|end|>»" for text in texts]


def test_a_captioned_image_keeps_what_is_asked_for(tmp_path):
    files = {"a.jpg": b"\xff\xd8", "a.json": b'{"score": 2, "url": "u"}', "a.txt": b"A cat"}
    report = convert(save(tmp_path / "a.tar", tar(files)), tmp_path / "out", keep=("jpg", "score"))
    [sample] = samples_in(tmp_path / "out").values()
    assert (shown(sample), sample["jpg"], sample["json"]) == ("«A cat<|end|>»", b"\xff\xd8", {"score": 2})
    assert report.manifest.info["unused_columns"] == {"url": 1}


@pytest.mark.parametrize("given", ["data", "data/**/*.jsonl", "data/{a,b/c}.jsonl"])
def test_folders_and_patterns_give_their_data_files_in_order(tmp_path, given):
    for name in ("b/c.jsonl", "a.jsonl", ".hidden/d.jsonl", "README.md", "dataset_info.json", "out/e.jsonl"):
        save(tmp_path / "data" / name, [{"text": name}])
    report = convert(tmp_path / given, tmp_path / "data/out")
    samples = samples_in(tmp_path / "data/out")
    assert {key: shown(sample) for key, sample in samples.items()} == {
        "1-000000001": "«a.jsonl<|end|>»",
        "2-000000001": "«b/c.jsonl<|end|>»",
    }
    assert given != "data" or "passed over (2): README.md, dataset_info.json" in report.remarks[0]


@pytest.mark.parametrize(
    ("given", "message"), [("trian.jsonl", "Did you mean 'train.jsonl'"), ("*.csv", "No file matches")]
)
def test_a_missing_input_is_refused_before_any_work(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        convert([save(tmp_path / "train.jsonl", LINES), tmp_path / given], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_a_url_is_read_and_its_credentials_are_not_stored(clean, tmp_path, name):
    save(tmp_path / name, SAME[name])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        try:
            report = convert(url.replace("//", "//me:secret@") + "?token=secret", tmp_path / "out")
        finally:
            server.shutdown()
    assert files_of(tmp_path / "out") == clean
    assert report.manifest.info["inputs"] == [url]


@pytest.mark.parametrize("given", ["", "/*.csv", "/a.csv"])
def test_inputs_and_output_can_lie_on_any_fsspec_storage(clean, tmp_path, given):
    storage, root = Storage(), f"memory://{tmp_path.name}"
    storage.write(f"{root}/in/a.csv", table().encode())
    convert(f"{root}/in{given}", f"{root}/out")
    assert {name: storage.read(f"{root}/out/{name}") for name in clean} == clean
