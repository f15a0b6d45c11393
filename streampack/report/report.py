"""A whole report: its parts, gathered."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from streampack.config.load import ConfigLike
from streampack.config.prepare import as_names
from streampack.errors import ConfigError
from streampack.plan.packs import Packs
from streampack.report.dataset import Dataset, describe_dataset
from streampack.report.epoch import Epoch, describe_epoch
from streampack.report.mix import MixSummary, summarise_mix
from streampack.report.notes import noting
from streampack.report.picking import pick_pieces, pieces_with_keys
from streampack.report.run import Run
from streampack.report.samples import ShownSample, find_tokenizer, read_samples
from streampack.report.step import Step, describe_step
from streampack.report.subject import Subject, open_subject
from streampack.report.surveys import Survey, Surveyor


@dataclasses.dataclass
class Report:
    subject: Subject
    notes: list[str]
    dataset: Dataset | None = None
    epoch: Epoch | None = None
    survey: Survey | None = None  # what the epoch's figures come from
    mix: MixSummary | None = None
    run: Run | None = None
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
        if packing.max_images_per_bin:
            settings["picture_cap"] = packing.max_images_per_bin
        parts = {
            "state": subject.checkpoint,
            "dataset": self.dataset,
            "epoch": self.epoch,
            "mix": self.mix,
            "run": self.run,
            "step": self.step,
        }
        return {
            "name": subject.name,
            "settings": settings if subject.width else None,
            **{name: part and dataclasses.asdict(part) for name, part in parts.items()},
            "samples": [dataclasses.asdict(sample, dict_factory=_without_bytes) for sample in self.samples],
            "notes": self.notes,
        }


def _without_bytes(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in pairs if not isinstance(value, bytes)}


def _add_overview(report: Report, epoch: int, thorough: bool) -> None:
    subject, stream = report.subject, report.subject.stream
    report.dataset = describe_dataset(subject)
    if stream is None:
        if not subject.width:
            report.notes.append("Add --width N, or name a config, to see steps, fill and what limits it.")
        return
    surveyor = Surveyor(stream, subject.start)
    report.survey = survey = surveyor.survey(epoch)
    report.epoch = describe_epoch(survey, subject.deal, thorough=thorough)
    if report.epoch.packs:
        report.mix = summarise_mix(stream, surveyor, subject.deal, survey.at_hand, report.epoch)
    report.run = surveyor.run(subject.deal)


def _first_sequences(subject: Subject, packs: Packs, count: int) -> np.ndarray:
    """Of a step's first pieces, each cut for the width of its own pack."""
    widths = None if packs.widths is None else np.repeat(packs.widths, np.diff(packs.offsets))[:count]
    return subject.table.sequences_of(packs.pieces[:count], widths).pieces


def _add_samples(report: Report, pieces: np.ndarray, tokenizer: str | None) -> None:
    decoder, notes = find_tokenizer(report.subject.catalog, tokenizer)
    report.samples = read_samples(report.subject, pieces, decoder)
    report.notes += notes if report.samples else ["There is no sample with tokens to show."]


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
    thorough: bool = True,
) -> Report:
    """`overview` asks for the dataset's and the epoch's figures. With a `step`, `show` shows its samples.

    Unless `thorough`, other packers are tried only where they could gain.
    """
    if keys and (step is not None or pick != "first"):
        raise ConfigError("--key chooses the samples by itself. Leave out --step and --pick.")
    if step is not None and pick != "first":
        raise ConfigError("--step shows its own samples, in their order. Leave out --pick.")
    if epoch is not None and epoch < subject.start.epoch:
        raise ConfigError(
            f"--epoch is {epoch}, but the state stands in epoch {subject.start.epoch}, and tells nothing of "
            "the way there. Name an earlier state, or leave --state out."
        )
    report = Report(subject, [f"A loader would not start. {problem}" for problem in subject.problems])
    if (overview or step is not None) and subject.refusal and subject.stream:
        assumed = subject.config.packing.overlong
        report.notes.append(f"A loader would not start. {subject.refusal} This report assumes {assumed!r}.")
    report.notes += subject.warnings
    with noting(report.notes):
        if step is not None:
            report.step, packs = describe_step(subject, step, epoch)
            epoch = report.step.epoch
            if show:
                _add_samples(report, _first_sequences(subject, packs, show), tokenizer)
        elif keys:
            _add_samples(report, pieces_with_keys(subject.table, keys), tokenizer)
        elif show:
            _add_samples(report, pick_pieces(subject.table, pick, show, subject.config.data.seed), tokenizer)
        if overview:
            _add_overview(report, subject.start.epoch if epoch is None else epoch, thorough)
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
        keys: Keys or sample ids of the samples to show, instead of `count` picked ones.
    """
    subject = open_subject(os.fspath(source) if isinstance(source, os.PathLike) else source)
    report = make_report(
        subject, overview=False, show=max(count, 0), pick=pick, keys=as_names(keys), tokenizer=tokenizer
    )
    for note in report.notes:
        warnings.warn(note, stacklevel=2)
    return report.samples
