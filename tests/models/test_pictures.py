"""With pictures, packed logits and gradients equal those of the samples run one by one."""

import copy
import dataclasses

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from streampack import PackedLoader, model_loss, token_logprobs
from streampack.errors import ConfigError
from streampack.integrations.attention import additive_mask, block_mask, varlen_arguments
from streampack.integrations.megatron import megatron_inputs
from streampack.media.pictures.families import family_of
from streampack.models.attention import varlen_attention
from streampack.models.loss import packed_loss
from tests.examples.launch import free_port, run_python
from tests.media.pictures.models import assert_as_alone, one_by_one, sample, tiny_vlm, write_samples
from tests.media.pictures.processors import FAMILIES, tiny_processor
from tests.support import make_config


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    folders = {}

    def config(family, **sections):
        if family not in folders:
            folders[family] = write_samples(tmp_path_factory.mktemp(family), family)
        packing = {"make_sequence_length_divisible_by": 2} | sections.pop("packing", {})
        sections = {"loader": {"batch_size": 4}, "mb_spec": {"n_mbs": 3}, "packing": packing} | sections
        return make_config(folders[family], 128, **sections)

    return config


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_what_its_samples_give_alone(family, config_of):
    model = tiny_vlm(family)
    (unprobed,) = PackedLoader(config_of(family))
    expected = one_by_one(model, family, unprobed.keys)
    assert len(expected[0]) == 8 and unprobed.num_pictures == 6
    assert unprobed.input_form.is_padded == (family == "gemma3")
    assert_as_alone(model, [unprobed], expected)

    loader = PackedLoader(config_of(family), model=model)
    for padded in (False, True):
        assert loader.input_form.is_padded == padded
        batch = loader.peek()
        assert_as_alone(model, [batch], expected)
        assert_as_alone(model, batch.micro_batches(), expected)
        # More passes than samples, so that some have text alone and one has nothing.
        batch.context.form = dataclasses.replace(batch.input_form, needs_blank_media=True)
        passes = batch.micro_batches(dataclasses.replace(batch.mb_spec, n_mbs=9))
        assert all("pixel_values" in micro.model_inputs(labels=False) for micro in passes)
        assert sorted(micro.num_pictures for micro in passes) == [0, 0, 0, 0, 1, 1, 1, 1, 2]
        assert_as_alone(model, passes, expected)
        if not padded:
            loader.set_model(model, padded=True)


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava", "gemma3"])
def test_pixels_equal_the_processors_to_the_last_bit(family, config_of):
    batch = PackedLoader(config_of(family)).peek()
    assert batch.media[0].tensors["pixel_values"].dtype == torch.uint8
    by_sample = [sample(family, int(key))[1] for key in batch.keys]
    expected = torch.cat(
        [each["pixel_values"] for each in by_sample if "pixel_values" in each], int(family == "idefics3")
    )
    assert torch.equal(batch.model_inputs(labels=False)["pixel_values"], expected)
    moved = (
        next(each for each in batch.micro_batches() if each.num_pictures)
        .to("meta")
        .model_inputs(labels=False)
    )
    assert "pixel_values" in moved
    assert all(value.is_meta for value in moved.values() if isinstance(value, torch.Tensor))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_whole_batch_of_text_gets_a_blank_picture_among_ranks(family, tmp_path):
    folder = write_samples(tmp_path, family, [0, *range(1, 100, 8)])
    model = tiny_vlm(family)
    model.set_attn_implementation(varlen_attention())
    config = make_config(folder, 48, loader={"batch_size": 2})
    loaders = [PackedLoader(config, model=model, rank=rank, world_size=2) for rank in range(2)]
    step = [loader.peek() for loader in loaders]
    assert 0 in [batch.num_pictures for batch in step]
    for batch in step:
        arranged = batch.for_model()
        assert "pixel_values" in batch.model_inputs(labels=False) and arranged.for_model() is arranged
        assert (arranged.keys, arranged.num_tokens) == (batch.keys, batch.num_tokens)
        logits = model(**batch.model_inputs(labels=False)).logits
        assert token_logprobs(logits, batch).values().shape == (batch.num_tokens,)
        torch.testing.assert_close(packed_loss(logits, batch).loss, model_loss(model, batch))
    assert_as_alone(model, step, one_by_one(model, family, step[0].keys + step[1].keys))


