"""Real processors of every family, built offline around a tokenizer of bytes, and pictures to give them."""

import functools
import io
from unittest import mock

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", "llava", "gemma3")
TOKENS = [
    *("<pad>", "<end>", "<image>", "<video>", "<fake_token_around_image>", "<global-img>"),
    *("<end_of_utterance>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
VOCAB_SIZE = 256 + len(TOKENS)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def marker(family):
    """What the family's chat template writes for a picture."""
    if family.startswith("qwen"):
        return "<|vision_start|><|image_pad|><|vision_end|>"
    return "<start_of_image>" if family == "gemma3" else "<image>"


def byte_tokenizer(**named):
    vocabulary = {char: number for number, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.add_special_tokens(TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>", extra_special_tokens=named
    )


def without_video(kind, *parts, **settings):
    """The real class, less the video processor that needs torchvision."""
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return kind(*parts, None, **settings)


@functools.cache
def tiny_processor(family):
    template = {"chat_template": TEMPLATE.replace("MARKER", marker(family))}
    if family.startswith("qwen"):
        kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=12 * 64)
        return without_video(getattr(transformers, f"{kind}Processor"), images, byte_tokenizer(), **template)
    tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(**tiles)
        return transformers.Idefics3Processor(images, byte_tokenizer(), image_seq_len=4, **template)
    if family == "smolvlm":
        images = transformers.SmolVLMImageProcessorPil(**tiles)
        return without_video(
            transformers.SmolVLMProcessor, images, byte_tokenizer(), image_seq_len=4, **template
        )
    if family == "gemma3":
        tokenizer = byte_tokenizer(
            boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
        )
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, **template)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=12)
    return transformers.LlavaProcessor(
        images, byte_tokenizer(), 4, "default", num_additional_image_tokens=1, **template
    )


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", orientation=None):
    options, file = {}, io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file, format, **options)
    return file.getvalue()
