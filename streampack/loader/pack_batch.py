"""Micro-batches from rollouts that are in memory."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from streampack.base.arrays import make_table, offsets_of, span_indices
from streampack.base.checks import FormatError
from streampack.batch.context import BatchContext, TreeValues
from streampack.batch.data import slot_tensors
from streampack.batch.form import InputForm
from streampack.batch.means import EXPONENTS, divisor_units
from streampack.batch.micro.allocate import allowed_counts, checked_cap, refuse_static
from streampack.batch.micro.balance import split_group
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.batch.regroup import cut_row, padded_rows
from streampack.batch.rollout_media import GivenMedia, RolloutMedia, place_media, rollout_processors
from streampack.batch.rollouts import Rollouts, read_rollouts
from streampack.batch.rows import fill_runs, place_sequences
from streampack.batch.sequences import SEQUENCE, SequenceTable, boundaries, count_trained, unit_offsets
from streampack.batch.tensors.spans import RolloutIndices, move_spans, upload
from streampack.config.prepare import as_names
from streampack.config.schema import LossMean
from streampack.errors import ConfigError, InputError, PackingError, spell
from streampack.formats.samples.media_fields import shared_media_error
from streampack.formats.samples.record import KEY
from streampack.formats.samples.tree import outside_spans, shared_slots, sort_sequences
from streampack.loader.ranks import has_group
from streampack.media.kind import MediaProcessor
from streampack.models.mesh import as_group
from streampack.models.probe import ProbeResult, RowSizes, probe
from streampack.models.runner import find_config, unwrap
from streampack.packing.bins import as_lengths, whole_number

T = TypeVar("T")
_PROBED: weakref.WeakKeyDictionary[Any, dict[Any, ProbeResult]] = weakref.WeakKeyDictionary()


class _UnitOrder(NamedTuple):
    """The rollouts, with each unit's together and in the order of its runs."""

    order: np.ndarray
    shared: np.ndarray
    offsets: np.ndarray  # of the units


def pack_batch(
    rollouts: Any,
    spec: MicroBatchSpec,
    group_size: int | None = None,
    share_prefix: bool = False,
    model: Any = None,
    process_group: Any = None,
    *,
    per_token: Iterable[str] = (),
    per_sample: Iterable[str] = (),
    loss_mean: LossMean = "token",
    processor: Any = None,
) -> tuple[list[PackedBatch], RolloutIndices]:
    """Balanced micro-batches on the rollouts' device, and the rollouts of each, for `restore_order`.

    A field that is as long as each response is lined up with the row's end. `prompts`, `responses`,
    `attention_mask` and `position_ids` are consumed, and are not among the samples' fields.

    Args:
        rollouts: A list of token records, or a TensorDict or dict of jagged or padded tensors.
        group_size: This many adjacent rollouts are a group. Unset, those with one `uid`, if they have any.
            A group stays in one micro-batch unless it is too large for that.
        share_prefix: Lay out each group as a tree; without groups, all rollouts that begin alike.
        model: It is probed at the first call, and fed in a form that is right for it.
        process_group: Its ranks all call this. They get equally many micro-batches, and common totals.
        per_token, per_sample: Fields whose kind their length does not show, or that are only plain
            fields though they are named like a mask or like pictures.
        loss_mean: As `loader.loss_mean`.
        processor: The model's, for pictures that are not processed yet or whose family is not built in.
    """

    @functools.cache
    def media_processors() -> tuple[MediaProcessor, ...]:
        is_model = isinstance(model, torch.nn.Module)
        return rollout_processors(find_config(unwrap(model)), processor) if is_model else ()

    def read() -> tuple[tuple[Rollouts, np.ndarray | None, np.ndarray], list[int]]:
        checked_cap(spec)
        if loss_mean not in EXPONENTS:
            raise ConfigError(f"loss_mean is {loss_mean!r}. Choose from {', '.join(EXPONENTS)}.")
        if share_prefix and model is None:
            raise ConfigError(
                "share_prefix needs an attention mask that some models ignore without an error. Pass "
                "model=, so that yours is checked first."
            )
        with _as_input_error():
            names = as_names(per_token), as_names(per_sample)
            given = read_rollouts(rollouts, *names, lambda: bool(media_processors()))
        if share_prefix and given.media:
            raise shared_media_error(given.media[0])
        lengths = as_lengths(np.diff(given.offsets), checked_cap(spec), "max_tokens_per_mb")
        size = spec.granularity if group_size is None and spec.granularity > 1 else group_size
        groups = _groups(given, size)
        losses = count_trained(given.mask, given.offsets)
        count = len(lengths) if groups is None else int(groups.max()) + 1
        sums = [int(losses.sum()), count, len(lengths), int(divisor_units(losses, loss_mean).sum())]
        return (given, groups, losses), [*sums, int(lengths.max()), len(given.ids), bool(given.delivered)]

    process_group = as_group(process_group)
    (given, groups, loss_tokens), sizes_by_rank = _on_all_ranks(read, 7, process_group)
    losses, group_count, sequence_count, divisor = sizes_by_rank[:, :4].sum(0).tolist()
    longest, tokens, has_media = sizes_by_rank[:, 4:].max(0).tolist()
    processors, probed = media_processors() if has_media else (), None
    if model is not None:
        probed = _probe_once(model, spec, longest, tokens, share_prefix, processors, process_group)
    form = probed.form if probed else InputForm()
    if processors and has_group():  # DDP and FSDP need every pass to run the encoder
        form = dataclasses.replace(form, needs_blank_media=True)
    refuse_static(spec, "pack_batch")
    spec = dataclasses.replace(spec, granularity=1, packing_algorithm="kk")
    cutter = cutter_for(spec, form.is_padded, len(given.ids))

    def planner() -> tuple[tuple[_UnitOrder, Units, RolloutMedia | None], list[int]]:
        if probed:
            probed.check_token_id(int(given.ids.max()), "A rollout")
            probed.check_length(longest, "The longest rollout")
        with _as_input_error():
            held = given.delivered or GivenMedia([{}] * len(loss_tokens), {})
            media = place_media(held, processors, processor, given.ids, given.offsets) if processors else None
        by_unit = _sort_into_units(given, groups, cutter.spec, form, media)
        units = Units.of_runs(np.diff(given.offsets)[by_unit.order] - by_unit.shared, by_unit.offsets)
        return (by_unit, units, media), [int(cutter.count(units, np.array([0, len(units.slots)]))[0])]

    (by_unit, units, media), counts = _on_all_ranks(planner, 1, process_group)
    bins = cutter.allocate(units, int(counts.max()))
    rows, places = _table(given, groups, by_unit, bins.indices)
    rows["loss_tokens"] = loss_tokens[rows["sample"]]
    offsets = offsets_of(units.rows[bins.indices])[bins.offsets]
    whole = _one_row(given, rows, places, spec, form, losses, (group_count, sequence_count, divisor))
    whole.context.world_size, whole.context.loss_mean = len(sizes_by_rank), loss_mean
    if media:
        whole.media = tuple(each.map(lambda tensor: tensor.to(given.device)) for each in media.media)
    cuts = list(itertools.pairwise(offsets.tolist()))
    if form.is_padded:
        micros = [padded_rows(whole, rows[first:end]) for first, end in cuts]
    else:
        micros = cut_row(
            whole, {name: values[0] for name, values in slot_tensors(whole).items()}, rows, offsets
        )
    if form.needs_blank_media:
        micros = [micro.for_model() for micro in micros]
    numbers = rows["sample"].tolist()
    return micros, RolloutIndices(
        [numbers[first:end] for first, end in cuts], np.diff(given.offsets), given.layouts
    )


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise InputError(spell("The rollouts cannot be packed: " + str(error) + ".", "python")) from None


