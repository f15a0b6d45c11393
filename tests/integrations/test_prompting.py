"""A saved model is prompted as it was trained."""

import copy

import pytest
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig, Qwen2VLImageProcessorPil

from examples.common import make_model
from streampack import PackedLoader, ShardWriter
from streampack.errors import ConfigError
from streampack.integrations.prompting import save_as_trained, tokenizer_as_trained
from streampack.integrations.sft_trainer import PackedSFTTrainer
from streampack.integrations.trainer import PackedTrainer
from tests.media.pictures.models import tiny_vlm
from tests.media.pictures.processors import encoded, noise, tiny_processor
from tests.models.test_tokenizer import OTHER_WORDS
from tests.support import make_config
from tests.tokenizers import CHATML
from tests.write.support import chat, trl_templates

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The conversations in")]

CHAT = chat("Hi there", "it is fine")
# It begins with white space that Jinja strips only at the start of a line.
TEMPLATE = "  {% if mood %}{{ mood.name }}{% endif %}" + CHATML


def write_chats(folder, tokenizer):
    (folder / "trained.jinja").write_text(TEMPLATE)
    options = {"chat_template": folder / "trained.jinja", "template_variables": {"mood": {"name": "it's\n"}}}
    with ShardWriter(folder / "chats", tokenizer, **options) as writer:
        writer.write(CHAT)
    return PackedLoader(make_config(folder / "chats", loader={"batch_size": 1}))


def assert_prompts_as_trained(folder, loader):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT["messages"])["input_ids"]
    assert ids == loader.peek().samples()["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("kind", "is_passed"), [(PackedTrainer, True), (PackedTrainer, False), (PackedSFTTrainer, True)]
)
def test_models_and_checkpoints_get_the_template_and_its_variables(
    make_trainer, tmp_path, build_tokenizer, kind, is_passed
):
    tokenizer = build_tokenizer("{{ messages[0].content }}")
    tokenizer.eos_token = "<s>"  # as in a base model, it is not the token that ends a turn
    tokenizer.save_pretrained(tmp_path / "stock")
    loader = write_chats(tmp_path, str(tmp_path / "stock"))
    options = {"train_dataset": loader, "processing_class": tokenizer if is_passed else None}
    model = make_model(512)
    model.generation_config.eos_token_id, model.config.name_or_path = 0, str(tmp_path / "stock")
    trainer = make_trainer(kind, model=model, options=options, max_steps=1, save_strategy="steps")
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for folder in ("checkpoint-1", "final"):
        assert_prompts_as_trained(tmp_path / folder, loader)
        assert GenerationConfig.from_pretrained(tmp_path / folder).eos_token_id == [0, 2]


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),  # not <|end|>, which also ends its reasoning
        ("glm4moe", ["<|user|>", "<|observation|>"]),  # not </tool_call>, which another call may follow
    ],
)
def test_a_base_model_stops_where_its_answers_ended(tmp_path, build_tokenizer, template, stops):
    specials = ["<|end|>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>", "</tool_call>"]
    tokenizer = build_tokenizer(None, specials=specials)
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(base := tmp_path / "base")
    path = trl_templates() / f"{template}.jinja"
    with ShardWriter(tmp_path / "chats", str(base), chat_template=path) as writer:
        writer.write(CHAT)
    loader, model = PackedLoader(make_config(tmp_path / "chats", 1024)), make_model(512, eos_token_id=0)
    save_as_trained(model, loader, tmp_path / "final")
    saved = GenerationConfig.from_pretrained(tmp_path / "final").eos_token_id
    assert tokenizer.convert_ids_to_tokens(saved) == ["<s>", *stops]
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == path.read_text()


def test_a_model_that_cannot_stop_is_saved_with_a_warning(tmp_path, build_tokenizer):
    template = CHATML.replace("<|im_end|>", "<|no_token|>")
    tokenizer = build_tokenizer({"default": template, "rag": "{{ raise_exception('No documents') }}"})
    with ShardWriter(tmp_path / "chats", tokenizer) as writer:
        writer.write(CHAT)
    loader = PackedLoader(make_config(tmp_path / "chats", 128))
    with pytest.warns(UserWarning, match="will not stop by itself"):
        save_as_trained(make_model(512), loader, tmp_path / "final", tokenizer)


def test_a_models_name_is_not_taken_for_the_model(tmp_path, build_tokenizer):
    with pytest.raises(ConfigError, match="model is a str"):
        write_chats(tmp_path, build_tokenizer()).set_model("a/name")


def test_a_loop_of_ones_own_gets_the_same_tokenizer(make_trainer, tmp_path, build_tokenizer):
    loader = write_chats(tmp_path, build_tokenizer())
    tokenizer = tokenizer_as_trained(loader, build_tokenizer())
    tokenizer_as_trained(loader, tokenizer).save_pretrained(tmp_path / "final")
    assert_prompts_as_trained(tmp_path / "final", loader)
    assert tokenizer.apply_chat_template(CHAT["messages"], tokenize=False, mood=None).startswith("<|im_start")
    with pytest.raises(ConfigError, match="mean other tokens"):
        tokenizer_as_trained(loader, build_tokenizer(words=OTHER_WORDS))
    with pytest.raises(ConfigError, match="not on this machine"):
        tokenizer_as_trained(loader)
    with pytest.warns(UserWarning, match="saved without its tokenizer"):
        make_trainer(options={"train_dataset": loader}).save_model()


@pytest.mark.parametrize("passed", ["processor", "tokenizer"])
def test_the_saved_processor_has_the_picture_settings(make_trainer, tmp_path, passed):
    processor, picture = copy.deepcopy(tiny_processor("idefics3")), noise(40, 60)
    processor.save_pretrained(tmp_path / "stock")
    options = {"processor": str(tmp_path / "stock"), "picture_settings": {"do_image_splitting": False}}
    with ShardWriter(tmp_path / "chats", **options) as writer:
        writer.write(chat("<image>What?", "Noise.") | {"images": [encoded(picture)]})
    loader = PackedLoader(make_config(tmp_path / "chats", 128))
    given = processor if passed == "processor" else processor.tokenizer
    options = {"train_dataset": loader, "processing_class": given}
    make_trainer(model=tiny_vlm("idefics3"), options=options).save_model(tmp_path / "final")

    def count(folder):
        saved = AutoProcessor.from_pretrained(tmp_path / folder)
        return saved(text="<image>", images=[picture])["input_ids"][0].count(saved.image_token_id)

    assert count("final") == (loader.peek().input_ids == processor.image_token_id).sum() < count("stock")


def test_the_picture_settings_are_saved_even_if_the_processor_cannot_be_loaded(make_trainer, tmp_path):
    options = {"processor": tiny_processor("qwen2_vl"), "picture_settings": {"max_pixels": 4 * 64}}
    with ShardWriter(tmp_path / "chats", **options) as writer:
        writer.write(chat("<image>What?", "Noise.") | {"images": [encoded(noise(40, 60))]})
    loader = PackedLoader(make_config(tmp_path / "chats", 128))
    with pytest.warns(UserWarning, match="not its whole processor"):
        make_trainer(options={"train_dataset": loader}).save_model(tmp_path / "final")
    saved = Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "final")
    patches = saved(noise(40, 60))["image_grid_thw"][0].tolist()
    assert patches == loader.peek().model_inputs()["image_grid_thw"][0].tolist() == [1, 2, 4]
