"""Every way of giving pictures leads to the same samples, and every bad one to its place in the file."""

import base64
import csv
import json
import os
import struct
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pytest

from streampack import PackedLoader, ShardWriter, load_config
from streampack.catalog import recipe
from streampack.catalog.opening import open_sources
from streampack.cli.main import main
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.media.pictures.kind import PictureKind
from streampack.media.pictures.opening import decode_picture
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.tokenizers.tokenizer import tokenizer_of
from tests.formats.tar.tars import write_tar
from tests.media.pictures.processors import encoded, noise, tiny_processor
from tests.media.pictures.records import INFO
from tests.servers import FileServer, s3_bucket
from tests.support import make_config
from tests.write.support import chat, convert, digests_in, problems_in, samples_in, save, say

ONE, TWO = encoded(noise(20, 45)), encoded(noise(9, 30), "JPEG")
NAMES = {ONE: "pictures/one.png", TWO: "pictures/two.jpg"}
CHATS = [("<image>What is it?", [ONE]), ("Is <image> like <image>", [TWO, ONE]), ("Hello", [])]
MARKS = ["<image_{}>", "<image{}>", "<|image_{}|>", "[img-{}]"]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of(PrepareConfig(processor=tiny_processor("idefics3")))


@pytest.fixture
def write(tmp_path, monkeypatch, tokenizer):
    """Writes an input with the pictures in `data/pictures`, and gives the samples."""
    monkeypatch.chdir(tmp_path)
    for data, name in NAMES.items():
        save(Path("data", name), data)

    def run(source, **options):
        source = save(Path("data/in.jsonl"), source) if isinstance(source, list) else source
        convert(source, "out", tokenizer, processor=tokenizer.processor, overwrite=True, **options)
        return [
            {name: np.asarray(value).tolist() for name, value in each.items()}
            for each in samples_in("out").values()
        ]

    return run


def with_parts(part):
    """The chats, with `part(file)` for each picture."""
    records = []
    for text, files in CHATS:
        first, *rest = ({"type": "text", "text": each} for each in text.split("<image>"))
        parts = [
            first,
            *(each for file, after in zip(files, rest, strict=True) for each in (part(file), after)),
        ]
        records.append(
            {"messages": [say("user", parts), say("assistant", [{"type": "text", "text": "Yes"}])]}
        )
    return records


def with_column(spell):
    return [chat(text, "Yes") | {"images": list(map(spell, files))} for text, files in CHATS]


def b64(file):
    return base64.b64encode(file).decode()


def test_all_shapes_give_the_same_samples(write):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    expected = write(with_column(NAMES.get))  # LLaMA-Factory's
    digests = digests_in("out")
    assert [
        [each.get("picture.0.png"), each.get("picture.0.jpg")] for each in samples_in("out").values()
    ] == [
        [ONE, None],
        [None, TWO],
        [None, None],
    ]
    llava = [
        {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes"}], "image": image}
        for text, image in [
            ("<image>\nWhat is it?", "./pictures/one.png"),
            ("Is <image> like \n<image>", ["pictures\\two.jpg", os.path.abspath("data/pictures/one.png")]),
            ("Hello", ""),
        ]
    ]
    rows = [
        record | {"images": [{"bytes": file, "path": "gone.jpg"} for file in files]}
        for record, (_, files) in zip(with_parts(lambda _: {"type": "image"}), CHATS, strict=True)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "data/in.parquet")
    with open("data/in.csv", "w", newline="") as file:
        table = [[text, "Yes", json.dumps(list(map(NAMES.get, files)))] for text, files in CHATS]
        csv.writer(file).writerows([["Question", "Answer", "Images"], *table])
    for name, names in {"files": [[], [], []], "named": [["a.0.png"], ["2.jpg", "10.png"], []]}.items():
        members = [("a.0.png", ONE), ("b.10.png", ONE), ("b.2.jpg", TWO)]
        for key, (text, _), own in zip("abc", CHATS, names, strict=True):
            members.append((f"{key}.json", json.dumps(chat(text, "Yes") | {"images": own}).encode()))
        write_tar(Path(f"data/{name}.tar"), sorted(members))
    indexed = with_parts(lambda file: {"type": "image", "index": int(file == TWO), "text": None})
    inputs = [
        save(Path("data/llava.json"), json.dumps(llava)),
        *(Path("data", name) for name in ("in.parquet", "in.csv", "files.tar", "named.tar")),
        [
            each | {"images": [NAMES[ONE], NAMES[TWO]][: len(own)]}
            for each, (_, own) in zip(indexed, CHATS, strict=True)
        ],
        with_parts(
            lambda file: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(file)}"}}
        ),
        with_parts(lambda file: {"type": "input_image", "image_url": f"data:image/jpeg;base64,{b64(file)}"}),
        with_parts(lambda file: {"type": "image", "image": NAMES[file]}),
        with_parts(lambda file: {"type": "image", "source": {"type": "base64", "data": b64(file)}}),
        with_parts(lambda file: {"inlineData": {"mimeType": "image/png", "data": b64(file)}}),
        with_parts(lambda file: {"image": {"format": "png", "source": {"bytes": b64(file)}}}),
    ]
    for source in inputs:
        assert (write(source), digests_in("out")) == (expected, digests), source
    assert not problems_in("out")
    os.rename("out", "first")
    assert write(Path("first")) == expected  # our own shards
    with pytest.raises(ConfigError, match="--processor NAME"):
        convert("first", "text")


