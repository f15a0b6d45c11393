"""A whole report, gathered from its parts, and `show_samples`. The parts' fields are the keys of `--json`."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from streampack.config.load import ConfigLike
from streampack.config.prepare import as_names
from streampack.errors import ConfigError, warn
from streampack.media.kinds import span_caps
from streampack.plan.packs import Packs
from streampack.plan.step_sizes import StepCounter
from streampack.report.dataset import Dataset, describe_dataset
from streampack.report.epoch import Epoch, Excerpt, describe_epoch
from streampack.report.run import Run, describe_run
from streampack.report.samples import ShownSample, find_tokenizer, pick_pieces, pieces_with_keys, read_samples
from streampack.report.sampling import SegmentSampler
from streampack.report.step import MixSummary, Step, describe_step, summarise_mix
from streampack.report.target import Target, open_target, require_totals, warnings_as_notes
from streampack.report.waiting import Waiting, forecast_waiting


@dataclasses.dataclass
class Report:
    target: Target
    notes: list[str]
    dataset: Dataset | None = None
    epoch: Epoch | None = None
    excerpt: Excerpt | None = None
    mix: MixSummary | None = None
    waiting: Waiting | None = None
    run: Run | None = None
    step: Step | None = None
    samples: list[ShownSample] = dataclasses.field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        target, packing = self.target, self.target.config.packing
        settings = {
            "width": target.width,
            "algorithm": packing.algorithm,
            "buffer_size": packing.packing_buffer_size,
            "cap": packing.max_sequences_per_bin,
            "multiple": packing.make_sequence_length_divisible_by,
            "overlong": target.overlong_policy,
            "batch_size": target.layout.batch_size,
            "world_size": target.layout.world_size,
        }
        settings |= {f"{cap.noun}_cap": most for cap, most in span_caps(packing).items()}
        parts = {
            "state": target.checkpoint,
            "dataset": self.dataset,
            "epoch": self.epoch,
            "mix": self.mix,
            "waiting": self.waiting,
            "run": self.run,
            "step": self.step,
        }
        return {
            "name": target.name,
            "settings": settings if target.width else None,
            **{
                name: part and dataclasses.asdict(part, dict_factory=_json_object)
                for name, part in parts.items()
            },
            "samples": [dataclasses.asdict(sample, dict_factory=_json_object) for sample in self.samples],
            "notes": self.notes,
        }


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Gives the fields about media the names that their kinds have for them, and leaves out payloads."""
    keys: dict[str, Any] = {}
    for name, value in pairs:
        if name == "media":
            for plural, totals in value.items():
                keys[plural] = totals and {plural: totals.pop("count"), **totals}
        elif name == "named_size":
            keys |= value
        elif name not in ("media_kind", "payload"):
            keys[name] = value
    return keys


def _add_overview(report: Report, epoch: int, thorough: bool) -> None:
    target, stream = report.target, report.target.stream
    report.dataset = describe_dataset(target)
    if stream is None:
        if not target.width:
            report.notes.append("Add --width N, or name a config, to see steps, fill and what limits it.")
        return
    sampler = SegmentSampler(stream.planner)
    report.epoch, report.excerpt = describe_epoch(
        stream, target.layout, sampler, target.start, epoch, thorough
    )
    if report.epoch.packs:
        report.mix = summarise_mix(stream, target.layout, report.excerpt.start, report.epoch)
        layout = StepCounter.of(stream, target.layout).first_run(report.excerpt.start, 1).layout
        report.waiting = None if target.problems else forecast_waiting(stream, layout, report.excerpt.start)
    report.run = describe_run(stream, target.layout, sampler, target.start)


def _first_sequences(target: Target, packs: Packs, count: int) -> np.ndarray:
    """Returns the sequences of a step's first pieces, each cut for the width of its own pack."""
    widths = None if packs.widths is None else np.repeat(packs.widths, np.diff(packs.offsets))[:count]
    return target.table.sequences_of(packs.pieces[:count], widths).pieces


def _add_samples(report: Report, target: Target, pieces: np.ndarray, tokenizer: str | None) -> None:
    decoder, notes = find_tokenizer(target.catalog, tokenizer)
    report.samples = read_samples(target, pieces, decoder)
    report.notes += notes if report.samples else ["There is no sample with tokens to show."]


def make_report(
    target: Target,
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
    if epoch is not None and epoch < target.start.epoch:
        raise ConfigError(
            f"--epoch is {epoch}, but the state stands in epoch {target.start.epoch}, and its figures "
            "count from there. For an earlier step, give --step alone."
        )
    if overview:
        require_totals(target.catalog, "The overview")
    report = Report(target, [f"A loader would not start. {problem}" for problem in target.problems])
    if (overview or step is not None) and target.overlong_refusal and target.stream:
        assumption = f"This report assumes {target.config.packing.overlong!r}."
        report.notes.append(f"A loader would not start. {target.overlong_refusal} {assumption}")
    report.notes += target.warnings
    with warnings_as_notes(report.notes):
        if step is not None:
            report.step, packs, then = describe_step(target, step, epoch)
            epoch = max(report.step.epoch, target.start.epoch)
            if show:
                _add_samples(report, then, _first_sequences(then, packs, show), tokenizer)
        elif keys:
            _add_samples(report, target, pieces_with_keys(target.table, keys), tokenizer)
        elif show:
            _add_samples(
                report, target, pick_pieces(target.table, pick, show, target.config.data.seed), tokenizer
            )
        if overview:
            _add_overview(report, target.start.epoch if epoch is None else epoch, thorough)
    return report


def show_samples(
    source: ConfigLike,
    count: int = 3,
    *,
    pick: str = "first",
    keys: Iterable[str] = (),
    tokenizer: str | None = None,
) -> list[ShownSample]:
    """Returns samples as training gets them, decoded. Printing one shows its trained text in double brackets.

    Args:
        source: A config, or a folder of shards.
        pick: `first`, `longest`, or `random`, which follows `data.seed`.
        keys: Keys or sample ids of the samples to show, instead of `count` picked ones.
    """
    target = open_target(os.fspath(source) if isinstance(source, os.PathLike) else source)
    report = make_report(
        target, overview=False, show=max(count, 0), pick=pick, keys=as_names(keys), tokenizer=tokenizer
    )
    for note in report.notes:
        warn(note, stacklevel=2)
    return report.samples
