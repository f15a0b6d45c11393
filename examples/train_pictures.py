"""Draw coloured shapes, write them as chats, and train a small vision-language model to name the colour.

python examples/train_pictures.py
python examples/train_pictures.py --shuffle-pictures    # with the pictures of other chats, it cannot learn
"""

import argparse
import io
import random
import tempfile

import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

import streampack

PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ["red", "green", "blue", "yellow"]
QUESTIONS = ["Colour?", "What colour is it?", "Name the colour of this shape."]
TILE, PATCH = 32, 8  # pixels; the real model has 512 and 16


def draw(colour, rng):
    image = Image.new("RGB", (rng.randint(40, 80), rng.randint(40, 80)), "gray")
    left, top, side = rng.randint(0, 12), rng.randint(0, 12), rng.randint(22, 28)
    pen = ImageDraw.Draw(image)
    rng.choice([pen.ellipse, pen.rectangle])((left, top, left + side, top + side), fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shapes(folder, processor, count, shuffle_pictures):
    rng = random.Random(count)
    colours = rng.choices(COLOURS, k=count)
    images = [draw(colour, rng) for colour in colours]
    if shuffle_pictures:
        rng.shuffle(images)
    with streampack.ShardWriter(folder, processor=processor) as writer:
        for colour, image in zip(colours, images, strict=True):
            question = [{"type": "image"}, {"type": "text", "text": rng.choice(QUESTIONS)}]
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": colour}]
            writer.write({"messages": messages, "images": [image]})
    return {"data": {"sources": folder}, "packing": {"max_input_seq_length": 256}}


def make_model(processor):
    """Put `AutoModelForImageTextToText.from_pretrained` here."""
    torch.manual_seed(0)
    layers = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    layers["initializer_range"] = 0.1  # the default suits wider models
    config = Idefics3Config(
        text_config=layers | {"vocab_size": len(processor.tokenizer)},
        vision_config=layers | {"image_size": TILE, "patch_size": PATCH},
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        scale_factor=2,
        tie_word_embeddings=False,
    )
    return Idefics3ForConditionalGeneration(config)


def predict(model, batch):
    """Logits and targets of the answers' tokens. Those of all slots would take most of this model's time."""
    hidden = model.model(**batch.model_inputs(labels=False)).last_hidden_state
    targets = batch.for_model().labels.roll(-1, 1)
    return model.lm_head(hidden[targets != -100]), targets[targets != -100]


@torch.no_grad()
def accuracy(model, loader, colour_ids):
    right = []
    for batch in loader:
        logits, targets = predict(model, batch)
        right += (logits.argmax(1) == targets)[torch.isin(targets, colour_ids)].tolist()
    return sum(right) / len(right)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffle-pictures", action="store_true")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(PROCESSOR, image_seq_len=(TILE // PATCH // 2) ** 2)
    processor.image_processor.size = {"longest_edge": TILE}
    processor.image_processor.max_image_size = {"longest_edge": TILE}
    model = make_model(processor).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, fused=True)

    with tempfile.TemporaryDirectory() as folder:
        train = write_shapes(f"{folder}/train", processor, 400, args.shuffle_pictures)
        test = write_shapes(f"{folder}/test", processor, 100, shuffle_pictures=False)
        with streampack.PackedLoader(train, device=device, model=model) as loader:
            for _ in range(args.epochs):
                for batch in loader:
                    loss = torch.nn.functional.cross_entropy(*predict(model, batch))
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    print(f"step {loader.stats.batches} loss {loss:.6f}", flush=True)
        colour_ids = torch.tensor(
            [processor.tokenizer.encode(f" {each}")[0] for each in COLOURS], device=device
        )
        share = accuracy(model, streampack.PackedLoader(test, device=device, model=model), colour_ids)
    print(f"It names the colour of {share:.0%} of new pictures. Rows were {loader.stats.fill:.0%} full.")
    return share


if __name__ == "__main__":
    main()
