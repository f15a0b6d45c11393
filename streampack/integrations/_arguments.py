"""What a trainer's arguments say about the data: a loader follows it, or it is refused.

An argument at its default asks for nothing, except for the batch size. Those that are not named here are
followed by `Trainer` itself, or change no result, as `dataloader_pin_memory` and TRL's `padding_free` do.
"""

from typing import Any

import transformers

from streampack.config.schema import Config
from streampack.errors import ConfigError, Option, warn
from streampack.loader.loader import PackedLoader
from streampack.models.replicas import loses_offloaded_gradients

_DEFAULT_BATCH_SIZE = 8  # of `TrainingArguments`, which does not record whether it was given
_DEFAULT_MAX_LENGTH = 1024  # of TRL's configs
_WORKER_KEYS = ("num_workers", "persistent_workers", "multiprocessing_context")
_PADDING_COLLATORS = (
    transformers.DataCollatorForLanguageModeling,  # unless it has `mlm`
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorWithPadding,
    transformers.DefaultDataCollator,
)


def _worker_options(args: Any) -> dict[str, Any]:
    return {key: value for key in _WORKER_KEYS if (value := getattr(args, f"dataloader_{key}", None))}


def training_options(args: Any, loader: PackedLoader, kept_batch_size: int | None) -> dict[str, Any]:
    """Return the keys of `loader` that the arguments set. A resumed run may have a batch size to keep."""
    options = _worker_options(args) | ({"tail": "drop"} if args.dataloader_drop_last else {})
    given, wanted = loader.given_config.loader, args.per_device_train_batch_size
    rows = given.global_batch_size // loader.world_size if given.global_batch_size else given.batch_size
    if all(phase.global_batch_size for phase in loader.config.phases):
        if wanted != _DEFAULT_BATCH_SIZE:
            refuse_argument(
                "per_device_train_batch_size", wanted, "each phase has its own", Option("data.phases")
            )
        return options
    if rows is None:
        if kept_batch_size not in (None, wanted):
            warn(
                f"The resumed run keeps its batch size of {kept_batch_size}, in place of "
                f"per_device_train_batch_size={wanted}. To change it, set "
                + Option("loader.batch_size", wanted)
                + ".",
                stacklevel=2,
            )
        return options | {"batch_size": kept_batch_size or wanted}
    if wanted not in (rows, _DEFAULT_BATCH_SIZE):
        key = "loader.global_batch_size" if given.global_batch_size else "loader.batch_size"
        raise ConfigError(
            f"per_device_train_batch_size is {wanted}, but " + Option(key) + f" gives each rank {rows}. "
            "Leave out one of them. To bound the memory of a forward pass, set "
            + Option("mb_spec.max_tokens_per_mb")
            + "."
        )
    return options


def evaluation_options(args: Any) -> dict[str, Any]:
    """Return the keys of an evaluation loader that the arguments set. None of them changes its loss."""
    if args.per_device_eval_batch_size == _DEFAULT_BATCH_SIZE:
        return _worker_options(args)
    return _worker_options(args) | {"batch_size": args.per_device_eval_batch_size, "global_batch_size": None}


def refuse_argument(name: str, value: Any, reason: str, option: Option) -> None:
    raise ConfigError(f"{name} is {value!r}, but {reason}. Leave it out, and set " + option + ".")


def check_arguments(args: Any, loader: PackedLoader) -> None:
    """Refuse the arguments that ask for other training batches than the loader's config gives."""
    _check_order(args, loader.config)
    _check_rows(args, loader)
    if args.auto_find_batch_size:
        reason = "a smaller batch would change the steps, where smaller micro-batches do not"
        refuse_argument("auto_find_batch_size", True, reason, Option("mb_spec.max_tokens_per_mb"))
    if args.accelerator_config.split_batches:
        reason = "each rank reads its own batches"
        refuse_argument("split_batches", True, reason, Option("loader.global_batch_size"))


def _check_order(args: Any, config: Config) -> None:
    reason, strategy = "the loader's config decides the order", args.train_sampling_strategy
    if args.data_seed not in (None, config.data.seed):
        refuse_argument("data_seed", args.data_seed, reason, Option("data.seed", args.data_seed))
    if getattr(args, "shuffle_dataset", False) and not config.data.shuffle:
        refuse_argument("shuffle_dataset", True, reason, Option("data.shuffle", True))
    if strategy == "sequential" and config.data.shuffle:
        refuse_argument("train_sampling_strategy", strategy, reason, Option("data.shuffle", False))
    if strategy not in ("random", "sequential"):
        raise ConfigError(
            f"train_sampling_strategy is {strategy!r}, but packed rows are full in any order. Leave it out. "
            "The loader evens out the work of the ranks, unless "
            + Option("loader.balance")
            + " says otherwise."
        )


def _check_rows(args: Any, loader: PackedLoader) -> None:
    """TRL's `max_length` is the width of a row if it packs, and else the length to which it truncates."""
    packing, reason = loader.config.packing, "the loader's config decides how samples are packed and cut"
    packs, limit = getattr(args, "packing", False), getattr(args, "max_length", None)
    if limit not in (None, _DEFAULT_MAX_LENGTH) and (
        limit != packing.max_input_seq_length
        if packs
        else all(limit < loader.feed.demands(exact).longest for exact in (False, True))
    ):
        refuse_argument("max_length", limit, reason, Option("packing.max_input_seq_length"))
    strategy = args.packing_strategy if packs else None
    if strategy == "wrapped" and packing.algorithm != "wrapped":
        refuse_argument("packing_strategy", strategy, reason, Option("packing.algorithm", "wrapped"))
    if strategy == "bfd_split" and packing.overlong != "split":
        refuse_argument("packing_strategy", strategy, reason, Option("packing.overlong", "split"))
    if getattr(args, "truncation_mode", "keep_start") != "keep_start":
        raise ConfigError(
            f"truncation_mode is {args.truncation_mode!r}, but a loader that truncates keeps the start of a "
            "sample. Leave it out."
        )


def check_collator(collator: Any) -> None:
    """Refuse a collator that may do more than pad, since a loader's batches never pass through it."""
    if collator is None or collator is transformers.default_data_collator:
        return
    if type(collator) not in _PADDING_COLLATORS or getattr(collator, "mlm", False):
        raise ConfigError(
            "data_collator would never be called, since the loader makes its own batches. Leave it out: "
            + Option("prepare.train_on")
            + " chooses the trained tokens, and the loader's transform= changes samples. For an ordinary "
            "eval_dataset, set trainer.data_collator afterwards."
        )


def check_deepspeed(plugin: Any, config: Config) -> None:
    """Refuse micro-batches under a DeepSpeed that would keep the gradients of only one of them."""
    import deepspeed

    spec = config.mb_spec
    if (
        (spec.max_tokens_per_mb or (spec.n_mbs or 1) * spec.n_mbs_divisor > 1)
        and loses_offloaded_gradients(deepspeed, plugin.zero_stage)
        and plugin.hf_ds_config.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
    ):
        raise ConfigError(
            f"DeepSpeed {deepspeed.__version__} loses the gradients of micro-batches under ZeRO-"
            f"{plugin.zero_stage} with offload_optimizer. Install DeepSpeed 0.19 or later, or leave out "
            + Option("mb_spec")
            + "."
        )
