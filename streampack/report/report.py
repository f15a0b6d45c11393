"""A whole report: its parts, gathered."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from streampack.config.load import ConfigLike
from streampack.config.prepare import as_names
from streampack.errors import ConfigError
from streampack.plan.overlong import refuse_overlong
from streampack.report.dataset import Dataset, describe_dataset
from streampack.report.epoch import Epoch, describe_epoch
from streampack.report.picking import pick_pieces, pieces_with_keys
from streampack.report.samples import ShownSample, find_tokenizer, read_samples
from streampack.report.step import Step, describe_step
from streampack.report.subject import Subject, open_subject


@dataclasses.dataclass
class Report:
    subject: Subject
    notes: list[str]
    dataset: Dataset | None = None
    epoch: Epoch | None = None
    step: Step | None = None
    samples: list[ShownSample] = dataclasses.field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        subject, packing = self.subject, self.subject.config.packing
        settings = {
            "width": subject.width,
            "algorithm": packing.algorithm,
            "buffer_size": packing.packing_buffer_size,
            "cap": packing.max_sequences_per_bin,
            "multiple": packing.make_sequence_length_divisible_by,
            "overlong": subject.policy,
            "batch_size": subject.deal.batch_size,
            "world_size": subject.deal.world_size,
        }
        parts = {"dataset": self.dataset, "epoch": self.epoch, "step": self.step}
        return {
            "name": subject.name,
            "settings": settings if subject.width else None,
            **{name: part and dataclasses.asdict(part) for name, part in parts.items()},
            "samples": [dataclasses.asdict(sample) for sample in self.samples],
            "notes": self.notes,
        }


def _is_refused(subject: Subject) -> bool:
    """Whether there is an over-long sample, and no policy for it."""
    if subject.policy != "error" or subject.plan is None:
        return False
    table = subject.plan.pieces
    return any(next(table.each([shard])).overlong.samples for shard in table.altered_shards())


def make_report(
    subject: Subject,
    *,
    overview: bool = True,
    epoch: int | None = None,
    step: int | None = None,
    show: int = 0,
    pick: str = "first",
    keys: Sequence[str] = (),
    tokenizer: str | None = None,
) -> Report:
    """`overview` asks for the dataset's and the epoch's figures. With a `step`, `show` shows its samples."""
    report = Report(subject, [f"A loader would not start. {problem}" for problem in subject.problems])
    if (overview or step is not None) and _is_refused(subject):
        refusal = refuse_overlong(subject.config, "Some samples are")
        assumed = subject.config.packing.overlong
        report.notes.append(f"A loader would not start. {refusal} This report assumes {assumed!r}.")
    pieces = None
    if step is not None:
        report.step, pieces = describe_step(subject, step, epoch)
        epoch = report.step.epoch
    if keys and (step is not None or pick != "first"):
        raise ConfigError("--key chooses the samples by itself. Leave out --step and --pick.")
    if step is not None and pick != "first":
        raise ConfigError("--step shows its own samples, in their order. Leave out --pick.")
    if show or keys:
        decoder, notes = find_tokenizer(subject.catalog, tokenizer)
        if keys:
            pieces = pieces_with_keys(subject.catalog, keys)
        else:
            pieces = (
                pick_pieces(subject.catalog, pick, show, subject.config.data.seed)
                if pieces is None
                else pieces[:show]
            )
        if step is not None and subject.plan:
            pieces = subject.plan.pieces.sequences_of(pieces).pieces
        report.samples = read_samples(subject, pieces, decoder)
        report.notes += notes if report.samples else ["There is no sample with tokens to show."]
    if overview:
        report.dataset = describe_dataset(subject)
        if subject.plan:
            report.epoch = describe_epoch(subject.plan, subject.deal, report.dataset, epoch or 0)
        elif not subject.width:
            report.notes.append("Add --width N, or name a config, to see steps, fill and what limits it.")
    return report


def show_samples(
    source: ConfigLike,
    count: int = 3,
    *,
    pick: str = "first",
    keys: Iterable[str] = (),
    tokenizer: str | None = None,
) -> list[ShownSample]:
    """Samples as training gets them, decoded. Printing one shows its trained text in double brackets.

    Args:
        source: A config, or a folder of shards.
        pick: `first`, `longest`, or `random`, which follows `data.seed`.
        keys: The samples to show, instead of `count` picked ones.
    """
    subject = open_subject(os.fspath(source) if isinstance(source, os.PathLike) else source)
    report = make_report(
        subject, overview=False, show=max(count, 0), pick=pick, keys=as_names(keys), tokenizer=tokenizer
    )
    for note in report.notes:
        warnings.warn(note, stacklevel=2)
    return report.samples
