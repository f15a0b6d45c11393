"""Each family's ids, features, logits and gradients, beside those of transformers' own processors."""

import copy

import pytest
import torch
import torch.nn.functional as F

import streampack
from streampack import PackedLoader, model_loss
from streampack.errors import ConfigError, InputError
from tests.media.pictures.models import assert_as_alone, take_gradients
from tests.media.pictures.processors import tiny_processor
from tests.media.sounds.files import RATE, SOUND, chat, encoded, processor, saved, sweep, tiny_model, write
from tests.support import make_config

FAMILIES = ["qwen2_audio", "audioflamingo3"]


def parts_chat(paths):
    parts = [{"type": "audio", "audio": str(path)} for path in paths] + [{"type": "text", "text": "What?"}]
    return chat(question=parts, answer=[{"type": "text", "text": "That."}])


def reference(family, record):
    return processor(family).apply_chat_template(
        record["messages"], tokenize=True, return_dict=True, return_tensors="pt"
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_chats_give_what_the_processor_and_the_model_give_each_alone(tmp_path, family):
    files = {
        "a.wav": saved(sweep(0.3)),
        "b.flac": saved(sweep(0.777, 44100)[:, None] * [0.5, 1], 44100, "FLAC"),
        "c.mp3": encoded(sweep(0.5, 22050), 22050, "mp3", "libmp3lame"),
        "d.ogg": saved(sweep(1, 8000), 8000, "OGG"),
        "long.wav": saved(sweep(2.01)),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    last = ["b.flac", "a.wav"] if family == "qwen2_audio" else ["long.wav"]
    chats = [["a.wav"], ["b.flac"], [], ["c.mp3"], ["d.ogg"], last]
    records = [parts_chat([tmp_path / name for name in names]) for names in chats]
    processor(family).save_pretrained(tmp_path / "processor")
    source = tmp_path / "processor" if family == "audioflamingo3" else processor(family)
    folder = write(tmp_path / "shards", source, records, picture_root=tmp_path, train_on="all")
    model, logits, losses = tiny_model(family), {}, []
    for batch in PackedLoader(make_config(folder, 256, packing={"max_sequences_per_bin": 1})):
        ours, theirs = batch.model_inputs(), reference(family, records[int(batch.keys[0])])
        ids = theirs["input_ids"][0]
        assert batch.by_sample(batch.input_ids)[0].tolist() == ids.tolist()
        labels = ours["labels"][0, : len(ids)]
        assert (labels[ids == SOUND] == -100).all() and (labels != -100).sum() > 20
        for name in theirs.keys() - {"input_ids", "attention_mask"}:
            torch.testing.assert_close(ours[name], theirs[name], atol=2e-3, rtol=0)
            theirs[name] = ours[name]
        logits[batch.keys[0]] = own = model(**theirs).logits[0]
        losses.append(F.cross_entropy(own[:-1], labels[1:], reduction="none")[labels[1:] != -100])
    torch.cat(losses).mean().backward()
    expected = {key: own.detach() for key, own in logits.items()}, take_gradients(model)
    (batch,) = PackedLoader(make_config(folder, 512), model=model)
    assert not batch.input_form.is_padded
    assert_as_alone(model, [batch], expected)
    streampack.backward(model, batch)  # with attention of variable length
    torch.testing.assert_close(take_gradients(model), expected[1], atol=3e-5, rtol=1e-4)
    (unprobed,) = PackedLoader(make_config(folder, 512, mb_spec={"n_mbs": 2}))
    assert_as_alone(model, unprobed.micro_batches(), expected)
    model = tiny_model(family).bfloat16()
    assert model_loss(model, PackedLoader(make_config(folder, 512), model=model).peek()).isfinite()


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_are_the_processors_at_every_edge(tmp_path, family):
    own = processor(family, window=30)
    counts = [961, 1600, 1601, 16_000, 16_001, 16_321, 480_000]
    counts += [480_001, 480_321] if family == "audioflamingo3" else []
    arrays = [sweep(count / RATE) for count in counts]
    folder = write(tmp_path, own, [chat(audio={"array": each, "sampling_rate": RATE}) for each in arrays])
    (batch,) = PackedLoader(make_config(folder, 4096))
    ours = dict(zip(batch.keys, batch.by_sample(batch.input_ids).unbind(), strict=True))
    theirs = own(text=[own.audio_token] * len(arrays), audio=arrays, padding=True, return_tensors="pt")
    assert [int((ours[key] == SOUND).sum()) for key in sorted(ours)] == (
        (theirs["input_ids"] == SOUND).sum(1).tolist()
    )


@pytest.mark.parametrize(
    ("family", "count", "message"),
    [
        ("qwen2_audio", RATE + 1, "lasts over 1 seconds"),
        ("audioflamingo3", 3 * RATE + 1, "lasts over 3 seconds"),
        ("qwen2_audio", 960, "lasts 0.060 seconds, which is too short"),
        ("audioflamingo3", 320, "lasts 0.020 seconds, which is too short"),
    ],
)
def test_a_length_that_the_model_cannot_take_is_refused(tmp_path, family, count, message):
    with pytest.raises(InputError, match=f"sound 1 {message}"):
        write(tmp_path, processor(family), [chat(audio=saved(sweep(count / RATE)))])


def test_another_family_is_refused_until_it_is_registered(tmp_path, monkeypatch):
    other, records = copy.copy(processor()), [chat(audio=saved(sweep(0.5)))]
    other.__class__ = type("OtherProcessor", (type(other),), {})
    with pytest.raises(ConfigError, match=r"No family.*OtherProcessor.*register_family"):
        write(tmp_path / "unknown", other, records)
    with pytest.raises(InputError, match=r"takes no sounds.*register_family"):
        write(tmp_path / "deaf", tiny_processor("llava"), records)
    monkeypatch.setattr(streampack.SoundFamily.registry, "registered", {})

    @streampack.register_family
    class Fixed(streampack.SoundFamily):
        name, processors, mask_name = "fixed", ("OtherProcessor",), None

        def count(self, samples):
            return 7

    inputs = PackedLoader(make_config(write(tmp_path / "taken", other, records), 128)).peek().model_inputs()
    assert (inputs["input_ids"] == SOUND).sum() == 7 and inputs["input_features"].shape == (1, 16, 100)