def _on_all_ranks(action: Callable[[], tuple[T, list[int]]], size: int, group: Any) -> tuple[T, np.ndarray]:
    """The action's result here, and its `size` numbers from every rank. If one rank raises, all do."""
    if group is None:
        result, numbers = action()
        return result, np.array([numbers])
    backend = str(dist.get_backend(group))
    device = "cpu" if "gloo" in backend or "cpu" in backend else torch.accelerator.current_accelerator()
    table = torch.zeros(dist.get_world_size(group), size + 1, dtype=torch.int64, device=device)
    try:
        result, numbers = action()
        table[dist.get_rank(group)] = torch.tensor([*numbers, 1], device=device)
    finally:
        dist.all_reduce(table, group=group)
    gathered = table.cpu().numpy()
    if not gathered[:, -1].all():
        raise PackingError(
            f"Rank {gathered[:, -1].argmin()} cannot pack its rollouts. Its own error says why."
        )
    return result, gathered[:, :-1]


def _probe_once(
    model: Any,
    spec: MicroBatchSpec,
    longest: int,
    tokens: int,
    trees: bool,
    media: Sequence[MediaProcessor],
    group: Any,
) -> ProbeResult:
    """Sizes are rounded up to powers of two, so that the model is probed again only when those grow."""
    longest, tokens = (1 << (size - 1).bit_length() for size in (longest, tokens))
    cap = spec.max_tokens_per_mb
    sizes = RowSizes(cap or longest, cap or tokens, cap or tokens)
    if not isinstance(model, torch.nn.Module):
        return probe(model, sizes)  # which says what is wrong
    attention = getattr(find_config(inner := unwrap(model)), "_attn_implementation", None)
    key: tuple[Any, ...] = (
        sizes,
        trees,
        attention,
        next((weight.dtype for weight in inner.parameters()), None),
    )
    key += tuple(each.family_name for each in media)
    known = _PROBED.setdefault(inner, {})
    if key not in known:
        known[key] = probe(model, sizes, [] if group is None else [group], trees=trees, media=media)
    return known[key]


