"""Film a moving square, write the clips as chats, and train a small Qwen2-VL to say which way it moves.

python examples/train_video.py
python examples/train_video.py --shuffle-clips    # with the clips of other chats, it cannot learn
"""

import argparse
import io
import json
import random
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2VLConfig, Qwen2VLForConditionalGeneration

import streampack

WAYS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
QUESTIONS = ["which way", "which way does it move", "does it move"]
SIDE, PATCH, FRAMES = 16, 8, 6  # the real model has patches of 14 pixels
SPECIAL = ["<end>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
WORDS = [*SPECIAL, "?", "user", "assistant", *WAYS, *QUESTIONS[1].split()]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"


def film(way, rng):
    """An MP4 file of a square that sets out from near the middle."""
    picture = np.zeros((SIDE, SIDE, 3), np.uint8)
    picture[6:10, 6:10] = [rng.randint(128, 255) for _ in range(3)]
    start = np.array([rng.randint(-1, 1), rng.randint(-1, 1)])
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", 4, height=SIDE, width=SIDE, thread_count=1)
        for number in range(FRAMES):
            frame = np.roll(picture, start + number * np.array(WAYS[way]), (0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def save_processor(folder):
    """The files that a checkpoint has, for a few words. Name "Qwen/Qwen2-VL-2B-Instruct" in their place."""
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    settings = {"processor_class": "Qwen2VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    settings |= {"patch_size": PATCH, "min_pixels": SIDE**2, "max_pixels": SIDE**2}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def write_clips(folder, processor, count, shuffle_clips):
    rng = random.Random(count)
    ways = rng.choices(list(WAYS), k=count)
    clips = [film(way, rng) for way in ways]
    if shuffle_clips:
        rng.shuffle(clips)
    with streampack.ShardWriter(folder, processor=processor, video_settings={"num_frames": 4}) as writer:
        for way, clip in zip(ways, clips, strict=True):
            question = f"<video>{rng.choice(QUESTIONS)}"
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": way}]
            writer.write({"messages": messages, "videos": [clip]})
    return {"data": {"sources": folder}, "packing": {"max_input_seq_length": 256}}


def make_model():
    """Put `AutoModelForImageTextToText.from_pretrained` here."""
    torch.manual_seed(0)
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": len(WORDS)}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": None, "eos_token_id": 0}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 0, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": PATCH},
        image_token_id=WORDS.index("<|image_pad|>"),
        video_token_id=WORDS.index("<|video_pad|>"),
    )
    model = Qwen2VLForConditionalGeneration(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.1)  # the default suits wider models
    return model


@torch.no_grad()
def accuracy(model, loader):
    right, ways = [], torch.tensor(list(map(WORDS.index, WAYS)), device=model.device)
    for batch in loader:
        guesses = model(**batch.model_inputs(labels=False)).logits.argmax(-1)
        targets = batch.for_model().labels.roll(-1, 1)
        right += (guesses == targets)[torch.isin(targets, ways)].tolist()
    return sum(right) / len(right)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffle-clips", action="store_true")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    with tempfile.TemporaryDirectory() as folder:
        processor = save_processor(f"{folder}/processor")
        train = write_clips(f"{folder}/train", processor, 160, args.shuffle_clips)
        test = write_clips(f"{folder}/test", processor, 60, shuffle_clips=False)
        with streampack.PackedLoader(train, device=device, model=model) as loader:
            for _ in range(args.epochs):
                for batch in loader:
                    loss = streampack.backward(model, batch)
                    optimizer.step()
                    optimizer.zero_grad()
                    print(f"step {loader.stats.batches} loss {loss:.6f}", flush=True)
        share = accuracy(model, streampack.PackedLoader(test, device=device, model=model))
    print(f"It names the way of {share:.0%} of new clips. Rows were {loader.stats.fill:.0%} full.")
    return share


if __name__ == "__main__":
    main()
