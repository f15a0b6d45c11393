"""Words for a value that a setting refuses. They need no schema, so any section can use them."""

import re
from collections.abc import Mapping
from typing import Any

from streampack.errors import did_you_mean, without_users

_SECRET = re.compile("secret|token$|password|key$|options|auth|credential")


def show(path: str, value: Any) -> str:
    """A value for a message: short, and without what may be a credential."""
    if _SECRET.search(path.lower()):
        return "set"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: ..." for key in list(value)[:6]) + "}"
    if isinstance(value, list | tuple):
        return (
            "[" + ", ".join(show(path, item) if isinstance(item, str) else "..." for item in value[:4]) + "]"
        )
    if isinstance(value, str) and "://" in value:  # once it is cut short, its password would not be found
        value = without_users(value).partition("?")[0]
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def why_refused(path: str, error: Mapping[str, Any]) -> str:
    """Return one of pydantic's errors as the words that follow the setting's name: " is 0: it must ..."."""
    kind, value = error["type"], error["input"]
    reason = error["msg"].removeprefix("Value error, ")
    if kind == "model_type":
        reason = "it must hold keys and their values"
    reason = re.sub("^(Input|String) should", "it must", reason)
    choices = re.findall(r"'(\w+)'", reason) if kind == "literal_error" else []
    return f" is {show(path, value)}: {reason}.{did_you_mean(str(value), choices)}"
