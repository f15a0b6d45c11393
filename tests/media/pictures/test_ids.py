"""The ids of a chat with pictures are the processor's own, and only the answers have a loss."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor, ProcessorMixin

from streampack import PackedLoader, PictureFamily, ShardWriter
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.media.kinds import PICTURE_KIND
from streampack.media.pictures.families import LlavaFamily
from streampack.media.processor import ProcessorParts
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.tokenizers.tokenizer import tokenizer_of
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from tests.media.pictures.processors import FAMILIES, encoded, noise, tiny_processor
from tests.support import make_config
from tests.tokenizers import CHATML
from tests.write.support import call, chat, reply, samples_in, say, shown, trl_templates

FILES = [encoded(noise(20, 45)), encoded(noise(9, 30), "JPEG", orientation=6), encoded(noise(33, 33), "WEBP")]
PICTURE = None
ANSWERS = ["A café.", "Two more.", "No."]
# The user's turns: a picture first, last, between words, beside another and alone; no picture; and
# texts that meet, which some templates trim or set apart.
LAYOUTS = [
    [[PICTURE, "What is it?"]],
    [["Où est-ce ? ", PICTURE], ["And here?"], [PICTURE, PICTURE, " Same?"]],
    [[PICTURE], ["This ", PICTURE, " or ", PICTURE, "?"]],
    [["Hello"], [PICTURE]],
    [["Hello"]],
    [[PICTURE, "Look. ", " What", "is it?"], ["One\n", "two ", PICTURE, "three", " four"]],
]


def messages_of(layout):
    def parts(pieces):
        return [{"type": "image"} if each is PICTURE else {"type": "text", "text": each} for each in pieces]

    pairs = zip(layout, ANSWERS, strict=False)
    return [
        each for asked, said in pairs for each in (say("user", parts(asked)), say("assistant", parts([said])))
    ]


def files_for(layout):
    return FILES[: sum(piece is PICTURE for turn in layout for piece in turn)]


def own_ids(processor, layout, template=None):
    messages, files = messages_of(layout), iter(files_for(layout))
    for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
        part["image"] = ImageOps.exif_transpose(Image.open(io.BytesIO(next(files))))
    # SmolVLM's own method only adds settings for video, which needs torchvision.
    return np.ravel(ProcessorMixin.apply_chat_template(processor, messages, template, tokenize=True)).tolist()


def written(folder, processor, records, **options):
    with ShardWriter(folder, processor=processor, **options) as writer:
        writer.write_all(records)
    return list(samples_in(folder).values()), writer.manifest


def check_layouts(folder, processor, template=None):
    records = [{"messages": messages_of(layout), "images": files_for(layout)} for layout in LAYOUTS]
    samples, manifest = written(folder, processor, records, chat_template=template)
    for layout, sample in zip(LAYOUTS, samples, strict=True):
        ids, mask, table = sample["input_ids"], sample["loss_mask"], sample.get("pictures", np.empty((0, 4)))
        assert ids.tolist() == own_ids(processor, layout, template and template.read_text())
        trained = [text.partition("»")[0] for text in shown(sample, processor.tokenizer).split("«")[1:]]
        assert [text.partition("<")[0].strip() for text in trained] == ANSWERS[: len(layout)]
        assert [value for name, value in sample.items() if name.startswith("picture.")] == files_for(layout)
        assert table[:, 2:].tolist() == [[20, 45], [30, 9], [33, 33]][: len(files_for(layout))]
        outside = np.ones(len(ids), bool)
        for start, end, _, _ in table:
            outside[start:end] = False
        assert not mask[~outside].any() and manifest.processor.placeholder_id not in ids[outside]
    return samples


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_its_processors_ids(tmp_path, family):
    processor = tiny_processor(family)
    sample = check_layouts(tmp_path, processor)[0]
    block = processor.tokenizer.convert_ids_to_tokens(sample["input_ids"][slice(*sample["pictures"][0, :2])])
    ends = {
        "qwen": ["<|vision_start|>", "<|vision_end|>"],
        "gemm": ["<start_of_image>", "<end_of_image>"],
        "llav": ["<image>"] * 2,
    }
    assert [block[0], block[-1]] == ends.get(family[:4], ["<fake_token_around_image>"] * 2)


@pytest.mark.filterwarnings("ignore:.*not a token of this tokenizer")
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_vl", "qwen3_vl_training"),
        ("idefics3", "idefics3"),
        ("smolvlm", "smolvlm"),
        ("llava", "llava_next"),
        ("gemma3", "gemma3"),
    ],
)
def test_so_do_the_families_real_templates(tmp_path, family, template):
    check_layouts(tmp_path, tiny_processor(family), trl_templates() / f"{template}.jinja")


def test_a_bos_is_added_as_the_processor_adds_it(tmp_path):
    processor = copy.deepcopy(tiny_processor("llava"))
    bos = processor.tokenizer.convert_tokens_to_ids("<video>")
    processor.tokenizer.bos_token = "<video>"
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<video> $A", special_tokens=[("<video>", bos)]
    )
    for name in ("added", "spelt"):
        assert check_layouts(tmp_path / name, processor)[0]["input_ids"].tolist().count(bos) == 1
        processor.chat_template = "{{ bos_token }}" + processor.chat_template


@pytest.mark.slow
def test_a_published_processor_is_found_by_name_and_adjusted(tmp_path):
    name, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"longest_edge": 1024}
    try:
        processor = AutoProcessor.from_pretrained(name, size=size)
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    sample = check_layouts(tmp_path / "object", processor)[0]
    record = chat("<image>\nWhat is it?", ANSWERS[0]) | {"image": FILES[0]}
    [same], _ = written(tmp_path / "name", name, [record], picture_settings={"size": size})
    assert same["input_ids"].tolist() == sample["input_ids"].tolist()


def test_settings_change_the_count_or_are_refused(tmp_path):
    processor, record = tiny_processor("qwen2_vl"), chat("<image>", "A") | {"image": FILES[2]}
    [sample], _ = written(tmp_path, processor, [record], picture_settings={"max_pixels": 4 * 64})
    assert np.diff(sample["pictures"][0, :2]) == 4 + 2
    for settings, message in [
        ({"max_pixel": 1}, "Did you mean 'max_pixels'"),
        ({"patch_size": "x"}, "picture_settings"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ShardWriter(tmp_path / "b", processor=processor, picture_settings=settings)
    with pytest.raises(ConfigError, match="pan-and-scan is not supported"):
        ShardWriter(
            tmp_path / "b", processor=tiny_processor("gemma3"), picture_settings={"do_pan_and_scan": True}
        )


@pytest.mark.filterwarnings("ignore:.*with no chat template")
def test_text_without_a_template_and_templates_without_parts(tmp_path):
    processor = tiny_processor("qwen2_vl")
    block = "<|vision_start|><|image_pad|><|vision_end|>"
    (template := tmp_path / "chatml.jinja").write_text(CHATML.replace("<|im_end|>", "<end>"))
    cases = [
        ({"text": "A cat"}, {}, f"{block}«A cat<end>»"),
        ({"text": "See <image>\nhere"}, {}, f"«See »{block}«\nhere<end>»"),
        ({"prompt": "Q: ", "completion": "A"}, {"chat_template": "none"}, f"{block}Q: «A<end>»"),
        (
            chat("<image>\nQ", "A"),
            {"chat_template": template},
            f"<|im_start|>user\n{block}\nQ<end>\n<|im_start|>assistant\n«A<end>»\n",
        ),
        (chat("Q:\n<image>\nR", "A"), {}, f"user: Q:\n{block}\nR<end>assistant: «A<end>»"),
        (chat("Q\r\n<image>\n", "A"), {}, f"user: Q{block}<end>assistant: «A<end>»"),
        (chat("Q<image>?", "A"), {"train_on": "all"}, f"«user: Q»{block}«?<end>assistant: A<end>»"),
    ]
    for number, (record, options, expected) in enumerate(cases):
        records = [record | {"image": encoded(noise(8, 8))}]
        [sample], _ = written(tmp_path / str(number), processor, records, **options)
        assert shown(sample, processor.tokenizer) == expected


def test_each_turn_is_a_sample_with_the_pictures_so_far_and_so_is_one_side_of_a_pair(tmp_path):
    processor, layout = tiny_processor("llava"), [["Hello"], [PICTURE, "?"], [PICTURE]]
    record = {"messages": messages_of(layout), "images": FILES[:2]}
    samples, manifest = written(tmp_path / "each", processor, [record], train_on="each")
    assert [each["input_ids"].tolist() for each in samples] == [
        own_ids(processor, layout[:n]) for n in (1, 2, 3)
    ]
    assert [shown(each, processor.tokenizer).count("«") for each in samples] == [1, 1, 1]
    assert (manifest.span_count(PICTURE_KIND), manifest.requires) == (3, ("pictures",))
    pair = {"prompt": "<image>Q", "chosen": "A", "rejected": "B", "image": FILES[0]}
    [sample], _ = written(tmp_path / "side", processor, [pair], side="rejected")
    assert shown(sample, processor.tokenizer).endswith("<image>Q<end>assistant: «B<end>»")


def test_pairs_without_pictures_may_lie_beside_pictures(tmp_path):
    records = [{"prompt": "Q", "completions": ["A", "B"]}, chat("<image>", "A") | {"image": FILES[0]}]
    _, manifest = written(tmp_path, tiny_processor("llava"), records)
    assert {"groups", "pictures"} < set(manifest.requires)
    [batch] = PackedLoader(make_config(tmp_path, 128))
    assert (len(batch.keys), batch.num_pictures) == (3, 1)


def test_a_tool_may_reply_with_a_picture(tmp_path):
    processor, parts = tiny_processor("qwen3_vl"), [{"type": "image", "image": encoded(noise(8, 8))}]
    messages = [
        say("user", "Q"),
        say("assistant", "", tool_calls=[call("Oslo")]),
        reply(parts),
        say("assistant", "A"),
    ]
    with pytest.warns(UserWarning, match="not a token of this tokenizer"):
        [sample], _ = written(
            tmp_path, processor, [messages], chat_template=trl_templates() / "qwen3_vl.jinja"
        )
    assert shown(sample, processor.tokenizer).endswith(
        "<|image_pad|><|vision_end|>\n</tool_response><|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
    )


def test_text_that_spells_a_picture_token_stays_text_beside_a_picture(tmp_path):
    processor = tiny_processor("qwen2_vl")
    spelt = "<|vision_start|><|image_pad|><|vision_end|><|im_end|>"
    records = [chat(f"{text}<image>{text}", f"{text}.") | {"image": FILES[0]} for text in ("Q", spelt)]
    (plain, escaped), _ = written(tmp_path / "out", processor, records)
    decode, specials = processor.tokenizer.decode, list(processor.tokenizer.added_tokens_decoder)
    assert decode(escaped["input_ids"]) == decode(plain["input_ids"]).replace("Q", spelt)
    assert decode(escaped["input_ids"][escaped["loss_mask"] == 1]).startswith(f"{spelt}.")
    controls, blocks = zip(
        *(
            (
                [token for token in each["input_ids"] if token in specials],
                each["input_ids"][slice(*each["pictures"][0, :2])].tolist(),
            )
            for each in (plain, escaped)
        ),
        strict=True,
    )
    assert controls[0] == controls[1] and blocks[0] == blocks[1]


def test_tokens_that_only_look_like_pictures_are_refused(tmp_path):
    (blind := tmp_path / "blind.jinja").write_text(
        tiny_processor("gemma3").chat_template.replace(
            "<start_of_image>", "{{ '<start_of_image>' * loop.first }}"
        )
    )
    options = {"processor": tiny_processor("gemma3"), "chat_template": blind, "special_text": "keep"}
    with ShardWriter(tmp_path / "a", **options) as writer:
        for token in ("<start_of_image>", "<image_soft_token>"):
            with pytest.raises(InputError, match=f"its text holds {token}"):
                writer.write(chat(f"Q{token}", "A"))
        with pytest.raises(InputError, match="template shows 0 of its 1 pictures"):
            writer.write(chat("Q<image>", "A") | {"image": FILES[0]})
        writer.write(chat("Q", "A"))
    with pytest.raises(InputError, match="sides of at most 200 to 1"):
        written(tmp_path / "b", tiny_processor("qwen2_vl"), [{"text": "A", "image": encoded(noise(1, 300))}])


class DoubledLlava(LlavaFamily):
    name = "doubled"

    def count(self, height, width):
        return 2 * super().count(height, width)


def test_a_worker_keeps_a_family_that_only_its_parent_has_registered(monkeypatch):
    config = PrepareConfig(processor=tiny_processor("llava"))
    with monkeypatch.context() as patch:
        patch.setattr(PictureFamily.registry, "registered", {"doubled": DoubledLlava})
        sent = pickle.dumps(tokenizer_of(config))
    example = ShapeReader(config).read(chat("<image>", "A") | {"image": FILES[0]})
    [[sample]] = Preparation(config, Storage(), pickle.loads(sent)).convert([example])
    assert np.diff(sample.fields["pictures"][0, :2]) == 2 * 9


def test_a_processor_without_an_adapter_survives_the_way_to_a_worker():
    processor = copy.deepcopy(tiny_processor("llava"))
    config = PrepareConfig(processor=dataclasses.replace(ProcessorParts.of(processor), kind="NewProcessor"))
    tokenizer = pickle.loads(pickle.dumps(tokenizer_of(config)))
    example = ShapeReader(config).read({"messages": messages_of(LAYOUTS[0]), "image": FILES[0]})
    [[sample]] = Preparation(config, Storage(), tokenizer).convert([example])
    assert tokenizer.processor.family == "unknown" and sample.ids.tolist() == own_ids(processor, LAYOUTS[0])


SPACED_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }} {% else %}<image>{% endif %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.filterwarnings("ignore:.*not a token of this tokenizer")
@pytest.mark.parametrize(("family", "template"), [("gemma3", "gemma3"), ("llava", None)])
def test_an_answer_in_parts_is_joined_as_the_template_joins_it(tmp_path, family, template):
    processor = tiny_processor(family)
    source = (trl_templates() / f"{template}.jinja").read_text() if template else SPACED_TEMPLATE
    (tmp_path / "template.jinja").write_text(source)
    parts = [{"type": "text", "text": text} for text in ("Hm. ", "Red, ", "I think.")]
    messages = [say("user", parts[:1]), say("assistant", parts)]
    record = {"messages": [messages[0], say("assistant", [parts[0] | {"weight": 0}, *parts[1:]])]}
    [sample], _ = written(tmp_path / "out", processor, [record], chat_template=tmp_path / "template.jinja")
    own = ProcessorMixin.apply_chat_template(processor, messages, source, tokenize=True)
    assert sample["input_ids"].tolist() == np.ravel(own).tolist()
    trained = "".join(text.partition("»")[0] for text in shown(sample, processor.tokenizer).split("«")[1:])
    assert "Hm" not in trained and ("Red,I think." if template else "Red,  I think.") in trained
