"""What the examples for video and sound share: a model learns to answer one question about a clip."""

import argparse
import dataclasses
import random
import tempfile
from collections.abc import Callable

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import streampack

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"


def parse(argv, description, epochs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shuffle-clips", action="store_true")
    parser.add_argument("--epochs", type=int, default=epochs)
    return parser.parse_args(argv)


def make_tokenizer(special, words):
    words = ["<end>", *special, "?", "user", "assistant", *words]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.add_special_tokens(["<end>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=TEMPLATE)


def text_config(tokenizer):
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    return text | {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "bos_token_id": None,
        "eos_token_id": 0,
    }


def make_model(model_class, config):
    torch.manual_seed(0)
    model = model_class(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.1)  # the default suits wider models
    return model


@dataclasses.dataclass
class Quiz:
    tokenizer: PreTrainedTokenizerFast
    questions: list[str]
    answers: list[str]
    column: str
    make_clip: Callable[[str, random.Random], bytes]  # a file that has this answer

    def write(self, folder, count, shuffle_clips, **options):
        rng = random.Random(count)
        answers = rng.choices(self.answers, k=count)
        clips = [self.make_clip(answer, rng) for answer in answers]
        if shuffle_clips:
            rng.shuffle(clips)
        with streampack.ShardWriter(folder, **options) as writer:
            for answer, clip in zip(answers, clips, strict=True):
                question = rng.choice(self.questions)
                messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                writer.write({"messages": messages, self.column: [clip]})
        return {"data": {"sources": folder}, "packing": {"max_input_seq_length": 256}}

    @torch.no_grad()
    def accuracy(self, model, loader):
        right, answers = [], torch.tensor(self.tokenizer.convert_tokens_to_ids(self.answers))
        for batch in loader:
            guesses = model(**batch.model_inputs(labels=False)).logits.argmax(-1)
            targets = batch.for_model().labels.roll(-1, 1)
            right += (guesses == targets)[torch.isin(targets, answers.to(model.device))].tolist()
        return sum(right) / len(right)

    def run(self, model, make_processor, args, **options):
        """Train the model, and return its accuracy on new clips. The options are the writer's."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3, fused=True)
        with tempfile.TemporaryDirectory() as folder:
            options["processor"] = make_processor(f"{folder}/processor")
            train = self.write(f"{folder}/train", 160, args.shuffle_clips, **options)
            test = self.write(f"{folder}/test", 60, shuffle_clips=False, **options)
            with streampack.PackedLoader(train, device=device, model=model) as loader:
                for _ in range(args.epochs):
                    for batch in loader:
                        loss = streampack.backward(model, batch)
                        optimizer.step()
                        optimizer.zero_grad()
                        print(f"step {loader.stats.batches} loss {loss:.6f}", flush=True)
            share = self.accuracy(model, streampack.PackedLoader(test, device=device, model=model))
        print(f"It is right about {share:.0%} of new clips. Rows were {loader.stats.fill:.0%} full.")
        return share
