"""torchtitan and Megatron-LM on two CPU ranks.

`make frameworks` installs them into a folder of their own, which only these ranks see: torchtitan would
downgrade `datasets`, and other libraries behave differently once they find Megatron or TensorBoard.
"""

import contextlib
import importlib
import re
import sys
from pathlib import Path

import torch.distributed as dist
import torch.nn.functional as F

from streampack import ShardWriter
from tests.formats.tokens.writers import write_megatron
from tests.support import random_lengths, write_lengths

INSTALLED = Path(sys.prefix, "frameworks")
_DOCS = Path(__file__).parents[2] / "docs"
PAGES = (_DOCS / "pre-training.md").read_text() + (_DOCS / "long-context.md").read_text()


def run_case(module, name, data):
    """Calls a function of a module beside this one, which only a rank can import."""
    if str(INSTALLED) not in sys.path:
        sys.path.append(str(INSTALLED))
    with contextlib.chdir(data):
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)()


def block_on_page(mark):
    return re.search(rf"<!-- {mark} -->\n```\w+\n(.*?)```", PAGES, re.DOTALL)[1]


def code_on_page(reason, **sizes):
    """Runs the manual's block that is marked with this reason, with other values in its line of constants."""
    code = block_on_page(f"not run: {reason}")
    code = re.sub(
        r"(?m)^([A-Z_, ]+) = .*",
        lambda line: f"{line[1]} = " + repr([sizes[name] for name in line[1].split(", ")]),
        code,
    )
    exec(code, namespace := {"__name__": "manual"})
    return namespace


def write_inputs(folder):
    """The manual's config and corpus, and small sources of other kinds."""
    from tokenizers import Tokenizer, models

    (folder / "tokenizer").mkdir()
    words = models.WordLevel({f"w{number}": number for number in range(256)}, "w1")
    Tokenizer(words).save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "pretrain.yaml").write_text(block_on_page("file: pretrain.yaml"))
    write_megatron(folder, [range(first, first + 50) for first in range(0, 600, 50)], name="few")
    write_lengths(folder / "masked", random_lengths(25))
    with ShardWriter(folder / "bytes", tokenizer="bytes") as writer:
        writer.write({"text": "Some words. " * 20})
    for first, name in enumerate(("web", "code"), 1):
        documents = [
            [first + (number * at) % 240 for at in range(2 + number % 47 * 3)] for number in range(900)
        ]
        write_megatron(folder / "corpus", documents, name=f"{name}_text_document")


def sequences_of(batch):
    """Each sample's tokens, and their shifted targets."""
    real = batch.sequences.real()
    for start, length in zip(real.start, real.length, strict=True):
        ids, labels = (each.flatten()[start : start + length] for each in (batch.input_ids, batch.labels))
        yield ids, F.pad(labels[1:], (0, 1), value=-100)


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
