"""Fitting a batch to the model that it is handed with, which is probed unless a loader has done that."""

import copy
import dataclasses
import functools
from typing import Any

import torch

from streampack.batch.data import map_tensors
from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.spans import send
from streampack.errors import ConfigError
from streampack.models.forms import MaskForm, TreeForm
from streampack.models.mesh import batch_digest, find_difference, groups_of, tensor_parallel_groups
from streampack.models.probe import WINDOWS, ProbeResult, RowSizes, search
from streampack.models.record import ModelRecord, record_of
from streampack.models.runner import UnrunnableModelError, unwrap
from streampack.models.tokenizer import check_own_tokenizer

_PASS_THE_MODEL = (
    "Pass the model as model= to PackedLoader, PackedDataset, pack_stream or pack_batch, whichever makes the "
    "batches."
)


def check_arguments(model: Any, batch: Any) -> None:
    """Refuse a model and a batch that have changed places, and anything else in place of the batch."""
    if isinstance(model, PackedBatch):
        raise ConfigError("The model comes first and the batch second, as in model_loss(model, batch).")
    if not isinstance(batch, PackedBatch):
        raise ConfigError(
            f"batch is a {type(batch).__name__}. Pass a PackedBatch: one of the loader's batches, or one of "
            "its micro_batches()."
        )


def batch_for(model: Any, batch: PackedBatch, probe: bool) -> PackedBatch:
    """Return the batch in the rows that the model takes. One that is on the host goes to the model's GPU."""
    batch = fit_batch(model, batch) if probe else batch.for_model()
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    if weight is None or weight.device.type in ("cpu", "meta") or batch.device.type != "cpu":
        return batch
    return map_tensors(batch, functools.partial(send, device=weight.device))


def fit_batch(model: Any, batch: PackedBatch) -> PackedBatch:
    """Return the batch as `for_model` arranges it, in a form that is right for this model.

    A model is probed at its first use, with passes that do not depend on the batch, so that the ranks which
    hold its shards run the same ones. A form that needs other rows is refused, because the batch was cut to
    fit the memory in the rows that it has.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_fit_batch)(model, batch)
    return _fit_batch(model, batch)


def _fit_batch(model: Any, batch: PackedBatch) -> PackedBatch:
    check_arguments(model, batch)
    try:
        record, given = record_of(model), batch.input_form
        _compare_tokenizers(model, record, given)
        _compare_with_peers(model, record, batch)
        processors = [media.processor for media in batch.media]
        key = record.key(given, processors)
        if key in record.fitting:
            return batch.for_model()
        if key not in record.results:
            found, key = _probe_for(model, batch), record.key(given, processors)  # it may set the attention
            record.results[key] = found
    except UnrunnableModelError as error:
        raise UnrunnableModelError(
            f"{error} If you have checked that it keeps the samples of {batch.input_form.name} apart, pass "
            "probe=False."
        ) from error.__cause__
    probed = record.results[key]
    _check_rows(probed, batch)
    _check_untried_sizes(probed, record, batch)
    context = copy.copy(batch.context)
    context.form = dataclasses.replace(
        probed.form, needs_blank_media=given.needs_blank_media, mesh=given.mesh
    )
    return dataclasses.replace(batch, context=context).for_model()


def _compare_tokenizers(model: Any, record: ModelRecord, form: InputForm) -> None:
    written = form.unchecked_tokenizers or {}
    identities = {(info.fingerprint, info.vocabulary) for info in written.values()}
    if not identities <= record.tokenizers:
        check_own_tokenizer(model, written)
        record.tokenizers |= identities


def _compare_with_peers(model: Any, record: ModelRecord, batch: PackedBatch) -> None:
    """Refuse a model's first batch if it differs among the ranks that compute one pass together."""
    if (key := (batch.context.world_size, batch.input_form.mesh)) in record.compared:
        return
    groups = [*tensor_parallel_groups(unwrap(model)), *groups_of(batch.input_form.mesh, "context")]
    if groups and (ranks := find_difference(batch_digest(batch), groups)):
        raise ConfigError(
            f"The ranks {sorted(ranks)} each hold a part of the model or of a row, so they need equal "
            "batches, but theirs differ. Give the loader the whole DeviceMesh as mesh=, and give all ranks "
            "the same data and settings."
        )
    record.compared.add(key)


def _probe_for(model: Any, batch: PackedBatch) -> ProbeResult:
    """No wide row is tried, and a sliding window is passed only if the batch's own form has one."""
    given = batch.input_form
    windows = [window or 0 for _, window in given.windows] if isinstance(given, TreeForm) else [0]
    media = [each.processor for each in batch.media]
    sizes = RowSizes(longest=max(windows) + 1, usual_row=1, widest_row=1)
    groups, trees = groups_of(given.mesh, "context"), given.takes_trees
    return search(model, sizes, groups, padded=given.is_padded, trees=trees, media=media, mesh=given.mesh)


def _check_rows(probed: ProbeResult, batch: PackedBatch) -> None:
    form, given = probed.form, batch.input_form
    shares_rows = len(batch.sequences) > len(batch.input_ids)
    if (form.is_padded and shares_rows and not given.is_padded) or (batch.is_tree and not form.takes_trees):
        raise ConfigError(
            f"The batch has {given.name}, but {probed.name} needs {form}. {_PASS_THE_MODEL} If two models "
            "share them, call loader.set_model(model, padded=True)."
        )
    if not probed.holds(batch.max_seqlen) or batch.is_tree:
        probed.check_length(int((batch.sequences.shared + batch.sequences.slots).max()), "A sample")


def _check_untried_sizes(probed: ProbeResult, record: ModelRecord, batch: PackedBatch) -> None:
    """Only a loader knows the sizes of all batches, and so can have the probe try them on all ranks."""
    form = probed.form
    if form.is_padded:
        return
    width = batch.input_ids.numel() if form.one_row else batch.input_ids.shape[1]
    sizes = {"attention_chunk_size": width}
    if isinstance(form, MaskForm | TreeForm):  # our mask overrules the model's
        sizes = dict.fromkeys(WINDOWS, width) | {"sliding_window": int(batch.sequences.length.max())}
        if isinstance(form, TreeForm) and any(window for _, window in form.windows):
            del sizes["sliding_window"]
    for name, size in sizes.items():
        if isinstance(limit := record.setting(name), int) and 0 < limit < size:
            raise ConfigError(
                f"The batch reaches past the {name} of {probed.name}, which is {limit:,}, and nothing has "
                f"shown that {form.name} are right there. {_PASS_THE_MODEL}"
            )