def _groups(rollouts: Rollouts, size: int | None) -> np.ndarray | None:
    """Each rollout's group, numbered as they first come."""
    count = len(rollouts.offsets) - 1
    if size is not None:
        if count % whole_number("group_size", size):
            raise InputError(f"group_size is {size}, so it must divide the number of rollouts, {count}.")
        return np.arange(count) // size
    names = rollouts.columns["uid"].tolist() if "uid" in rollouts.columns else rollouts.others.get("uid")
    numbers: dict[str, int] = {}
    return (
        None if names is None else np.array([numbers.setdefault(repr(name), len(numbers)) for name in names])
    )


def _sort_into_units(
    rollouts: Rollouts,
    groups: np.ndarray | None,
    spec: MicroBatchSpec,
    form: InputForm,
    media: RolloutMedia | None,
) -> _UnitOrder:
    lengths, limit = np.diff(rollouts.offsets), checked_cap(spec)
    order, shared = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    offsets = np.array([0, len(order)])
    if groups is not None:
        order = np.argsort(groups, kind="stable")
        offsets = unit_offsets(groups[order])
    if form.takes_trees:
        keys = media.keys if media else rollouts.ids
        within, common = sort_sequences(keys, rollouts.offsets[order], lengths[order], offsets)
        order = order[within]
        shared = shared_slots(
            outside_spans(common, media.spans, rollouts.offsets[order]) if media else common
        )
    sizes = lengths[order]
    sums, listed = offsets_of(sizes - shared).tolist(), shared.tolist()
    if groups is None:  # nothing has to stay together, so a tree gives way to the number of micro-batches
        offsets = np.append(np.flatnonzero(shared == 0), len(order))
        if (count := int(allowed_counts(np.array(1), spec))) > 1:
            limit = min(limit, -(-sums[-1] // count))

    def cost(first: int, end: int) -> int:
        if form.is_padded:
            return (end - first) * int(sizes[first:end].max())
        return sums[end] - sums[first] + listed[first]

    ends = [0]
    for first, end in itertools.pairwise(offsets.tolist()):
        ends += [end] if cost(first, end) <= limit else split_group(first, end, shared, cost, limit)
    shared[ends[:-1]] = 0
    return _UnitOrder(order, shared, np.array(ends))


def _table(
    rollouts: Rollouts, groups: np.ndarray | None, by_unit: _UnitOrder, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sequences of these units, each unit's in the input's order, and their places as runs."""
    counts = np.diff(by_unit.offsets)[units]
    places, owners = span_indices(by_unit.offsets[units], counts), np.repeat(np.arange(len(units)), counts)
    places = places[np.lexsort((by_unit.order[places], owners))]
    numbers = by_unit.order[places]
    rows = make_table(
        SEQUENCE,
        len(numbers),
        length=np.diff(rollouts.offsets)[numbers],
        sample=numbers,
        group=numbers if groups is None else groups[numbers],
        unit=owners,
        shared=by_unit.shared[places],
    )
    return rows, places


def _one_row(
    rollouts: Rollouts,
    rows: np.ndarray,
    places: np.ndarray,
    spec: MicroBatchSpec,
    form: InputForm,
    losses: int,
    totals: tuple[int, int, int],
) -> PackedBatch:
    """All micro-batches end to end. It fills in where the `rows` lie."""
    _, width = place_sequences(rows, places if form.takes_trees else None, np.array([0, len(rows)]), 1, 0)
    runs, out = SequenceTable(rows).in_slot_order(), np.empty((3, width), np.int64)
    filled = fill_runs(out, runs, rollouts.offsets, rollouts.ids, rollouts.mask, 0)
    starts, total = rollouts.offsets[:-1], len(rollouts.ids)
    if not form.takes_trees:
        starts = rows["start"][np.argsort(rows["sample"])]
    fields = {
        name: move_spans(values, spans.starts, spans.counts, starts + spans.firsts, total)
        for name, (values, spans) in rollouts.per_token.items()
    }
    tree = None
    if form.takes_trees:
        tree = TreeValues(
            rollouts.offsets, upload(rollouts.mask.view(np.bool_), rollouts.device), fields, filled.repeats
        )
    others = dict(rollouts.others)
    keys = others.pop(KEY, range(len(rows)))
    values = [dict(zip(others, each, strict=True)) for each in zip(*others.values(), strict=True)]
    context = BatchContext(keys, values or None, spec, form, 0)
    context.columns = rollouts.columns
    ids, labels, positions = upload(out, rollouts.device)[:, None]
    real_ends, padded_ends = (upload(ends, rollouts.device) for ends in boundaries(runs, width))
    return PackedBatch(
        input_ids=ids,
        labels=labels,
        position_ids=positions,
        cu_seqlens=real_ends,
        cu_seqlens_padded=padded_ends,
        max_seqlen=int(runs["slots"].max()),
        num_tokens=width,
        global_loss_tokens=losses,
        fields={name: values[None] for name, values in fields.items()},
        sequences=SequenceTable(rows),
        micro_batch_count=1,
        context=context,
        step_in_task=0,
        step_totals=totals,
        tree=tree,
        media=(),
    )
