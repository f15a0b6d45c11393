"""Tones beside pictures, from records to batches. Run it with `pytest -p tests.media.tones`."""

import dataclasses
import json

import numpy as np
import pytest

from streampack import MicroBatchSpec, PackedLoader, ShardWriter, load_config, pack_stream
from streampack.base.arrays import make_table
from streampack.errors import ConfigError, InputError
from streampack.formats.tar.reindex import reindex
from streampack.loader.feed.feed import open_planner
from streampack.media.pictures.families import family_of
from streampack.plan.packs import PIECE
from streampack.report.page import render_page
from streampack.report.report import make_report
from streampack.report.target import open_target
from streampack.storage.files import Storage
from tests.media.pictures.models import sample
from tests.media.pictures.processors import TEMPLATE, encoded, marker, noise, tiny_processor
from tests.media.tones import INFO, MARKER, TONE
from tests.support import make_config

FAMILY = "qwen2_vl"
PICTURE = encoded(noise(8, 8))  # it has one placeholder
SHOWN = marker(FAMILY)


def record(key, start, levels=b"", stored=None):
    """The record `start`, followed by a tone if there are `levels`."""
    ids, count = start["input_ids"], len(levels)
    more = {
        "__key__": key,
        "input_ids": np.append(ids, [*[TONE] * count, 9]),
        "loss_mask": np.append(start["loss_mask"], [*[False] * count, True]),
    }
    table = np.array([[len(ids), len(ids) + count, count]], np.int32)
    return start | more | ({"tone.0.bin": stored or levels, "tones": table} if levels else {})


TEXT = {"input_ids": np.array([5, 6]), "loss_mask": np.ones(2, bool)}
LEVELS = {"both": b"\1\2\3", "tone": b"\4\5", "picture": b"", "text": b""}


def write(folder, *more):
    pictured = sample(FAMILY, 0)[0]
    with ShardWriter(folder, processor=INFO.joined([family_of(tiny_processor(FAMILY)).info, INFO])) as writer:
        for key, levels in LEVELS.items():
            writer.write(record(key, pictured if key in ("both", "picture") else TEXT, levels))
        writer.write_all(more)
    return str(folder)


def assert_has_its_media(batch):
    inputs, levels = batch.model_inputs(), b"".join(LEVELS[key] for key in batch.keys)
    assert bytes(inputs.get("levels", [])) == levels and batch.field_names == []
    is_tone = inputs["input_ids"].flatten().numpy() == TONE
    assert inputs["tone_slots"] == np.flatnonzero(is_tone & ~np.roll(is_tone, 1)).tolist()
    pictures = sum(key in ("both", "picture") for key in batch.keys)
    assert batch.num_pictures == len(inputs.get("image_grid_thw", [])) == pictures


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_spans_of_both_kinds_follow_their_samples_and_their_costs_count(tmp_path, workers):
    with PackedLoader(make_config(write(tmp_path), 128, loader={"num_workers": workers})) as loader:
        (batch,) = loader
    assert sorted(batch.keys) == sorted(LEVELS)
    micros = batch.micro_batches(MicroBatchSpec(n_mbs=3, packing_algorithm="kk"))
    assert sorted(sorted(micro.keys) for micro in micros) == [["both"], ["picture", "text"], ["tone"]]
    for part in (batch, batch.to("cpu"), *micros):
        assert_has_its_media(part)


def test_a_pass_gets_a_blank_span_of_each_kind_that_it_lacks(tmp_path):
    batch = PackedLoader(make_config(write(tmp_path), 128)).peek()
    batch.context.form = dataclasses.replace(batch.input_form, needs_blank_media=True)
    for micro in batch.micro_batches(MicroBatchSpec(n_mbs=4)):
        inputs, levels = micro.model_inputs(), LEVELS[micro.keys[0]] or b"\0\0"
        assert bytes(inputs["levels"]) == levels and len(inputs["image_grid_thw"]) == 1
        (first,) = inputs["tone_slots"]
        assert (inputs["input_ids"][0] == TONE).nonzero()[:, 0].tolist() == [
            *range(first, first + len(levels))
        ]
        assert inputs["mm_token_type_ids"].sum() * 4 == inputs["image_grid_thw"].prod()
        assert micro.for_model() is micro


