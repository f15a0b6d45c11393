"""A model's keyword arguments for a batch that is arranged for it: tokens, boundaries, media and fields."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from streampack.batch.data import BatchData, sample_column, sample_values
from streampack.batch.form import InputForm
from streampack.batch.origins import note_origin
from streampack.batch.parts import next_token_labels, own_part
from streampack.batch.ranking import refuse_ranked_answers
from streampack.batch.weights import refuse_weights
from streampack.errors import ConfigError, InputError, did_you_mean, warn
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.samples.media_fields import is_media_name, shared_media_error
from streampack.formats.samples.tokens import IGNORE
from streampack.media.kinds import KINDS

_NUMBERS = (bool, int, float, np.bool_, np.number)


def model_inputs(batch: BatchData, fields: Collection[str], labels: bool) -> dict[str, Any]:
    """The arguments in the batch's input form, with these further fields, and with labels if wanted."""
    form = batch.input_form
    inputs = form_inputs(form, batch)
    if labels and (problem := form.loss_warning()):
        warn(
            f"This model {problem}, so the losses of micro-batches do not add up to the step's. "
            "Call streampack.model_loss(model, micro) instead, or pass labels=False.",
            stacklevel=3,
        )
    if labels and "labels" not in form.left_out:
        batch.check_labels()
        refuse_ranked_answers(batch)
        refuse_weights(batch, "the model's own loss over labels", fields)
        inputs |= label_arguments(batch)
    if unpassed := [name for name in batch.media_fields if name not in (*fields, *inputs)]:
        raise ConfigError(
            f"The samples have {unpassed[0]!r}, which the model would not get. Pass fields={unpassed!r} to "
            "model_inputs, model_loss or the trainer; if it is not meant for the model, rename the field."
        )
    return inputs | field_inputs(batch, fields)


def label_arguments(batch: BatchData) -> dict[str, Any]:
    """The labels. A row's part needs shifted ones too, since its last target lies on the next rank."""
    if batch.input_form.context_size == 1:
        return {"labels": batch.labels}
    if not batch.input_form.takes_shifted_labels:
        raise ConfigError(
            "This model's own loss takes no shift_labels, so under context parallelism it would miss the "
            "token after each part. Use streampack.model_loss, or labels=False with loss_targets()."
        )
    return {"labels": own_part(batch, batch.labels, IGNORE), "shift_labels": next_token_labels(batch)}


def form_inputs(form: InputForm, batch: BatchData) -> dict[str, Any]:
    """The arguments without labels and further fields, in any form that takes the batch's rows."""
    if form.refusal:
        raise ConfigError(form.refusal)
    if batch.input_form.context_size > 1 and not form.takes_parts:
        raise ConfigError(
            "The loader's mesh divides rows, and no model has been set up to attend across their parts. Pass "
            "model= to the loader. For attention code of your own, use "
            "streampack.integrations.attention.context_part."
        )
    if not form.takes_trees:
        batch.refuse_trees(f"The input form {form.name!r}")
    of_media: dict[str, Any] = {}
    for media in batch.media:
        positions = model_positions(form, batch, batch.input_ids.shape[1] if batch.tree else batch.max_seqlen)
        media.add_inputs(of_media, batch.sequences, batch.input_ids, positions, dict(form.media_settings))
    inputs = {"input_ids": batch.input_ids, "use_cache": False} | separators(form, batch) | of_media
    note_origin(inputs, batch)
    return {name: value for name, value in inputs.items() if name not in form.left_out}


@functools.singledispatch
def separators(form: InputForm, batch: BatchData) -> dict[str, Any]:
    """The arguments that keep samples apart. Each subclass of `InputForm` registers its own."""
    return packed_separators(form, batch)


