"""The saved state: where the stream stands, and what the stream is."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from streampack.config.schema import Config
from streampack.errors import StateError
from streampack.feed.feed import DataFacts
from streampack.plan.settings import PLAN_VERSION, plan_settings
from streampack.plan.stream import Cursor

STATE_VERSION = 1


def _changes(saved: Mapping[str, Any], ours: Mapping[str, Any], owner: str = "") -> list[str]:
    """Each key whose values differ, with both."""
    return [
        f"{owner}{key} is {saved.get(key, 'absent')!r} in the state and {value!r} now"
        for key, value in ours.items()
        if key not in saved or saved[key] != value
    ]


def make_state(config: Config, facts: DataFacts, cursor: Cursor) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "plan_version": PLAN_VERSION,
        "epoch": cursor.epoch,
        "position": cursor.position,
        "data": dataclasses.asdict(facts),
        "settings": plan_settings(config),
    }


def read_state(state: Any, config: Config, facts: DataFacts) -> Cursor:
    """The state's cursor, if the state belongs to this data and these settings."""
    ours = make_state(config, facts, Cursor(0, 0))
    advice = "Pass what PackedLoader.state_dict() returned."
    if not isinstance(state, Mapping):
        raise StateError(f"A loader's state is a dict, not {type(state).__name__}. {advice}")
    for key, value in ours.items():
        found = state.get(key)
        if not (
            isinstance(found, Mapping)
            if isinstance(value, dict)
            else type(found) is int and 0 <= found < 1 << 48
        ):
            raise StateError(f"The state's {key!r} is {found if key in state else 'absent'!r}. {advice}")
        if key.endswith("version") and found != value:
            raise StateError(
                f"The state has {key} {found}, and this release reads {value}. Upgrade Streampack."
            )
    changes = _changes(state["settings"], ours["settings"])
    changes += _changes(state["data"], ours["data"], "the data's ")
    if changes:
        raise StateError(
            f"The state belongs to another stream: {'; '.join(changes)}. Go back to the data and settings "
            "that it was saved with, or start without it."
        )
    return Cursor(state["epoch"], state["position"])
