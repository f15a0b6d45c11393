"""Completing a config with what a training framework has decided, and refusing what contradicts that."""

from collections.abc import Iterable, Mapping
from typing import Any

from streampack.config.load import ConfigLike, build_config
from streampack.config.schema import Config
from streampack.errors import ConfigError


def inputs_per_row(config: Config) -> int:
    """Return the width, less the last token if that only gives a target and then begins the next row."""
    return config.packing.max_input_seq_length - config.packing.has_extra_slot


def read_config(source: ConfigLike, overrides: Iterable[str], inputs: int, framework: str) -> Config:
    """Read a config whose rows have so many `inputs` unless it says otherwise. Its rows must not vary."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    config = build_config(source, overrides, default_width=inputs)
    if config.packing.has_extra_slot:
        config = build_config(source, overrides, default_width=inputs + 1)
    if config.packing.share_prefix:
        raise ConfigError(
            f"packing.share_prefix is set, but {framework} cannot attend in trees. Turn it off."
        )
    for at, phase in enumerate(config.phases):
        if phase.max_input_seq_length not in (None, config.packing.max_input_seq_length):
            raise ConfigError(
                f"data.phases.{at} has a width of its own, but {framework} keeps one for a whole job. Leave "
                "it out. To change the width, resume in a new job with allow_changes=True."
            )
        if phase.global_batch_size:
            raise ConfigError(
                f"data.phases.{at} has a global_batch_size, but {framework} decides each step's size. Leave "
                "it out."
            )
    return config


def with_settings(config: Config, settings: Mapping[str, Any], reason: str) -> Config:
    """Set these dotted keys. One to which the user has given another value is refused, for this `reason`."""
    for path, value in settings.items():
        name, key = path.split(".")
        section = getattr(config, name)
        if key in section.model_fields_set and (given := getattr(section, key)) not in (None, value):
            raise ConfigError(
                f"{config.key(path)} is {given!r}, but {reason}, which needs {value!r}. Leave it out."
            )
    return build_config(config, changes=settings)


def with_steps(
    config: Config,
    *,
    rows_per_pass: int,
    rows_per_step: int,
    world_size: int,
    hidden_size: int | None,
    reason: str,
) -> Config:
    """Have the loader plan the framework's own steps and passes, so that it can make their costs even."""
    sizes: dict[str, Any] = {"loader.global_batch_size": rows_per_step}
    if config.loader.batch_size:
        sizes = {"loader.batch_size": rows_per_step // world_size}
    passes = {
        "mb_spec.max_tokens_per_mb": rows_per_pass * config.packing.max_input_seq_length,
        "mb_spec.n_mbs": 1,
        "mb_spec.n_mbs_divisor": 1,
        "mb_spec.packing_algorithm": "auto",
    }
    if hidden_size and config.loader.cost is None:  # a dense layer's cost
        sizes["loader.cost"] = {"token": 12 * hidden_size, "attention": 1}
    return with_settings(config, sizes | passes, reason)


def for_validation(config: Config, *, endless: bool) -> Config:
    """Select the held-out samples, and replace the settings that were meant for training."""
    changes: dict[str, Any] = {"loader.batch_size": None, "loader.global_batch_size": None, "mb_spec": {}}
    if config.data.split in (None, "train"):
        if not config.data.holdout:
            raise ConfigError(
                "This loader is for validation, but its config may name the training data. Set data.holdout, "
                "or data.split: validation if the data has that split, or data.split: all if all of it is "
                "for validation."
            )
        changes["data.split"] = "validation"
    return build_config(config, changes=changes | {"loader.endless": endless})
