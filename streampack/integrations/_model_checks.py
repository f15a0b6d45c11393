"""What all trainers do to a loader before its first batch."""

import warnings
from typing import Any

from streampack.errors import ConfigError
from streampack.loader.loader import PackedLoader
from streampack.models.probe import UnrunnableModelError
from streampack.models.tokenizer import WrongTokenizerError


def probe_for_trainer(loader: PackedLoader, model: Any) -> None:
    """A trainer may call its model in ways of its own, so one that the probe cannot run is not refused."""
    try:
        loader.set_model(model)
    except UnrunnableModelError as error:
        warnings.warn(
            f"{error} Training goes on with {loader.input_form.name}, and nothing has shown that they keep "
            "this model's samples apart. Once you have checked that, pass probe=False.",
            stacklevel=2,
        )


def check_trainer_tokenizer(loader: PackedLoader, tokenizer: Any, model: Any) -> None:
    try:
        loader.check_tokenizer(tokenizer, model=model)
    except WrongTokenizerError as error:
        raise ConfigError(f"{error} If this is meant, pass check_tokenizer=False.") from None