def test_the_digest_tells_pictures_apart_and_unmarked_ones_come_first(write):
    marked = write([chat("<image>Q", "A") | {"image": name} for name in NAMES.values()])
    assert len(set(digests_in("out"))) == 2
    assert (
        write(
            [{"question": "Q", "answer": "A", "photo": name} for name in NAMES.values()],
            columns={"image": "photo"},
        )
        == marked
    )
    assert write([chat("Q", "A") | {"image": name} for name in NAMES.values()], pictures_first=True) == marked


def test_pictures_in_a_column_of_any_name_are_not_passed_over(write):
    shapes = ShapeReader(PrepareConfig(processor=INFO))
    for value in (
        NAMES[ONE],
        ["A.JPEG"],
        "https://a/b.webp?c",
        "data:image/png;",
        {"bytes": ONE},
        noise(2, 2),
    ):
        with pytest.raises(ConfigError, match=r"columns: \{images: file_name\}.*ignore: \[file_name\]"):
            shapes.read({"text": "A cat", "file_name": value})
    record = {"text": "A cat", "file_name": NAMES[ONE]}
    assert "pictures" in write([record], columns={"images": "file_name"})[0]
    for option in ("ignore", "keep", "index_columns"):
        assert "pictures" not in write([record | {"source": "png"}], **{option: ["file_name"]})[0]
    assert len(write([record | {"image": NAMES[TWO]}])) == 1


def test_both_sides_of_a_pair_fall_on_one_side_of_a_holdout(write):
    digests = []
    for prompt in ("<image>Q", "Q", [say("user", [{"type": "image"}, {"type": "text", "text": "Q"}])]):
        for side in ("chosen", "rejected"):
            write([{"prompt": prompt, "chosen": "A", "rejected": "B", "image": NAMES[ONE]}], side=side)
            digests += list(digests_in("out"))
    assert len(digests) == 6 and len(set(digests)) == 1


def test_pictures_follow_the_chat_and_not_the_order_of_its_columns(write):
    def asking(file):
        return [{"type": "image", "path": NAMES[file]}, {"type": "text", "text": "Q"}]

    write([{"prompt": asking(TWO), "completion": "A", "history": [[asking(ONE), "A"]]}])
    [sample] = samples_in("out").values()
    assert (sample["picture.0.png"], sample["picture.1.jpg"]) == (ONE, TWO)
    from_one = [{"type": "image", "index": 2}, {"type": "image", "index": 1}]
    write([chat(from_one, "A") | {"images": [NAMES[TWO], NAMES[ONE]]}])
    [sample] = samples_in("out").values()
    assert (sample.get("picture.0.png"), sample.get("picture.1.jpg")) == (ONE, TWO)


