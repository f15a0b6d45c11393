"""Every way of giving a sound leads to the same samples."""

import base64
import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from streampack.errors import ConfigError, InputError
from tests.formats.tar.tars import write_tar
from tests.media.sounds.files import RATE, chat, loaded, processor, saved, sweep, write
from tests.write.support import convert, samples_in

LEVELS = (sweep(0.5) * 32768).astype(np.int16)
SAMPLES, CLIP = LEVELS / np.float32(32768), saved(LEVELS)
LONG = saved(np.concatenate([np.zeros(2 * RATE, np.int16), LEVELS, LEVELS]), format="FLAC")
BASE64 = base64.b64encode(CLIP).decode()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clip.wav").write_bytes(CLIP)
    Path("long.flac").write_bytes(LONG)


def parts(*media, **columns):
    return chat(question=[*media, {"type": "text", "text": "What?"}], **columns)


def assert_all_alike(folder, count):
    samples = samples_in(folder).values()
    assert len({(each["input_ids"].tobytes(), each["sound.0.flac"]) for each in samples}) == 1
    assert [(sound.samples == SAMPLES).all() for (sound,) in loaded(folder)] == [True] * count


def test_all_forms_give_one_sample():
    address, cut = f"data:audio/wav;base64,{BASE64}", {"audio_start": 2, "audio_end": 2.5}
    question, answer = chat()["messages"]
    records = [
        chat(audio="clip.wav", sampling_rate=44100, duration="0:01"),
        chat(audios=[CLIP]),
        chat(audio={"bytes": CLIP, "path": "elsewhere.wav"}),
        chat(audio=address),
        chat(audio=BASE64),
        chat(audio={"path": "elsewhere.wav", "array": SAMPLES, "sampling_rate": RATE}),
        chat(audios=[{"array": SAMPLES.tolist(), "sampling_rate": RATE}]),
        chat(audio=LEVELS, sampling_rate=RATE),
        chat(audio=SAMPLES.tolist(), sampling_rate=RATE),
        chat(audios=[torch.tensor(np.stack([SAMPLES * 2, SAMPLES * 0]))], sampling_rate=RATE),
        parts({"type": "audio"}, audios=["clip.wav"]),
        parts({"type": "audio", "audio": SAMPLES, "sampling_rate": RATE}),
        parts({"type": "audio", "path": "clip.wav"}),
        parts({"type": "audio", "audio_url": "clip.wav"}),
        parts({"type": "audio_url", "audio_url": {"url": address}}),
        parts({"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}}),
        parts({"inline_data": {"mime_type": "audio/wav", "data": BASE64}}),
        parts({"audio": {"format": "wav", "source": {"bytes": CLIP}}}),
        {"messages": [question | {"audios": ["clip.wav"]}, answer]},
        chat(audio="long.flac", **cut),
        chat(audio="long.flac", audio_start="2.5"),
        chat(audio="long.flac", audio_start=2, duration=0.5),
        chat(audio={"path": "long.flac", "offset": 2, "duration": 0.5}),
        parts({"type": "audio", **cut}, audio=LONG),
    ]
    assert_all_alike(write("out", processor(), records), len(records))


def test_hugging_face_columns_and_tar_members_are_read_and_so_are_our_own_shards():
    array = {"array": SAMPLES, "sampling_rate": RATE, "path": None}
    pq.write_table(pa.Table.from_pylist([chat(audio=array)]), "arrays.parquet")
    pq.write_table(pa.Table.from_pylist([chat(audio={"bytes": CLIP, "path": "a.wav"})]), "files.parquet")
    cut = chat(audio={"path": "b.webm", "start": 2, "end": 2.5})
    members = {"a.json": json.dumps(chat()).encode(), "a.wav": CLIP}
    write_tar(Path("chats.tar"), (members | {"b.json": json.dumps(cut).encode(), "b.webm": LONG}).items())
    convert(["arrays.parquet", "files.parquet", "chats.tar"], "out", None, processor=processor())
    assert_all_alike("out", 4)
    convert("out", "again", None, processor=processor())
    assert_all_alike("again", 4)
    dataset = datasets.Dataset.from_list([chat(audio={"bytes": CLIP, "path": None})])
    dataset = dataset.cast(datasets.Features(dataset.features | {"audio": datasets.Audio()}))
    dataset.save_to_disk("saved")
    convert("saved", "dataset", None, processor=processor())
    assert_all_alike("dataset", 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(audio="long.flac"), r"sound 1 \('long.flac'\) lasts over 1 seconds"),
        (chat(audio="clip.wav", audio_start="0:01"), "has the start '0:01'"),
        (chat(audio="clip.wav", audio_start=1e300), "has the start 1e"),
        (chat(audio="long.flac", offset=2, duration=0.5), "'offset' may be the start of a part"),
        (chat(audio=SAMPLES), "an array with no rate"),
        (chat(audio=LEVELS.tolist(), sampling_rate=RATE), "between -1 and 1"),
        (chat(audio={"array": [[0.1], []], "sampling_rate": RATE}), "no array of samples"),
        (chat(audio={"array": np.zeros((80, 99)), "sampling_rate": RATE}), "not its features"),
        (chat(question="<audio><audio>", audio=CLIP), "has 1 sound, but marks the place of 2"),
        (chat(question="What?", audio_filepath="clip.wav"), r"(?s)looks like a sound.*audios"),
        (chat(question="What?", speech={"array": [0.1], "sampling_rate": RATE}), "looks like a sound"),
        (chat(audio="../clip.wav"), "lies outside"),
    ],
)
def test_what_cannot_be_meant_is_refused(record, message):
    with pytest.raises((InputError, ConfigError), match=message):
        write("out", processor(), [record])


def test_damaged_and_oversized_files_are_bad_records_with_their_place():
    Path("cut.wav").write_bytes(CLIP[:9000])
    with open("huge.wav", "wb") as file:
        file.truncate(3 << 30)
    names = ["clip.wav"] * 4 + ["huge.wav", "cut.wav"]
    Path("chats.jsonl").write_text("".join(json.dumps(chat(audio=name)) + "\n" for name in names))
    with pytest.raises(
        InputError, match=r"chats.jsonl, line 5: sound 1 .*huge.wav.* over the limit of 2048 MiB"
    ):
        convert("chats.jsonl", "stopped", None, processor=processor())
    convert("chats.jsonl", "out", None, processor=processor(), on_error="skip")
    assert_all_alike("out", 4)
    assert "('cut.wav') is cut short" in Path("out/rejects.jsonl").read_text()
