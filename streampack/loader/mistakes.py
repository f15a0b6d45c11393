"""What to tell somebody who uses a loader as they would a torch DataLoader."""

import inspect
import sys
from collections.abc import Mapping

from streampack.config.prepare import PrepareConfig
from streampack.config.schema import DataConfig, LoaderConfig, MicroBatchConfig, PackingConfig
from streampack.config.section import Section
from streampack.errors import ConfigError, did_you_mean

NO_DATASET = (
    "A PackedLoader is a data loader already, so it cannot be indexed or put into a DataLoader. In place of "
    "transformers' Trainer, use streampack.integrations.trainer.PackedTrainer. In a loop of your own, "
    "iterate over it, and set its workers with loader.num_workers. If you need a DataLoader of your own, use "
    "DataLoader(streampack.PackedDataset(config), batch_size=None)."
)
_SECTIONS: dict[str, type[Section]] = {
    "prepare": PrepareConfig,
    "mb_spec": MicroBatchConfig,
    "packing": PackingConfig,
    "data": DataConfig,
    "loader": LoaderConfig,
}
# By the argument's name. Where sections share a key, the last one has it.
_KEYS = {key: f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields} | {
    "drop_last": "loader.tail",
    "max_length": "packing.max_input_seq_length",
    "max_seq_length": "packing.max_input_seq_length",
}


def refuse_settings(arguments: Mapping[str, object], loader: type) -> None:
    """Refuse keyword arguments that a loader does not take, and name the config's key where there is one."""
    for name in arguments:
        if key := _KEYS.get(name):
            raise TypeError(
                f"{name} is no argument of a loader. Set {key} in the config, or pass "
                f'streampack.load_config(config, ["{key}=..."]).'
            )
        known = list(inspect.signature(loader).parameters)[:-1]  # the last takes these arguments
        raise TypeError(f"{name} is no argument of a loader.{did_you_mean(name, known)}")


def refuse_length_for_lightning() -> None:
    """Call it in `__len__`. Lightning has no hook for a loader, so it is known by the module that asks."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith(("lightning.", "lightning_fabric.")):
        raise ConfigError(
            "Lightning would keep this epoch's length for all, and so cut longer epochs short. It would not "
            "probe the model either. Give it a streampack.integrations.lightning.PackedDataModule."
        )