def test_bad_records_are_named_with_their_place(write, tmp_path, monkeypatch):
    chunk = b"IHDR" + struct.pack(">II", 20_000, 5_000) + ONE[24:29]
    save(Path("data/huge.png"), ONE[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + ONE[33:])
    save(Path("data/text.png"), "Not found")
    save(Path("data/cut.png"), ONE[:-900])
    save(Path("data/long.png"), ONE * 4)
    monkeypatch.setattr(PictureKind, "max_bytes", 3 * len(ONE))
    for name in ("secret.png", "data-too/secret.png"):
        save(Path(name), ONE)
    os.symlink("../secret.png", "data/link.png")
    os.symlink("..", "data/up")
    os.mkfifo("data/pipe.png")
    outside = [
        "../secret.png",
        "pictures/../../secret.png",
        "..\\secret.png",
        "../data-too/secret.png",
        "../absent.png",
    ]
    outside += [
        "link.png",
        "up/secret.png",
        f"{tmp_path}/secret.png",
        f"file://{tmp_path}/secret.png",
        "memory://a.png",
    ]
    faults = dict.fromkeys(outside, "lies outside") | {
        **dict.fromkeys(("gone.png", "pictures", "pipe.png", "x" * 300), "is no file in"),
        "huge.png": "limit of 80,000,000 pixels",
        "cut.png": "is damaged",
        "long.png": "is over the limit",
        "text.png": "none of the formats",
        "data:image/png;base64,!": "not valid base64",
        "a\0b": "which is no path",
        7: "is the number 7",
    }
    cases = [(chat("<image>", "A") | {"image": name}, message) for name, message in faults.items()]
    good = {"image": NAMES[ONE]}
    cases += [
        (chat("<image>", "A"), "it has 0 pictures, but marks the place of 1. Add"),
        (chat("<image><image>", "A") | good, "it has 1 picture, but marks the place of 2"),
        (chat("Q", "A") | good, "--pictures-first"),
        (with_parts(lambda _: {"type": "image", "path": NAMES[ONE]})[0] | good, "it has 2 pictures"),
        (chat("<image>", "A") | {"images": [None]}, "picture 1 is null"),
        (chat("<image>", "A") | good | {"images": ["a"]}, "both 'image' and 'images'"),
        (chat("Q", "<image>") | good, "only the user and tools"),
        (chat("Q\uffff", "A") | good, "noncharacter"),
        (chat("<image>" * 513, "A") | {"images": ["a"] * 513}, "the limit is 512"),
    ]
    records = [record for record, _ in cases]
    # Most records must be sound, or the job stops rather than skip so many.
    sound = [chat("<image>", "A") | {"image": "up/data/pictures/one.png"}] * len(records)
    assert len(write(records + sound, on_error="skip")) == len(sound)
    rejects = list(map(json.loads, Path("out/rejects.jsonl").read_text().splitlines()))
    for line, ((_, message), reject) in enumerate(zip(cases, rejects, strict=True), 1):
        assert reject["where"] == f"data/in.jsonl, line {line}" and message in reject["error"]
    with pytest.raises(InputError, match=r"in\.jsonl, line 2: picture 1 \('\.\./secret\.png'\) lies outside"):
        write([chat("Q", "A"), records[0]])
    assert (
        len(
            write(
                [records[0], records[5], chat("<image>", "A") | {"image": "secret.png"}],
                picture_root=tmp_path,
            )
        )
        == 3
    )
    with pytest.raises(ConfigError, match="is no folder"):
        write(records, picture_root="absent")


def test_the_web_is_asked_only_on_request_and_gets_no_credentials(write):
    expected = write(with_column(NAMES.get))
    with FileServer("data") as server:
        records = with_column(lambda file: f"{server.url}/{NAMES[file]}?token=secret")
        with pytest.raises(
            InputError, match=r"line 1: picture 1 \('http://[^?]*'\) is on the web.*--fetch-pictures"
        ):
            write(records)
        assert not server.asked
        dead = [
            chat("<image>", "A") | {"image": f"{server.url}/{name}"} for name in ("gone.png", "a::file://b")
        ]
        assert write(records + dead, fetch_pictures=True, on_error="skip") == expected
        assert (
            "cannot be fetched" in (rejects := Path("out/rejects.jsonl").read_text()) and "outside" in rejects
        )
        server.asked.clear()
        options = {"storage_options": {"headers": {"Authorization": "secret"}}, "fetch_pictures": True}
        with ShardWriter("own", processor=tiny_processor("llava"), **options) as writer:
            writer.write(records[0])
        assert server.asked and not any("Authorization" in headers for _, headers in server.asked)
        # Files beside a remote input are that input's own.
        save(Path("data/in.jsonl"), with_column(NAMES.get))
        assert write(f"{server.url}/in.jsonl") == expected
        save(Path("data/inner/in.jsonl"), with_column(lambda file: f"../{NAMES[file]}"))
        with pytest.raises(InputError, match="lies outside"):
            write(f"{server.url}/inner/in.jsonl")


def test_a_program_may_give_pillow_images(write):
    from PIL import Image

    save(Path("turned.jpg"), turned := encoded(noise(9, 30), "JPEG", orientation=6))
    with (
        Image.open("turned.jpg") as image,
        pytest.warns(UserWarning, match="stored as PNG"),
        ShardWriter("own", processor=tiny_processor("llava")) as writer,
    ):
        writer.write({"text": "A", "images": [image, Path("turned.jpg")]})
        with pytest.raises(InputError, match=r"Record 2: picture 1 .* lies outside"):
            writer.write({"text": "A", "image": "../turned.jpg"})
    [sample] = samples_in("own").values()
    assert sample["picture.1.jpg"] == turned and sample["pictures"][:, 2:].tolist() == [[30, 9]] * 2
    assert np.array_equal(decode_picture(sample["picture.0.png"]), decode_picture(turned))


def run(capsys, command, status=0):
    with pytest.raises(SystemExit) as exit:
        main(command.split())
    output = " ".join("".join(capsys.readouterr()).split())
    assert exit.value.code == status, output
    return output


def test_the_command_writes_alone_or_in_an_array(write, capsys):
    tiny_processor("idefics3").save_pretrained("model")
    expected = write(with_column(NAMES.get))
    command = "write data/in.jsonl --processor model --max-shard-samples 1"
    assert "pictures 3" in run(capsys, f"{command} --out one --processes 1")
    assert write(Path("one")) == expected
    for part in range(2):
        run(capsys, f"{command} --out array --part {part}/2 --processes 1")
    run(capsys, "merge array --expect 2")
    one, array = (json.loads(Path(name, "manifest.json").read_text()) for name in ("one", "array"))
    assert (array["processor"], array["requires"]) == (one["processor"], ["pictures"])
    assert "another processor: size" in run(
        capsys, f'{command} --out one --append --picture-setting size={{"longest_edge":16}}', 1
    )
    assert "only one of" in run(capsys, f"{command} --out b --tokenizer bytes", 1)
    assert "cannot be loaded" in run(capsys, "write data/in.jsonl --out b --processor data", 1)
    assert "need --processor" in run(capsys, "write data/in.jsonl --out b --picture-root data", 1)
    assert "--processor NAME" in run(capsys, "write data/in.jsonl --out b --tokenizer bytes", 1)


def test_a_raw_source_is_written_again_when_a_picture_or_the_processor_changes(write, monkeypatch):
    tiny_processor("idefics3").save_pretrained("model")
    save(Path("data/in.jsonl"), [*with_column(NAMES.get), chat("<image>", "A") | {"image": "late.png"}])
    save(Path("text.jsonl"), [chat("Q", "A")])

    def opened(folder="data", **options):
        own = {"processor": "model", "on_error": "skip", **options}
        sources = [{"path": f"{folder}/in.jsonl", "prepare": own}, "text.jsonl"]
        config = {"prepare": {"tokenizer": "model"}, "data": {"sources": sources}}
        catalog = open_sources(load_config(config | {"packing": {"max_input_seq_length": 256}}))
        return catalog.prepared[0][1].folder, sum(shard.summary.pictures or 0 for shard in catalog.shards)

    first = opened()
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "media_in", None)
        patch.setattr(recipe.RecipeFinder, "_read", None)
        assert opened() == first and first[1] == 3
    save(Path("data/unused.png"), ONE)
    os.rename("data", "moved")
    assert opened("moved") == first
    os.rename("moved", "data")
    seen = [first, opened(picture_settings={"do_image_splitting": False})]
    save(Path("data", NAMES[TWO]), encoded(noise(9, 30, seed=1), "JPEG"))
    seen.append(opened())
    save(Path("data/late.png"), ONE)
    seen.append(opened())
    settings = Path("model/processor_config.json")
    settings.write_text(settings.read_text().replace('"image_seq_len": 4', '"image_seq_len": 1'))
    seen.append(opened())
    assert len({folder for folder, _ in seen}) == 5 and [count for _, count in seen] == [3, 3, 3, 4, 4]


