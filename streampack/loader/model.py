"""Fitting a feed to a model: its form, and whether it can take this data at all."""

import warnings
from typing import Any

from streampack.batch.form import InputForm
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.feed.feed import Feed
from streampack.models.probe import RowSizes, probe
from streampack.models.tokenizer import WrongTokenizerError, check_tokenizer, own_tokenizer


def fit_to_model(feed: Feed, config: Config, model: Any, group: Any, padded: bool = False) -> InputForm:
    demands, shape = feed.demands(), feed.shape
    sizes = RowSizes.of(config, shape.batch_size, demands.longest if demands else None)
    trees = config.packing.share_prefix and shape.has_groups
    probed = probe(model, sizes, group, padded=padded, trees=trees)
    if demands is None:
        warnings.warn(
            "The data workers do not say how large the token ids and samples are, or which tokenizer wrote "
            "them, so that is not compared with the model. Upgrade them.",
            stacklevel=3,
        )
    else:
        probed.check_token_id(demands.max_token_id, "The data")
        if demands.with_unknown_ids and probed.token_ids is not None:
            warnings.warn(
                f"The token files of {', '.join(demands.with_unknown_ids)} do not say how large their ids "
                f"are, so those are not compared with the model's {probed.token_ids:,} embeddings. Give each "
                f"such source vocab_size: {probed.token_ids}, and every id is checked as it is read.",
                stacklevel=3,
            )
        if not probed.holds(demands.longest) and (exact := feed.demands(exact=True)):
            probed.check_length(exact.longest, "The longest sample")
    probed.check_pad(shape.pad_token_id)
    count_for(feed, config, probed.form)
    return probed.form


def count_for(feed: Feed, config: Config, form: InputForm) -> None:
    is_unfolded = config.packing.share_prefix and feed.shape.has_groups and not form.takes_trees
    feed.count_as("padded" if form.is_padded else "unshared" if is_unfolded else "packed")


def refuse_unprobed_trees(config: Config, form: InputForm) -> None:
    if config.packing.share_prefix and form == InputForm():
        raise ConfigError(
            "packing.share_prefix is set, and a tree is silently wrong for a model that cannot take its "
            "mask. Pass model=, so that the model is probed."
        )


def compare_tokenizers(feed: Feed, model: Any, tokenizer: Any = None) -> None:
    """Without a `tokenizer`, it is the one beside the model's weights, if there is one."""
    written = demands.tokenizers if (demands := feed.demands()) else {}
    check_tokenizer(written, own_tokenizer(model, written) if tokenizer is None else tokenizer)


def warn_of_another_tokenizer(feed: Feed, model: Any) -> None:
    """A loop of one's own may use any tokenizer, so the one beside the weights is only a hint."""
    try:
        compare_tokenizers(feed, model)
    except WrongTokenizerError as error:
        warnings.warn(str(error), stacklevel=3)