def test_a_transform_gets_each_kind_under_its_name(tmp_path):
    config = make_config(write(tmp_path), 128)
    batch = PackedLoader(
        config, transform=lambda given: given | {"tones": [t * 2 for t in given["tones"]]}
    ).peek()
    assert sorted(batch.model_inputs()["levels"].tolist()) == [2, 4, 6, 8, 10]
    with pytest.raises(InputError, match="must keep 'tones' a list of as many arrays"):
        PackedLoader(config, transform=lambda given: given | {"tones": []}).peek()


def test_a_bad_span_is_named_by_its_kind_and_takes_its_samples_other_spans_along(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "streampack.write.build.checked_sample", lambda sample, _: sample
    )  # as another writer
    folder = write(tmp_path, record("bad", sample(FAMILY, 0)[0], b"\6\6", stored=b"\6"))
    with pytest.raises(InputError, match="Sample 'bad': tone 0 is cut short"):
        PackedLoader(make_config(folder, 128)).peek()
    batch = PackedLoader(make_config(folder, 128, loader={"on_error": "skip"})).peek()
    assert sorted(batch.keys) == sorted(LEVELS)
    assert_has_its_media(batch)


def test_samples_in_memory_may_hold_no_kind():
    with pytest.raises(InputError, match="only PackedLoader and PackedDataset deliver tones"):
        list(pack_stream([record("tone", TEXT, b"\1")], 8))


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def write_chats(folder, *records, family=FAMILY, **options):
    with ShardWriter(folder, processor=tiny_processor(family), **options) as writer:
        writer.write_all(records)
    return str(folder)


def delivered(folder, width=128, **packing):
    """Each piece's text, and the levels of its tones. Every pack has one piece."""
    config = make_config(folder, width, packing={"max_sequences_per_bin": 1, **packing})
    decode, pieces = tiny_processor(FAMILY).tokenizer.decode, []
    for batch in PackedLoader(config):
        inputs = batch.model_inputs()
        text = decode(inputs["input_ids"].flatten()).replace("<pad>", "").replace(MARKER, "~")
        pieces.append((text.replace(SHOWN, "@"), bytes(list(inputs.get("levels", [])))))
    return sorted(pieces)


MIXED = chat("<beep>a<image>b<beep>", "c") | {"image": PICTURE, "beeps": [b"\1\2\3\4", b"\5\6"]}


@pytest.mark.parametrize("takes_parts", [False, True])
def test_tags_columns_parts_and_files_give_the_same_spans(tmp_path, takes_parts):
    (tmp_path / "first.beep").write_bytes(b"\1\2\3\4")
    parts = [{"type": "beep", "path": "first.beep"}, "a", {"type": "image", "bytes": PICTURE}, "b"]
    parts.append({"type": "beep_url", "beep_url": {"url": "data:beep/x;base64,BQY="}})
    template = TEMPLATE.replace("MARKER", SHOWN)
    if takes_parts:  # and brackets them, which shows that it was given parts
        template = template.replace(
            "}}{% else %}" + SHOWN, f"}}}}{{% elif part.type == 'beep' %}}({MARKER}){{% else %}}" + SHOWN
        )
    (tmp_path / "template.jinja").write_text(template)
    options = {"picture_root": str(tmp_path), "chat_template": str(tmp_path / "template.jinja")}
    folder = write_chats(tmp_path / "out", MIXED, chat(parts, "c"), **options)
    asked = "(~~~~)a@b(~~)" if takes_parts else "~~~~a@b~~"
    assert delivered(folder) == [(f"user: {asked}<end>assistant: c<end>", b"\1\2\3\4\5\6")] * 2


def test_each_turn_has_the_tones_up_to_there(tmp_path):
    record = chat("<beep>", "a", "<image><beep>", "b") | {"image": PICTURE, "beeps": [b"\1", b"\2\3"]}
    assert [levels for _, levels in delivered(write_chats(tmp_path, record, train_on="each"))] == [
        b"\1",
        b"\1\2\3",
    ]


def test_the_manifest_and_a_rebuilt_index_count_the_tones(tmp_path):
    folder = write_chats(tmp_path, MIXED, chat("<beep>", "c") | {"beep": b"\7"})
    written = json.loads((tmp_path / "manifest.json").read_text())
    (shard,) = written["shards"]
    assert written["requires"] == ["pictures", "tones"]
    assert [shard[key] for key in ("pictures", "max_pictures", "tones", "max_tones")] == [1, 1, 3, 2]
    index = (path := tmp_path / f"{shard['name']}.index").read_bytes()
    path.unlink()
    reindex(folder, Storage(), field_map={})
    assert path.read_bytes() == index


