"""Fitting a feed to a model: its form, and whether it can take this data at all."""

import dataclasses
import itertools
from typing import Any

from streampack.batch.form import InputForm
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.loader.feed.feed import Feed
from streampack.loader.feed.schedule import Layout
from streampack.loader.feed.state import shared_view
from streampack.loader.ranks import Place, groups_of_all, has_group
from streampack.media.kind import MediaProcessor
from streampack.media.kinds import processors_for
from streampack.models.costs import model_costs
from streampack.models.forms import PaddedForm
from streampack.models.mesh import find_difference, groups_of, tensor_parallel_groups
from streampack.models.runner import unwrap
from streampack.models.tokenizer import check_own_tokenizer, check_tokenizer, own_tokenizer
from streampack.plan.costs import CostModel
from streampack.plan.settings import differences
from streampack.plan.steps import RankLayout


def first_form(feed: Feed, config: Config, place: Place, checks_tokenizer: bool) -> InputForm:
    """The form while no model has been probed. It refuses settings under which media cannot work."""
    form = InputForm()
    # They are opened here, so that forked workers need not import transformers.
    if processors := processors_for(feed.shape.processor):
        for processor in processors:
            _check_settings(processor, feed)
        form = _unprobed_form(processors)
    form = dataclasses.replace(form, costs=CostModel.chosen(config.loader.cost))
    count_for(feed, config, form)
    form = _for_ranks(form, feed, place)
    if not checks_tokenizer:
        return form
    # The form travels with each batch, and all folders have one vocabulary.
    first = itertools.islice(feed.demands().tokenizers.items(), 1)
    written = {folder: dataclasses.replace(info, chat_templates=None) for folder, info in first}
    return dataclasses.replace(form, unchecked_tokenizers=written)


def _check_settings(processor: MediaProcessor, feed: Feed) -> None:
    plural = processor.kind.plural
    if feed.shape.pad_token_id == processor.placeholder_id:
        raise ConfigError(
            f"Rows are padded with the token id {processor.placeholder_id}, which stands for {plural}. Set "
            "packing.pad_token_id to another."
        )


def _unprobed_form(processors: tuple[MediaProcessor, ...]) -> InputForm:
    for processor in processors:
        if not processor.is_known:
            return InputForm(
                refusal=f"The data's {processor.kind.plural} are for a family of models that Streampack does "
                "not know, so packed rows may be silently wrong. Pass model= to the loader, so that the "
                "model is probed."
            )
    if any(processor.attends_both_ways for processor in processors):
        return PaddedForm(reason="packed rows need masks that depend on the model, and no model was probed")
    is_shielded = all(processor.shields_encoder for processor in processors)
    return InputForm() if is_shielded else InputForm().without_boundaries()


def _for_ranks(form: InputForm, feed: Feed, place: Place) -> InputForm:
    """The form, with blank media if DDP may wrap the model. Even on one rank, it refuses unused weights."""
    is_wrapped = place.world_size > 1 or has_group()
    needs_blank_media = is_wrapped and feed.shape.processor is not None
    return dataclasses.replace(form, needs_blank_media=needs_blank_media, mesh=place.mesh)


def fit_to_model(
    feed: Feed, config: Config, model: Any, place: Place, process_group: Any, *, padded: bool = False
) -> InputForm:
    """The form that the probe finds. It refuses data whose ids or lengths the model cannot take."""
    from streampack.models.probe import RowSizes, probe  # a loader without a model starts sooner

    _compare_with_peers(feed, config, model, place)
    demands, shape, groups = feed.demands(), feed.shape, groups_of_all(place, process_group)
    sizes = RowSizes.of(config, shape.batch_size, demands.longest)
    trees = config.packing.share_prefix and shape.has_groups
    media = processors_for(shape.processor)
    probed = probe(model, sizes, groups, padded=padded, trees=trees, media=media, mesh=place.mesh)
    form = dataclasses.replace(probed.form, costs=CostModel.chosen(config.loader.cost, model_costs(model)))
    hint = " For token files, that is the highest id that vocab_size allows: lower it if it is padded."
    probed.check_token_id(demands.max_token_id, "The data", hint)
    if demands.with_unknown_ids:
        form = dataclasses.replace(form, id_limit=probed.token_ids)
    if not probed.holds(demands.longest):
        probed.check_length(feed.demands(exact=True).longest, "The longest sample")
    probed.check_pad(shape.pad_token_id)
    count_for(feed, config, form)
    return _for_ranks(form, feed, place)


def _compare_with_peers(feed: Feed, config: Config, model: Any, place: Place) -> None:
    """Refuse, on all of them, ranks that compute one pass together and would be fed differently."""
    shards = tensor_parallel_groups(unwrap(model))
    part = place.mesh.rank("context") if place.mesh else 0
    if ranks := find_difference((place.rank, place.world_size, part), shards):
        raise ConfigError(
            f"The ranks {sorted(ranks)} each hold a part of the model, as under tensor parallelism, so they "
            "need equal batches, but the loader gives them different ones. Pass the whole DeviceMesh as "
            "mesh=, with that dimension named tp."
        )
    if peers := groups_of(place.mesh, "context", "tensor") if place.mesh else shards:
        view = shared_view(config, feed, RankLayout.of(config, place.rank, place.world_size))
        if views := find_difference(view, peers):
            one, other = views
            changes = differences(views[one], views[other], f"on rank {one}", f"on rank {other}")
            raise ConfigError(
                f"The ranks {sorted(views)} compute one pass together, so they need equal batches, but "
                f"{'; '.join(changes)}. Give all ranks the same data and settings, the seed included."
            )


def _awaits_a_model(form: InputForm) -> bool:
    """Return whether neither a probe nor the media have chosen the form. Blank media follow the ranks."""
    return dataclasses.replace(form, needs_blank_media=False) == InputForm()


def counting(feed: Feed, config: Config, form: InputForm) -> tuple[Layout, CostModel]:
    """The layout and the costs by which packs are dealt. Trees stay trees until a model is probed."""
    has_trees = config.packing.share_prefix and feed.shape.has_groups
    is_unfolded = has_trees and not form.takes_trees and not _awaits_a_model(form)
    layout: Layout = "padded" if form.is_padded else "unshared" if is_unfolded else "packed"
    return layout, CostModel.chosen(config.loader.cost, form.costs)


def count_for(feed: Feed, config: Config, form: InputForm) -> None:
    feed.count_as(*counting(feed, config, form))


def describe_counting(feed: Feed, config: Config, form: InputForm) -> str:
    """What ranks compare. It holds every coefficient."""
    layout, costs = counting(feed, config, form)
    return f"{costs} in {layout} rows"


def refuse_unprobed_trees(config: Config, form: InputForm) -> None:
    if config.packing.share_prefix and _awaits_a_model(form):
        raise ConfigError(
            "packing.share_prefix needs an attention mask that some models ignore without an error. Pass "
            "model=, so that yours is checked first."
        )


def compare_tokenizers(feed: Feed, model: Any, tokenizer: Any = None) -> None:
    """Without a `tokenizer`, it is the one beside the model's weights, if there is one."""
    written = feed.demands().tokenizers
    check_tokenizer(written, own_tokenizer(model, written) if tokenizer is None else tokenizer)


def refuse_another_tokenizer(feed: Feed, model: Any) -> None:
    check_own_tokenizer(model, feed.demands().tokenizers)
