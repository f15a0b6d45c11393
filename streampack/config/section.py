"""The base of every group of settings."""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from streampack.errors import safe_text


class _Shown:
    """Stands for a value in a `repr`."""

    def __init__(self, value: Any) -> None:
        self._text = safe_text(repr(value))

    def __repr__(self) -> str:
        return self._text


def descriptions(section: type[BaseModel]) -> dict[str, str]:
    """Return the docstring below each setting. Pydantic would parse the source for them in every process."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(section))).body
    except OSError:  # it is installed without its source
        return {}
    found = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def _describe_settings(schema: dict[str, Any], section: type[BaseModel]) -> None:
    for name, text in descriptions(section).items():
        schema["properties"][name]["description"] = text


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, json_schema_extra=_describe_settings
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_empty(cls, value: Any) -> Any:
        return {} if value is None else value  # a YAML section with nothing under it

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Any option may hold a URL, so `repr` and `str` show none with its password or signature."""
        for name, value in super().__repr_args__():
            yield name, value if isinstance(value, Section) else _Shown(value)