def test_no_cut_goes_through_a_span_of_either_kind(tmp_path):
    folder = write_chats(tmp_path, MIXED)
    assert delivered(folder, 7, overlong="split") == sorted(
        [
            ("user: ", b""),
            ("~~~~a", b"\1\2\3\4"),
            ("@b~~<end>", b"\5\6"),
            ("assista", b""),
            ("nt: c<end>", b""),
        ]
    )
    with pytest.raises(ConfigError, match="has a tone of 4 tokens, but the width is 3"):
        delivered(folder, 3, overlong="split")


def test_data_of_tones_alone_is_refused_by_what_cuts_anywhere(tmp_path):
    folder = write_chats(tmp_path, chat("<beep>", "c") | {"beep": b"\7"})
    with pytest.raises(ConfigError, match="holds tones, which wrapped would cut apart"):
        PackedLoader(make_config(folder, 8, packing={"algorithm": "wrapped"}))


def test_the_cap_counts_only_pictures(tmp_path):
    record = chat("<image><beep><beep>a<image>", "b") | {"images": [PICTURE] * 2, "beeps": [b"\1", b"\2"]}
    pieces = delivered(write_chats(tmp_path, record), overlong="split", max_images_per_bin=1)
    assert pieces == [("@<end>assistant: b<end>", b""), ("user: @~~a", b"\1\2")]


@pytest.mark.parametrize("algorithm", ["tight", "concatenative"])
def test_both_caps_hold_in_every_pack_and_each_is_reached(tmp_path, algorithm):
    counts = np.random.default_rng(0).integers(0, 3, (40, 2)).tolist()
    records = [
        chat("<image>" * pictures + "<beep>" * tones + "a", "b")
        | {"images": [PICTURE] * pictures, "beeps": [b"\1"] * tones}
        for pictures, tones in counts
    ]
    packing = {"algorithm": algorithm, "max_images_per_bin": 5, "max_clips_per_bin": 3}
    folder = write_chats(tmp_path, *records)
    loader = PackedLoader(make_config(folder, 1024, packing=packing))
    held = np.array([(batch.num_pictures, int((batch.input_ids == TONE).sum())) for batch in loader])
    assert held.max(0).tolist() == [5, 3] and held.sum(0).tolist() == np.sum(counts, 0).tolist()
    with pytest.raises(ConfigError, match=r"has 2 clips, but packing\.max_clips_per_bin is 1"):
        PackedLoader(make_config(folder, 1024, packing={"max_clips_per_bin": 1}))


def test_the_planner_takes_a_spans_cost_from_its_kind(tmp_path):
    table = open_planner(load_config(make_config(write_chats(tmp_path, MIXED), 128))).pieces
    whole = make_table(PIECE, 1, length=table.catalog.shards[0].lengths()[0])
    assert table.media_of(whole).costs.tolist() == [2 * 1000 + 3]


def test_a_report_counts_and_shows_tones(tmp_path):
    config = make_config(write_chats(tmp_path, MIXED | {"__key__": "mixed"}), 128)
    report = make_report(open_target(config), show=1)
    totals = report.as_json()["dataset"]
    assert (totals["tones"]["tones"], totals["tones"]["tokens"], totals["pictures"]["pictures"]) == (2, 6, 1)
    assert [
        part.text for part in report.samples[0].stretches if part.text.startswith(("<tone", "<picture"))
    ] == ["<tone 1: 4 levels, 4 tokens>", "<picture 1: 8 x 8, 3 tokens>", "<tone 2: 2 levels, 2 tokens>"]
    assert "<i>[5, 6]</i>" in render_page(report)


def test_bad_records_are_refused_in_the_kinds_words(tmp_path):
    tone = record("tone", TEXT, b"\1\2")
    both = record("both", sample(FAMILY, 0)[0], b"\1")
    faults = [
        (chat("<beep>", "c") | {"beep": b"\xff"}, FAMILY, "tone 1 is too loud"),
        (chat("<beep><beep>", "c") | {"beep": b"\1"}, FAMILY, "it has 1 tone, but marks the place of 2"),
        (chat("<beep>", "c") | {"beep": b"\1"}, "llava", "the processor takes no tones"),
        (tone | {"tone.0.bin": b"\1"}, FAMILY, "is 1 long, but its row says 2"),
        (both | {"tones": [[0, len(both["input_ids"]), 1]]}, FAMILY, "two kinds of media overlap"),
    ]
    for number, (bad, family, message) in enumerate(faults):
        with pytest.raises(InputError, match=message):
            write_chats(tmp_path / str(number), bad, family=family)