@pytest.mark.slow
def test_records_pictures_and_shards_may_all_lie_on_s3(write, capsys, monkeypatch):
    bucket, options = s3_bucket()
    tiny_processor("idefics3").save_pretrained("model")
    write(with_column(NAMES.get))
    fsspec.filesystem("s3", **options).put("data", f"{bucket}/data", recursive=True)
    monkeypatch.setitem(fsspec.config.conf, "s3", options)  # as the FSSPEC_S3 variable does
    run(capsys, f"write {bucket}/data/in.jsonl --processor model --out {bucket}/out --processes 1")

    def loaded(source, **sections):
        with PackedLoader(make_config(source, 512, storage={"options": options}, **sections)) as loader:
            [inputs] = [batch.model_inputs() for batch in loader]
        return inputs["input_ids"].tolist(), inputs["pixel_values"].tolist()

    expected = loaded("out")
    assert loaded(f"{bucket}/out", loader={"num_workers": 1}) == expected
    assert loaded(f"{bucket}/data/in.jsonl", prepare={"processor": "model"}) == expected


def test_other_tools_ways_of_placing_pictures_equal_the_plain_record(write):
    one, two = NAMES.values()
    both, encoded_one = {"images": [one, two]}, base64.b64encode(ONE).decode()
    saved = [{"type": "image", "data": encoded_one, "mimeType": "image/png"}, {"type": "text", "text": "Q"}]
    first = chat("<image>Q", "A") | {"image": one}
    compared = chat("Is <image> like <image>?", "A") | {"images": [two, one]}

    def asked(content, **keys):
        return {"messages": [say("user", content, **keys), say("assistant", "A")]}

    def replied(message):
        return {"messages": [*chat("Q", "B")["messages"], message, say("assistant", "A")]}

    shown_by_tool = replied(say("tool", "<image>Q")) | {"image": one}
    gemini = {"functionResponse": {"parts": [{"inlineData": {"data": encoded_one}}, {"text": "Q"}]}}
    cases = [
        (asked("Q", images=[one]), first),
        (asked("Is <image> like <image>?", images=[two, encoded_one]), compared),
        (asked([{"type": "image_url", "value": one}, {"type": "text", "value": "Q"}]), first),
        (asked(json.dumps(saved)), first),
        ({"query": f"<img>{one}</img>Q", "response": "A"}, first),
        ({"question": "Q", "answer": "A", "image": encoded_one}, first),
        *((asked(f"Is {mark.format(2)} like {mark.format(1)}?") | both, compared) for mark in MARKS),
        (asked("Is <image_1> like <image_0>?") | both, compared),
        (asked("<image 1><image 1>") | {"image": one}, asked("<image><image>") | {"images": [one, one]}),
        ({"text": "<__dj__image>T <|__dj__eoc|>", "image": one}, {"text": "<image>T", "image": one}),
        (asked("<image><ref-object>") | {"image": one, "objects": {"ref": ["Q"], "bbox": []}}, first),
        (replied(say("tool", {"content": saved, "isError": False})), shown_by_tool),
        (replied(say("tool", json.dumps({"content": saved}))), shown_by_tool),
        (replied({"role": "user", "parts": [gemini]}), shown_by_tool),
    ]
    records, plain = map(list, zip(*cases, strict=True))
    for record, sample, expected in zip(records, write(records), write(plain), strict=True):
        assert sample == expected, record


