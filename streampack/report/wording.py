"""A report's figures as the sentences that the terminal and the page share."""

from collections.abc import Iterator

from streampack.report.dataset import Dataset
from streampack.report.epoch import Epoch
from streampack.report.mix import MixSummary
from streampack.report.resuming import Checkpoint
from streampack.report.run import Run
from streampack.report.step import TracedSample
from streampack.report.subject import Subject


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole if whole else 0:.1%}"


def about(estimated: bool) -> str:
    return "about " if estimated else ""


def _size(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def _overlong(subject: Subject, dataset: Dataset) -> str:
    counts, roughly = dataset.overlong, about(dataset.lengths.estimated)
    if not counts.samples:
        return f"none over {subject.width:,}"
    text = f"{roughly}{count(counts.samples, 'sample')} ({percent(counts.samples, dataset.samples)})"
    text += f" over {subject.width:,}"
    if dataset.pictures and (cap := subject.config.packing.max_images_per_bin):
        text += f" tokens or {count(cap, 'picture')}"
    if subject.policy == "error":
        return (
            f"{text}, {'which a loader refuses' if subject.refusal else 'in sources not read at that width'}"
        )
    fates = [f"{n:,} {fate}" for fate in ("truncated", "split", "dropped") if (n := getattr(counts, fate))]
    if counts.no_loss and subject.policy == "truncate":
        fates[-1] += " as no loss token was left"
    elif counts.no_loss:
        fates.append(f"leaving {count(counts.no_loss, 'piece')} with no loss token")
    if counts.lost_targets:
        fix = "" if dataset.pictures else " (packing.overlap: 1 keeps them)"
        fates.append(f"losing {count(counts.lost_targets, 'target')} at the cuts{fix}")
    lost = f"{count(counts.lost_tokens, 'token')} ({percent(counts.lost_tokens, dataset.tokens)})"
    if dataset.pictures and dataset.pictures.lost:
        lost += f" and {count(dataset.pictures.lost, 'picture')}"
    return f"{text}: {', '.join(fates)}; {lost} lost"


def dataset_facts(subject: Subject, dataset: Dataset) -> Iterator[tuple[str, str]]:
    lengths, roughly = dataset.lengths, about(dataset.lengths.estimated)
    total = about(dataset.estimated)
    yield "samples", f"{total}{dataset.samples:,} in {count(dataset.shards, 'shard')}, {_size(dataset.bytes)}"
    tokenizer = f", from the tokenizer {dataset.tokenizer}" if dataset.tokenizer else ""
    yield "tokens", f"{total}{dataset.tokens:,}{tokenizer}"
    without = (
        f"; {roughly}{count(lengths.without_loss, 'sample')} without any" if lengths.without_loss else ""
    )
    share = percent(dataset.loss_tokens, dataset.tokens)
    yield "loss tokens", f"{total}{dataset.loss_tokens:,} ({share}){without}"
    if samples := dataset.left_out_samples:
        tokens = dataset.left_out_tokens
        yield (
            "left out",
            f"{total}{count(samples, 'sample')} ({percent(samples, samples + dataset.samples)}) with "
            f"{count(tokens, 'token')} ({percent(tokens, tokens + dataset.tokens)}), not counted above",
        )
    yield (
        "lengths",
        f"median {roughly}{lengths.median:,}, 90% up to {lengths.p90:,}, 99% up to {lengths.p99:,}, "
        f"longest {'at most ' * dataset.estimated}{lengths.longest:,}",
    )
    if groups := dataset.groups:
        saves = "saves" if subject.config.packing.share_prefix else "would save"
        yield (
            "groups",
            f"{roughly}{groups.groups:,}, with {count(groups.sequences, 'sequence')}; packing.share_prefix "
            f"{saves} {groups.shared_tokens:,} tokens ({percent(groups.shared_tokens, dataset.tokens)})",
        )
    if pictures := dataset.pictures:
        yield (
            "pictures",
            f"{roughly}{pictures.pictures:,} in {count(pictures.samples, 'sample')}, up to "
            f"{pictures.most:,} in one; they take {percent(pictures.tokens, dataset.tokens)} of the tokens; "
            f"family {pictures.family}",
        )
    if subject.width:
        yield "over-long", _overlong(subject, dataset)
    if lengths.estimated:
        yield "estimate", f"lengths come from {lengths.indexes_read:,} of {dataset.shards:,} indexes"


def epoch_facts(subject: Subject, epoch: Epoch) -> Iterator[tuple[str, str]]:
    packing, deal, roughly = subject.config.packing, subject.deal, about(epoch.estimated)
    widths = " and ".join(f"{width:,}" for width in dict.fromkeys(subject.config.widths))
    width, multiple = epoch.slots / max(epoch.packs, 1), packing.make_sequence_length_divisible_by
    pictures = f"picture cap {packing.max_images_per_bin}, " if packing.max_images_per_bin else ""
    yield (
        "settings",
        f"width {widths}, {packing.algorithm}, buffer {packing.packing_buffer_size or 'none'}, "
        f"cap {packing.max_sequences_per_bin or 'none'}, {pictures}multiple {multiple}",
    )
    each = f", with {epoch.samples / epoch.packs:,.1f} samples each" if epoch.packs else ""
    yield "packs", f"{roughly}{epoch.packs:,}{each}"
    steps = f"{roughly}{epoch.steps:,}, of {count(deal.batch_size, 'pack')} on "
    steps += f"each of {deal.world_size:,} ranks" if deal.world_size > 1 else "1 rank"
    fill = f"{roughly}{percent(epoch.fill)}"
    if epoch.filler_packs and not epoch.estimated:
        steps += f"; the last has {count(epoch.filler_packs, 'filler pack')}"
        fill += f" ({percent(epoch.tokens, (epoch.packs + epoch.filler_packs) * width)} with the filler)"
    if epoch.dropped_packs and not epoch.estimated:
        steps += f"; a tail of {count(epoch.dropped_packs, 'pack')} is dropped"
    yield "steps", steps
    yield "fill", f"{fill}; one sample a row would fill {percent(epoch.tokens, epoch.samples * width)}"
    if epoch.estimated:
        yield "estimate", f"{epoch.segments_packed} of the epoch's {epoch.segments:,} segments were packed"


def epoch_title(epoch: Epoch) -> str:
    return f"Epoch {epoch.number:,}" + (f", from its pack {epoch.first_pack:,}" if epoch.first_pack else "")


def mix_facts(mix: MixSummary, shards: int) -> Iterator[tuple[str, str]]:
    steps = f"the first {mix.steps:,} in" if mix.are_first else f"{mix.steps:,} from all over"
    yield "steps", f"{steps} epoch {mix.epoch:,}"
    usual, most = percent(mix.median_largest_share), percent(mix.largest_share)
    yield "one sample", f"the largest is usually {usual} of a step, and at most {most}"
    drawn = " to ".join(f"{n:,}" for n in sorted({mix.fewest_shards, mix.most_shards}))
    yield "shards", f"a step draws on {drawn} of {shards:,}"


def is_eventful(run: Run) -> bool:
    """Whether there is more to tell of it than of an epoch."""
    return run.has_an_end or len(run.phases) > 1 or any(own.max_passes for own in run.sources)


def run_facts(subject: Subject, run: Run) -> Iterator[tuple[str, str]]:
    roughly, since = about(run.estimated), " from the state on" if subject.checkpoint else ""
    if not run.has_an_end:
        yield "end", "none; the figures stop after an epoch that later ones are like"
    yield "steps", f"{roughly}{run.steps:,}{since}, in {count(run.epochs, 'epoch')}"
    yield "tokens", f"{roughly}{run.tokens:,}{since}"
    if run.estimated:
        yield (
            "estimate",
            "from the weights, the limits and each source's fill; `streampack plan` counts the steps",
        )


def state_facts(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    yield "file", checkpoint.file
    yield (
        "place",
        f"epoch {checkpoint.epoch:,}, after {count(checkpoint.position, 'pack')}; step 0 is the next",
    )
    for at, change in enumerate(checkpoint.changes or ["none"]):
        yield "" if at else "changes", change


def origin(record: TracedSample) -> str:
    parts = record.source, f"from token {record.start:,}" if record.start else None
    return ", ".join(part for part in parts if part)


def sample_title(record: TracedSample) -> str:
    names = ", ".join(filter(None, (record.id, origin(record))))
    return f"{record.key} ({names}): {count(record.tokens, 'token')}, {record.loss_tokens:,} with loss"
