"""A digest of what the registered shapes make of an input, for shapes whose code does not tell."""

import contextlib
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.records.record import singly
from streampack.records.shapes.columns import ColumnReader
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.shapes.values import snake_name
from streampack.storage.files import Storage
from streampack.write.inputs.files import Input
from streampack.write.inputs.formats import InputReader


@contextlib.contextmanager
def fixed_randomness(seed: int) -> Iterator[None]:
    """A shape that draws from `random` or `numpy.random` gets the same numbers in every pass and process."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def output_digest(source: Input, config: PrepareConfig, storage: Storage) -> str | None:
    """Return None if no registered shape takes any of the input's records. The writer reports bad ones."""
    reader = ColumnReader(config, list(map(snake_name, (*config.keep, *config.per_sample))))
    digest, is_used = xxh3_128(), False
    for number, record in enumerate(_records(source, config, storage)):
        try:
            output, _, shape = reader.read(record)
        except (InputError, ConfigError) as error:
            output, shape = {}, str(error)
        if shape is not None:
            digest.update(json.dumps([number, shape, output], skipkeys=True, default=_plain).encode())
            is_used = True
    return digest.hexdigest() if is_used else None


def _records(source: Input, config: PrepareConfig, storage: Storage) -> Iterator[Mapping[str, Any]]:
    for record in singly(InputReader(storage, config, ShapeReader(config), []).read(source)):
        value = {"messages": record.value} if isinstance(record.value, list) else record.value
        if record.fault is None and isinstance(value, Mapping):
            yield value


def _plain(value: Any) -> Any:
    """Return a value that JSON can spell. The `repr` of an array or a picture leaves its content out."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    content = value.tobytes() if hasattr(value, "tobytes") else value
    return xxh3_128(content).hexdigest() if isinstance(content, bytes | bytearray) else repr(value)
