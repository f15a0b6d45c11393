"""Each adapter gives the ids and pixels of the real processor, from what shards record."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from streampack import PackedLoader
from streampack.errors import ConfigError
from streampack.media.families import register_family
from streampack.media.pictures.families import family_of, open_family
from streampack.media.pictures.family import PictureFamily
from streampack.media.pictures.opening import PictureError
from streampack.media.processor import ProcessorInfo, ProcessorParts
from tests.media.pictures.models import sample, tiny_vlm, write_samples
from tests.media.pictures.processors import FAMILIES, byte_tokenizer, marker, noise, tiny_processor
from tests.support import make_config

SIZES = [(1, 1), (16, 16), (3, 90), (90, 3), *np.random.default_rng(0).integers(4, 120, (25, 2)).tolist()]


def assert_acts_as(family, processor, text, sizes=SIZES):
    for height, width in sizes:
        image = noise(height, width)
        real = processor(text=[text], images=[[image]], return_tensors="np")
        ids = processor.tokenizer.encode(text.replace(family.info.marker, family.expand(height, width)))
        assert ids == real["input_ids"][0].tolist(), (height, width)
        arrays = family.process(image)
        assert ids.count(family.info.placeholder_id) == family.count(height, width)
        assert family.count_processed(arrays, height, width) in (family.count(height, width), None)
        assert "pixel_values" in arrays
        for name, array in arrays.items():
            assert np.array_equal(array[None] if family.has_batch_axis else array, real[name])


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_rebuilt_from_json_acts_as_the_processor(name):
    processor = tiny_processor(name)
    info = ProcessorInfo.model_validate_json(family_of(processor).info.model_dump_json())
    assert info == family_of(processor).info and info.family != "unknown"
    assert_acts_as(open_family(info), processor, f"a {marker(name)} b")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"size": {"longest_edge": 41}}, {"size": {"height": 20, "width": 40}}, {"do_image_splitting": False}],
)
def test_tiles_are_counted_under_unusual_settings(change):
    images = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 16}, **change)
    processor = transformers.Idefics3Processor(images, byte_tokenizer(), image_seq_len=2)
    assert_acts_as(family_of(processor), processor, "<image>")
    difference = family_of(processor).info.difference(family_of(tiny_processor("idefics3")).info)
    assert difference.startswith(next(iter(change)))


def test_qwen_refuses_a_sliver():
    with pytest.raises(PictureError, match="200 to 1"):
        family_of(tiny_processor("qwen2_vl")).expand(2, 500)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "gemma3"])
def test_a_folder_loads_with_or_without_torchvision(name, tmp_path):
    processor = tiny_processor(name)
    processor.tokenizer.save_pretrained(tmp_path)
    processor.image_processor.save_pretrained(tmp_path)
    settings = {key: value for key, value in vars(processor).items() if key.startswith("image_seq")}
    settings["processor_class"] = type(processor).__name__
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text(processor.chat_template)
    parts = ProcessorParts.load(str(tmp_path))
    assert parts.chat_template == processor.chat_template
    assert family_of(parts).info == family_of(processor).info


def renamed(name, kind):
    processor = copy.copy(tiny_processor(name))
    processor.__class__ = type(kind, (type(processor),), {})
    return processor


def test_an_unknown_processor_is_taken_only_if_it_is_plain():
    plain = renamed("llava", "OtherProcessor")
    assert family_of(plain).name == "unknown"
    assert_acts_as(family_of(plain), plain, "a <image> b", SIZES[:5])
    for name, fault in [("gemma3", "token_type_ids"), ("idefics3", "first axis")]:
        with pytest.raises(ConfigError, match=f"OtherProcessor.*{fault}.*register_family"):
            family_of(renamed(name, "OtherProcessor"))
    with pytest.raises(ConfigError, match="no processor of text and pictures"):
        family_of(byte_tokenizer())


def test_a_registered_family_is_found_by_processor_and_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(PictureFamily.registry, "registered", {})

    @register_family
    class Nine(PictureFamily):
        name, processors = "nine", ("OtherProcessor",)

        def count(self, height, width):
            return 9

    processor = renamed("llava", "OtherProcessor")
    info = family_of(processor).info
    assert_acts_as(open_family(info), processor, "<image>", SIZES[:3])
    (batch,) = PackedLoader(
        make_config(write_samples(tmp_path, "llava", [0, 1], info)), model=tiny_vlm("llava")
    )
    assert torch.equal(batch.model_inputs()["pixel_values"], sample("llava", 0)[1]["pixel_values"])
    with pytest.raises(ConfigError, match="already LlavaFamily"):
        register_family(type("Mine", (Nine,), {"name": "llava"}))
    monkeypatch.setattr(PictureFamily.registry, "registered", {})
    with pytest.raises(ConfigError, match="'nine', which is not known here"):
        open_family(info)
