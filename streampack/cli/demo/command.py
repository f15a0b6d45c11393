"""`streampack demo`: from text to a falling loss, with no download and no GPU."""

import contextlib
import shlex
import tempfile
from typing import Annotated

from typer import Option

from streampack.base.console import say
from streampack.errors import ConfigError
from streampack.storage.urls import redact

_PRINTED_STEPS = 8


def demo(
    out: Annotated[
        str | None, Option(metavar="DIR", help="Keep the shards here, in place of an earlier demo's.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", min=0, help="Training steps; 0 only writes the shards.")] = 40,
) -> None:
    """Write shards from Python's docstrings and train a tiny model on them."""
    if not out and (not steps or out is not None):
        raise ConfigError("Name a folder to keep the shards in, as in --out shards/demo.")
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="streampack-") as folder:
        _write(folder, redact(out) if out else "a temporary folder")
        if steps:
            _train(folder, steps)
    if out:
        say(f"Next: streampack inspect {shlex.quote(redact(out))} --width 1024")
    else:
        say("Next: streampack demo --out shards/demo --steps 0, then streampack inspect shards/demo")


def _write(folder: str, shown: str) -> None:
    say("Turning Python's docstrings into conversations.")
    from streampack.cli.demo.dataset import write_demo_dataset

    manifest = write_demo_dataset(folder)
    say(f"  {manifest.samples:,} samples in {len(manifest.shards):,} shards, in {shown}")
    say(f"  {manifest.tokens:,} tokens, with loss on the {manifest.loss_tokens:,} of the answers")


def _train(folder: str, steps: int) -> None:
    say("Loading torch.")
    from streampack.cli.demo.dataset import WIDTH
    from streampack.cli.demo.train import open_loader, train

    done = []
    with open_loader(folder) as loader:
        say(f"Training a tiny transformer on one core, on packs of {WIDTH:,} tokens cut into micro-batches.")
        for number, step in enumerate(train(loader, steps), 1):
            done.append(step)
            if number in (1, steps) or number % max(steps // _PRINTED_STEPS, 1) == 0:
                say(f"  step {number:>{len(str(steps))}}  loss {step.loss:.3f}")
        stats = loader.stats
    timed = done[1:] or done  # the first step also starts the loader
    rate = sum(step.tokens for step in timed) / sum(step.seconds for step in timed)
    unpacked = stats.tokens / (stats.samples * WIDTH)
    say(f"fill   {stats.fill:.1%} packed; one sample a row would fill {unpacked:.1%}")
    say(f"speed  {rate:,.0f} tokens a second through the model")
    say(f"loss   {done[0].loss:.3f} -> {done[-1].loss:.3f}")
