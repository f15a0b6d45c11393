"""A `Trainer` whose loaders divide rows among ranks, in place of Accelerate's own context parallelism.

That one drops the attention mask, so packed samples would see each other. Only its mesh is used.
"""

import contextlib
from typing import Any

from transformers import Trainer

from streampack.errors import ConfigError
from streampack.loader.loader import PackedLoader


class LoaderPlaces(Trainer):
    """Sees to it that each loader has this process's place among the ranks."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator._prepare_cp = _unchanged  # it would hook into the model's attention

    def _prepare_context_parallel_inputs(self, model: Any, inputs: Any) -> Any:
        return contextlib.nullcontext, inputs

    def _place(self, loader: PackedLoader, name: str) -> None:
        """Give a loader without a mesh the one that divides rows, if any, and refuse a wrong place."""
        if self.get_sp_size() > 1:
            raise ConfigError(
                "sp_size chooses DeepSpeed's sequence parallelism, which does not keep packed samples apart. "
                "Set cp_size instead, or give the loader a mesh with a cp dimension."
            )
        trained = self.train_dataset.input_form if isinstance(self.train_dataset, PackedLoader) else None
        if loader.input_form.mesh is None and self.get_cp_size() > 1:
            loader.set_mesh(self.accelerator.torch_device_mesh)
        elif loader.input_form.mesh is None and trained is not None and trained.context_size > 1:
            loader.set_mesh(trained.mesh)
        tp_size, parts = self.get_tp_size(), loader.input_form.context_size
        place = self.args.process_index // tp_size, self.args.world_size // tp_size
        if loader.input_form.mesh is None and (loader.rank, loader.world_size) != place:
            raise ConfigError(
                f"{name} is rank {loader.rank} of {loader.world_size}, but this process is data-parallel "
                "rank {0} of {1}. Make the loader with mesh=, or with rank={0}, world_size={1}.".format(
                    *place
                )
            )
        if loader.world_size * parts != place[1] or self.get_cp_size() not in (1, parts):
            raise ConfigError(
                f"The mesh of {name} has {loader.world_size} data-parallel times {parts} context-parallel "
                f"ranks, but Trainer averages gradients over {place[1]}, with a cp_size of "
                f"{self.get_cp_size()}. Give the loader a mesh of all ranks, whose tp is the model's."
            )

    def _refuse_other_data(self, name: str) -> None:
        if self.get_cp_size() > 1:
            raise ConfigError(f"cp_size is set, but {name} is no PackedLoader, so nothing divides its rows.")


def _unchanged(*given: Any) -> Any:
    return given