def test_a_box_or_a_picture_without_its_numbered_mark_is_refused(write):
    boxed = chat("<image>Q", "<bbox>") | {"image": NAMES[ONE], "objects": {"bbox": [[1, 2, 3, 4]]}}
    with pytest.raises(InputError, match="each model writes boxes in its own way"):
        write([boxed])
    with pytest.raises(InputError, match="name 1 of its 2 pictures"):
        write([chat("<image_1>", "A") | {"images": list(NAMES.values())}])


def test_a_tag_in_an_answer_is_text(write, tokenizer):
    [sample] = write([chat("<image>Q", "![](<image>)") | {"image": NAMES[ONE]}])
    trained = np.compress(sample["loss_mask"], sample["input_ids"])
    assert "![](<image>)" in tokenizer.decode(trained) and tokenizer.processor.placeholder_id not in trained


def test_each_page_of_a_tiff_is_a_picture(write):
    pages = [noise(20, 45), noise(9, 30)]
    pages[0].save("data/scan.tif", save_all=True, append_images=pages[1:])
    [sample] = write([chat("<image>\nor <image>?", "A") | {"images": ["scan.tif", NAMES[TWO]]}])
    [plain] = write([chat("<image><image>\nor <image>?", "A") | {"images": [*NAMES.values(), NAMES[TWO]]}])
    assert sample["input_ids"] == plain["input_ids"] and sample["loss_mask"] == plain["loss_mask"]
    write([{"text": "T", "image": "scan.tif"}])
    [stored] = samples_in("out").values()
    assert all(np.array_equal(decode_picture(stored[f"picture.{at}.png"]), pages[at]) for at in range(2))
