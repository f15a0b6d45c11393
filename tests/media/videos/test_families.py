"""Each family's ids, pixels, logits and gradients, beside those of transformers' own processors."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import streampack
from streampack import PackedLoader
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.media.processor import FamilyInfo, ProcessorParts
from streampack.records.tokenizers.tokenizer import tokenizer_of
from tests.media.pictures.models import assert_as_alone, take_gradients, tiny_vlm
from tests.media.pictures.processors import encoded, noise, tiny_processor
from tests.media.videos.files import chat, checkpoint, encode, frames_of, numbers_of, write
from tests.media.videos.reference import CHATS, SETTINGS, SHAPES, TORCHVISION
from tests.support import make_config

PIXELS = "pixel_values_videos"


def assert_same_rules(family, rules):
    adapter = streampack.VideoFamily.registry.named(family)
    for (settings, (count, fps, sides)), rule in zip(itertools.product(SETTINGS, SHAPES), rules, strict=True):
        parts = ProcessorParts(kind=family, tokenizer=None, video_settings={"merge_size": 2} | settings)
        own = adapter(
            FamilyInfo(family=family, marker="?", placeholder_id=0, settings=adapter.read_settings(parts, {}))
        )
        frames = own.choose(count, fps, None, None)
        size = own.frame_size(len(frames), *sides)
        assert rule is None or (frames, size) == rule, (family, settings, count, fps, sides)


def one_by_one(model, folder, references):
    """Each chat alone, as the processor gives it, but with our pixels, which are checked here."""
    logits, losses = {}, []
    for batch in PackedLoader(make_config(folder, 256, packing={"max_sequences_per_bin": 1}), model=model):
        ours, theirs = batch.model_inputs(), dict(references[int(batch.keys[0])])
        ids = theirs["input_ids"][0]
        assert batch.by_sample(batch.input_ids)[0].tolist() == ids.tolist()
        labels = ours["labels"][0, : len(ids)]
        assert (labels != -100).sum() == len("That.") + 1
        if PIXELS in theirs:  # resizing rounds otherwise, by up to two levels of 255
            torch.testing.assert_close(ours[PIXELS], theirs[PIXELS], atol=2.1 / 255 / 0.26, rtol=0)
            assert (ours[PIXELS] - theirs[PIXELS]).abs().mean() < 1e-3
            theirs[PIXELS] = ours[PIXELS]
        logits[batch.keys[0]] = own = model(**theirs).logits[0]
        losses.append(F.cross_entropy(own[:-1], labels[1:], reduction="none")[labels[1:] != -100])
    torch.cat(losses).mean().backward()
    return {key: own.detach() for key, own in logits.items()}, take_gradients(model)


@pytest.mark.slow
@pytest.mark.skipif(not TORCHVISION.exists(), reason="make test installs torchvision as the reference")
def test_packed_chats_give_what_the_real_processor_and_the_model_give_each_alone(tmp_path):
    """One test has all families, so that the reference starts once."""
    command = [sys.executable, "-m", "tests.media.videos.reference", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    records = [
        chat(question, videos=[f"{number}-{at}.mp4" for at in range(len(videos))])
        | ({"image": "picture.png"} if "<image>" in question else {})
        for number, (question, videos) in enumerate(CHATS)
    ]
    for family, (references, rules) in torch.load(tmp_path / "results.pt").items():
        assert_same_rules(family, rules)
        folder = write(tmp_path / f"{family}-shards", tmp_path / family, records, picture_root=tmp_path)
        model = tiny_vlm(family)
        model.config.vision_config.tokens_per_second = 7  # Qwen2.5-VL's, at no default
        expected = one_by_one(model, folder, references)
        (batch,) = PackedLoader(make_config(folder, 512), model=model)
        assert not batch.input_form.is_padded
        assert_as_alone(model, [batch], expected)
        (unprobed,) = PackedLoader(make_config(folder, 512, mb_spec={"n_mbs": 2}))
        assert_as_alone(model, unprobed.micro_batches(), expected)


def test_what_is_recorded_of_pictures_is_what_releases_hashed(qwen2):
    info = tokenizer_of(PrepareConfig(processor=qwen2)).processor
    keys = ["family", "image_processor", "settings", "marker", "placeholder_id", "options"]
    assert list(info.others) == ["videos"] and list(info.without_others().model_dump()) == keys
    assert str(info.without_others()).endswith(" options={}")


def test_qwen25_asks_for_the_model_only_if_there_is_video(tmp_path):
    processor = checkpoint(tmp_path / "processor", "qwen2_5_vl")
    folder = write(tmp_path / "video", processor, [chat(video=encode(frames_of(4)))])
    with pytest.raises(ConfigError, match=r"tokens_per_second.*Pass model="):
        PackedLoader(make_config(folder, 128)).peek().model_inputs()
    folder = write(tmp_path / "pictures", processor, [chat("<image>", image=encoded(noise(8, 8)))])
    assert "pixel_values" in PackedLoader(make_config(folder, 128)).peek().model_inputs()
    assert "others" not in json.loads(Path(folder, "manifest.json").read_text())["processor"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fsp": 2}, "names 'fsp'.*Did you mean 'fps'"),
        ({"fps": 2, "num_frames": 4}, "both fps and num_frames"),
        ({"fps": -1}, "setting fps is wrong"),
        ({"size": 7}, "setting size is wrong"),
        ({"frames_fps": "fast"}, "frames_fps 'fast'"),
    ],
)
def test_wrong_settings_are_named(tmp_path, qwen2, settings, message):
    with pytest.raises(ConfigError, match=message):
        write(tmp_path, qwen2, [], video_settings=settings)


def test_another_family_is_refused_until_it_is_registered(tmp_path, monkeypatch):
    processor, records = tiny_processor("llava"), [chat(video=encode(frames_of(9)))]
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    )
    with pytest.raises(InputError, match=r"takes no videos.*register_family"):
        write(tmp_path / "refused", processor, records)
    monkeypatch.setattr(streampack.VideoFamily.registry, "registered", {})

    @streampack.register_family
    class Ends(streampack.VideoFamily):
        name, processors = "ends", ("LlavaProcessor",)

        def choose(self, count, fps, wanted_fps, wanted_count):
            return [0, count - 1]

        def frame_size(self, frames, height, width):
            return 16, 24

        def count(self, size):
            return 3 * size[0]

        def process(self, video):
            return {PIXELS: video.frames[None]}

    folder = write(tmp_path / "taken", processor, records, chat_template=template)
    inputs = PackedLoader(make_config(folder)).peek().model_inputs()
    assert numbers_of(inputs[PIXELS][0].numpy()) == [0, 8]
    assert (inputs["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<video>")).sum() == 6
