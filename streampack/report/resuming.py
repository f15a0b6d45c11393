"""A loader's saved state, from which a report then counts."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from streampack.batch.compact import BatchShape
from streampack.errors import StateError
from streampack.loader.feed.feed import DataFacts
from streampack.loader.feed.state import STATE_FILE, read_state
from streampack.plan.changes import carried_over
from streampack.plan.planner import Planner
from streampack.plan.saved import SavedRun
from streampack.plan.stream import MixedStream

_MOST_BYTES = 64 << 20
_FIX = f"Name a file with `json.dumps(loader.state_dict())`, or a checkpoint folder with a {STATE_FILE}."


@dataclasses.dataclass(frozen=True)
class SourceProgress:
    name: str
    tokens: int
    passes: float
    retired: bool  # it has left the config


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    file: str
    epoch: int
    position: int  # the packs of that epoch that have been consumed
    changes: list[str]
    sources: list[SourceProgress]


@dataclasses.dataclass
class _PlannedFeed:
    plan: Planner
    facts: DataFacts
    shape: BatchShape

    def carry_over(self, run: SavedRun) -> tuple[SavedRun, list[str]]:
        return carried_over(self.plan, run)


def load_state(path: Path) -> tuple[str, Any]:
    """The file that a path means, and its JSON."""
    file = path / STATE_FILE if path.is_dir() else path
    try:
        with file.open("rb") as opened:
            return str(file), json.loads(opened.read(_MOST_BYTES))
    except OSError as error:
        raise StateError(f"Cannot read the state {file}: {error.strerror}. {_FIX}") from None
    except json.JSONDecodeError as error:
        raise StateError(f"{file} is not JSON: line {error.lineno}, column {error.colno}. {_FIX}") from None
    except (ValueError, RecursionError):
        raise StateError(f"{file} is not JSON. {_FIX}") from None


def go_on_from(
    stream: MixedStream, shape: BatchShape, file: str, state: Any
) -> tuple[MixedStream, Checkpoint]:
    """The stream that a loader follows after `load_state_dict(state, allow_changes=True)`."""
    plan, sources = stream.plan, list[SourceProgress]()
    cursor, run, changes = read_state(state, plan.config, _PlannedFeed(plan, DataFacts.of(plan), shape), True)
    if run:
        stream = MixedStream(plan, run)
        now = stream.saved_at(cursor)
        sources = [
            SourceProgress(name, own.tokens, own.passes, name in now.retired)
            for name, own in (now.sources | now.retired).items()
        ]
    return stream, Checkpoint(file, *cursor, changes, sources)
