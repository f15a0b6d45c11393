"""The loader takes a second kind of media that only the table of kinds knows of."""

import dataclasses

import numpy as np
import pytest

from streampack import MicroBatchSpec, PackedLoader, ShardWriter, pack_stream
from streampack.errors import InputError
from streampack.media import kinds
from streampack.media.kind import MediaError, MediaKind, MediaProcessor, Processed
from streampack.media.pictures.families import family_of
from tests.media.pictures.models import sample
from tests.media.pictures.processors import tiny_processor
from tests.support import make_config

FAMILY, TONE = "qwen2_vl", 7


class ToneKind(MediaKind):
    """A tone is some bytes, with a placeholder for each."""

    noun, plural, decoded_form, table_file = "tone", "tones", "arrays", "tones.npy"

    def payload_files(self, names):
        return sorted(name for name in names if name.startswith("tone."))

    def checked_table(self, value, files, length):
        return value

    def decode(self, payload, size):
        if (len(payload),) != size:
            raise MediaError("is cut short")
        return np.frombuffer(payload, np.uint8)

    def is_decoded(self, value):
        return isinstance(value, np.ndarray)

    def sets_positions(self, argument):
        return False

    def processor(self, info):
        return ToneProcessor()


class ToneProcessor(MediaProcessor):
    kind, family_name, placeholder_id = ToneKind(), "tones", TONE
    is_known, attends_both_ways, shields_encoder = True, False, True

    @property
    def examples(self):
        return [self.process(np.zeros(count, np.uint8), (count,), range(count)) for count in (2, 3)]

    def process(self, decoded, stored_size, places):
        return Processed({"levels": decoded}, len(places), cost=1000, grid=(len(places),))

    def add_inputs(self, inputs, spans):
        inputs |= spans.tensors | {"tone_slots": spans.firsts.tolist()}


@pytest.fixture(autouse=True)
def _with_tones(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", (*kinds.KINDS, ToneProcessor.kind))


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
    with ShardWriter(folder, processor=family_of(tiny_processor(FAMILY)).info) as writer:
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


def test_a_bad_span_is_named_by_its_kind_and_takes_its_samples_other_spans_along(tmp_path):
    folder = write(tmp_path, record("bad", sample(FAMILY, 0)[0], b"\6\6", stored=b"\6"))
    with pytest.raises(InputError, match="Sample 'bad': tone 0 is cut short"):
        PackedLoader(make_config(folder, 128)).peek()
    batch = PackedLoader(make_config(folder, 128, loader={"on_error": "skip"})).peek()
    assert sorted(batch.keys) == sorted(LEVELS)
    assert_has_its_media(batch)


def test_samples_in_memory_may_hold_no_kind():
    with pytest.raises(InputError, match="only PackedLoader and PackedDataset deliver tones"):
        list(pack_stream([record("tone", TEXT, b"\1")], 8))