def test_the_texts_boundaries_never_reach_flash_attention_in_a_vision_tower(config_of, monkeypatch):
    """LLaVA passes all its arguments on to the tower, where a flash kernel would cut the patches by them."""

    def attend(*arguments, **options):
        assert "cu_seq_lens_q" not in options
        return sdpa_attention_forward(*arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_stand_in", attend)
    model = tiny_vlm("llava")
    model.model.vision_tower.config._attn_implementation_internal = "flash_stand_in"
    for given in (None, model):
        (batch,) = PackedLoader(config_of("llava"), model=given)
        assert not batch.input_form.is_padded and len(batch.model_inputs()["input_ids"]) == 1
        assert_as_alone(model, [batch], one_by_one(model, "llava", batch.keys))


@pytest.mark.slow
@pytest.mark.long
def test_ranks_without_a_picture_hang_neither_ddp_nor_fsdp(tmp_path):
    for family in ("qwen2_vl", "idefics3"):
        write_samples(tmp_path / family, family, [0, 1, 4, 7, 9, 12])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    output = run_python(*torchrun, "--master-port", free_port(), "-m", "tests.media.pictures.ranks", tmp_path)
    assert output.count("all held") == 2


def test_an_unknown_family_is_proved_right_or_refused(tmp_path):
    processor = copy.copy(tiny_processor("llava"))
    processor.__class__ = type("OtherProcessor", (type(processor),), {})
    folder = write_samples(tmp_path / "plain", "llava", info=family_of(processor).info)
    config, model = make_config(folder, 128, loader={"batch_size": 4}), tiny_vlm("llava")
    with pytest.raises(ConfigError, match=r"does not know.*Pass model="):
        PackedLoader(config).peek().model_inputs()
    (batch,) = PackedLoader(config, model=model)
    assert not batch.input_form.is_padded
    assert_as_alone(model, [batch], one_by_one(model, "llava", batch.keys))

    # Pictures whose features depend on those before them in the pass are wrong in every form.
    model.model.multi_modal_projector.register_forward_hook(lambda *given: given[2].cumsum(0))
    with pytest.raises(ConfigError, match=r"No input form is right.*even in padded rows"):
        PackedLoader(config, model=model)


def test_an_unknown_model_with_positions_of_its_own_gets_padded_rows(tmp_path):
    known, model = family_of(tiny_processor("qwen2_vl")), tiny_vlm("qwen2_vl")
    counts = {f"{height}x{width}": known.count(height, width) for height, width in [(64, 96), (128, 64)]}
    info = known.info.model_copy(update={"family": "unknown", "options": counts})
    config = make_config(write_samples(tmp_path, "qwen2_vl", info=info), 128, loader={"batch_size": 4})

    def finds_token_types(_, given, named):
        return given, named | {"mm_token_type_ids": (named["input_ids"] == info.placeholder_id).long()}

    model.register_forward_pre_hook(finds_token_types, with_kwargs=True)
    (batch,) = PackedLoader(config, model=model)
    assert batch.input_form.is_padded and "a sample with pictures" in batch.input_form.reason
    assert_as_alone(model, [batch], one_by_one(model, "qwen2_vl", batch.keys))


def test_a_model_that_cannot_take_the_pictures_is_refused(config_of):
    text_only = transformers.AutoModelForCausalLM.from_config(tiny_vlm("llava").config.text_config)
    cases = [
        (text_only, "does not look at them"),
        (tiny_vlm("llava", vision_feature_select_strategy="full"), "tokens do not match"),
        (tiny_vlm("llava", image_token_index=259), "placeholder id 258.*image_token_id 259"),
    ]
    for model, message in cases:
        with pytest.raises(ConfigError, match=message):
            PackedLoader(config_of("llava"), model=model)
    new = tiny_vlm("gemma3")
    new.model.multi_modal_projector.mm_input_projection_weight.data.zero_()  # as transformers starts it
    assert not PackedLoader(config_of("gemma3"), model=new).input_form.is_padded


def test_what_would_be_wrong_with_pictures_is_refused(config_of):
    batch = PackedLoader(config_of("gemma3")).peek()
    for taker in (block_mask, varlen_arguments):
        with pytest.raises(ConfigError, match="see each other"):
            taker(batch)
    assert (additive_mask(batch) == 0).triu(1).sum() == 6 * 6  # each picture has 4 placeholders
    with pytest.raises(ConfigError, match="Megatron's row would leave out"):
        megatron_inputs(batch)
    for packing, message in [
        ({"pad_token_id": 258}, "stands for pictures"),
    ]:
        with pytest.raises(ConfigError, match=message):
            PackedLoader(config_of("llava", packing=packing))


def test_flash_attention_is_named_where_it_may_be_what_refuses_the_pictures(config_of, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("no such mask")

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_stand_in", refuse)
    model = tiny_vlm("llava")
    model.model.vision_tower.config._attn_implementation_internal = "flash_stand_in"
    with pytest.raises(ConfigError, match=r'no such mask\)\. Flash attention.*attn_implementation="sdpa"'):
        PackedLoader(config_of("llava"), model=model)