def packed_separators(form: InputForm, batch: BatchData) -> dict[str, Any]:
    """Positions and boundaries. With a 2-D `attention_mask`, transformers lets attention cross samples."""
    rows, width = batch.input_ids.shape
    arguments = {
        "position_ids": model_positions(form, batch, batch.max_seqlen),
        "cu_seq_lens_q": batch.cu_seqlens_padded,
        "cu_seq_lens_k": batch.cu_seqlens_padded,
        "max_length_q": batch.max_seqlen,
        "max_length_k": batch.max_seqlen,
    }
    if len(batch.sequences) > rows or batch.mb_spec.static:  # where convolutions and scans start anew
        owners = torch.repeat_interleave(batch.cu_seqlens_padded.diff(), output_size=rows * width)
        arguments["seq_idx"] = owners.view(rows, width)
    return arguments


def model_positions(form: InputForm, batch: BatchData, bound: int) -> torch.Tensor:
    """The positions, which lie below `bound`, kept within the model's table.

    They run on through a row's empty end, and so may pass it.
    """
    if form.max_positions is not None and bound > form.max_positions:
        return batch.position_ids.clamp(max=form.max_positions - 1)
    return batch.position_ids


def field_inputs(batch: BatchData, names: Iterable[str]) -> dict[str, Any]:
    """These further fields as arguments. A per-sample one that no sample here has is left out."""
    inputs: dict[str, Any] = {}
    for name in names:
        if batch.tree and is_media_name(name):
            raise shared_media_error(name)
        for kind in KINDS:
            if kind.sets_positions(name) and not batch.input_form.is_padded:
                raise ConfigError(
                    f"A model that takes {name!r} gives {kind.plural} positions of their own, which packed "
                    "rows would overrule. Feed it padded rows: loader.set_model(model, padded=True)."
                )
        if name in batch.fields:
            inputs[name] = own_part(batch, batch.fields[name], batch.context.pads.get(name, 0))
        elif name in batch.context.columns:
            inputs[name] = sample_column(batch, name)
        elif (value := _per_sample(batch, name)) is not None:
            inputs[name] = value
    return inputs


def _per_sample(batch: BatchData, name: str) -> Any:
    """Arrays end to end, from the samples that have one; or a number or another value for each sample."""
    fetched = batch.context.values or ()
    example = next((record[name] for record in fetched if record.get(name) is not None), None)
    if example is None:
        stored = batch.context.stored_names
        # Without a sample that has some, nothing shows which keys a transform adds or the JSON files hold.
        is_empty, has_json = not batch.sequences.is_real.any(), stored & {"json", GROUP_FILE}
        if name in stored or is_empty or (has_json and not any(fetched)):
            return None
        known = batch.field_names
        raise ConfigError(
            f"There is no field {name!r}.{did_you_mean(name, known)} The samples have "
            f"{', '.join(map(repr, known)) or 'no further fields'}."
        )
    column: list[Any] = [record.get(name) for record in sample_values(batch)]
    if isinstance(example, np.ndarray | torch.Tensor) and example.ndim:
        arrays = [torch.as_tensor(value, device="cpu") for value in column if value is not None]
        if len({array.shape[1:] for array in arrays}) > 1:
            raise InputError(
                f"Field {name!r} has the shapes {sorted({tuple(array.shape) for array in arrays})} in the "
                f"samples {batch.keys}. They are joined along the first dimension, so the others must agree."
            )
        return torch.cat(arrays).to(batch.device) if arrays else None
    if not isinstance(example, (*_NUMBERS, np.ndarray, torch.Tensor)):
        return column
    for key, value in zip(batch.keys, column, strict=True):
        if not isinstance(value, (*_NUMBERS, np.ndarray, torch.Tensor)) or np.ndim(value):
            raise InputError(
                f"Field {name!r} is a number in other samples, but {'absent' if value is None else 'none'} "
                f"in sample {key!r}. Give every sample one, for example in a transform."
            )
    numbers = [value.item() if hasattr(value, "item") else value for value in column]
    return torch.tensor(numbers, device=batch.device)
