"""The saved state: where the stream stands, and what the stream is.

Its keys never change. torch.distributed.checkpoint asks a fresh loader for its keys, and fails before any
code of ours runs if a checkpoint lacks one. So further content goes inside a value: it is JSON after the
fingerprint and a space.

A state is a dict of JSON types. It means something only together with the orders and packers that it names,
so those are stored formats too. All lower versions are read.

    version          3
    plan_version     2. A stored 1 marks a state that has no `run` and is only a position, which is converted
                     as it loads.
    epoch, position  the epoch, and the number of its packs that all ranks together have consumed
    data             the data's `fingerprint`, and some counts for error messages
    settings         a fixed set of the keys of `data` and `packing`, by their dotted names

Version 1 has no JSON after the fingerprint. A key of that object is left out if it would be empty, and an
unknown one is refused.

    raw              the names of the raw sources
    prepared         for each of those, the key of its shards in the cache, and a short digest of each thing
                     that they were made from
    settings         the other keys of `data` and `packing` that decide the plan, where they are not at their
                     defaults
    fields           which files the tokens and masks came from, if `data.fields` is set or could name another
                     array
    run              where the run stands, as `plan/saved.py` describes
    course           the latest changes of settings, ranks, place and step numbers, and the name of the log's
                     file with those before
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import ValidationError

from streampack.batch.compact import BatchShape
from streampack.catalog.known_files import SAVED_RECIPE
from streampack.catalog.prepared import Lease
from streampack.catalog.recipe import changed_recipe
from streampack.config.schema import Config
from streampack.errors import StateError
from streampack.formats.samples.tokens import token_names
from streampack.loader.feed.course_log import CourseLog
from streampack.loader.feed.feed import DataFacts, Feed
from streampack.plan.course import Course, Division
from streampack.plan.old_states import PlanOneRun, check_settings
from streampack.plan.progress import Cursor
from streampack.plan.saved import DataChangedError, SavedRun
from streampack.plan.settings import (
    changed_since,
    first_settings,
    later_settings,
    mixing_settings,
    plan_settings,
    shortened,
)
from streampack.plan.steps import RankLayout

Prepared = Sequence[tuple[str, Lease]]
STATE_FILE = "streampack_state.json"  # in a Trainer's checkpoint

# What is written. A `plan_version` of 1 marks a state that `old_states` converts.
_VERSIONS = {"version": 3, "plan_version": 2}
_ADDITIONS = {"settings", "prepared", "fields", "run", "raw", "course"}
_WIDTH, _MAX_LISTED = "packing.max_input_seq_length", 20
_ADVICE = "Pass what PackedLoader.state_dict() returned."


def token_fields(shape: BatchShape) -> str | None:
    """What a state records of `data.fields`: the files that tokens and masks are read from.

    It is "unset" for the default ones, and None if the data has no other field that could be read instead.
    """
    ours, usual = (
        {re.sub(r"(\.npy|\.json)+$", "", name.lower()) for name in names}
        for names in (shape.token_names, token_names({}))
    )
    if ours != usual:
        return ", ".join(sorted(ours - usual) or [f"not {name}" for name in sorted(usual - ours)])[:200]
    has_rivals = any(
        field.kind == "token" and not field.shape and np.dtype(field.dtype).kind != "f"
        for field in shape.fields.values()
    )
    return "unset" if has_rivals else None


def make_state(
    config: Config,
    feed: Feed,
    cursor: Cursor,
    bookmark: Callable[[], SavedRun],
    course: Course,
    log: CourseLog,
) -> dict[str, Any]:
    log.complete(config, course, run := bookmark())
    additions = {
        "settings": later_settings(config),
        "prepared": [lease.recipe for _, lease in feed.prepared],
        "fields": token_fields(feed.shape),
        "raw": [name for name, _ in feed.prepared],
        "run": run.model_dump(exclude_defaults=True),  # the order of its sources counts
        "course": course.saved(cursor),
    }
    data = dataclasses.asdict(feed.facts)
    used = {key: value for key, value in additions.items() if value}
    data["fingerprint"] += " " + json.dumps(used, separators=(",", ":"))
    return _VERSIONS | cursor._asdict() | {"data": data, "settings": first_settings(config)}


def shared_view(config: Config, feed: Feed, layout: RankLayout) -> dict[str, Any]:
    """All that the ranks of a job must agree on, but for their position."""
    view = {f"the data's {key}": value for key, value in dataclasses.asdict(feed.facts).items()}
    view |= {"data.fields": token_fields(feed.shape) or "unset"}
    view |= {f"loader.{key}": getattr(layout, key) for key in ("batch_size", "tail", "endless", "balance")}
    weights = shortened(feed.shape.loss_weights)
    view |= {"loader.loss_mean": feed.shape.loss_mean, "data.sources.loss_weight": weights}
    view |= mixing_settings(config)
    return view | plan_settings(config) | {f"mb_spec.{key}": value for key, value in config.mb_spec}


def _saved_recipes(state: Mapping[str, Any], facts: DataFacts, prepared: Prepared) -> list[str]:
    """The recipe that a state was saved with for each raw source. Empty if today's are the right ones."""
    data, additions = _take_additions(state["data"])
    saved, ours = additions.get("prepared", []), [lease.recipe for _, lease in prepared]
    if "run" in additions:  # raw sources may have come and gone
        by_name = dict(zip(additions.get("raw", []), saved, strict=False))
        saved = [by_name.get(name, lease.recipe) for name, lease in prepared]
    is_other = data.get("fingerprint") != facts.fingerprint and len(saved) == len(ours) and saved != ours
    return saved if is_other else []


class Resumable(Protocol):
    """As much of a `Feed` as reading a state takes."""

    facts: DataFacts
    shape: BatchShape
    prepared: list[tuple[str, Lease]]

    def carry_over(self, run: SavedRun | PlanOneRun) -> tuple[SavedRun, list[str]]: ...


class Restored(NamedTuple):
    cursor: Cursor
    run: SavedRun  # carried over to today's data and settings
    changes: list[str]
    course: Course  # up to the state
    saved: SavedRun  # before it was carried over


AnyFeed = TypeVar("AnyFeed", bound=Resumable)


def restore(
    state: Any,
    config: Config,
    feed: AnyFeed,
    reopen: Callable[[list[str]], AnyFeed],
    *,
    allow_changes: bool,
) -> tuple[AnyFeed, Restored]:
    """Read a state, and return the feed that goes on from it.

    A raw source resumes wherever it still gives the same shards. If an upgrade has made it give others,
    `reopen` is asked for a feed with the state's recipes, which finds the old ones or writes them again.
    """
    try:
        return feed, _read_state(state, config, feed, allow_changes)
    except DataChangedError:
        if not (recipes := _saved_recipes(state, feed.facts, feed.prepared)):
            raise
    feed = reopen(recipes)
    try:
        return feed, _read_state(state, config, feed, allow_changes)
    except DataChangedError:
        for recipe, (name, lease) in zip(recipes, feed.prepared, strict=True):
            if recipe != lease.recipe:
                raise changed_recipe(name, ["rules"], None) from None
        raise


def _read_state(state: Any, config: Config, feed: Resumable, allow_changes: bool) -> Restored:
    """Unless changes are allowed, the state must belong to this data and these settings."""
    _check_form(state)
    data, additions = _take_additions(state["data"])
    saved, ours = {**state["settings"], **additions.get("settings", {})}, plan_settings(config)
    if "fields" in additions:  # states of version 1 do not note them
        saved["data.fields"], ours["data.fields"] = additions["fields"], token_fields(feed.shape) or "unset"
    cursor = Cursor(state["epoch"], state["position"])
    try:
        if state["plan_version"] == 1:
            check_settings(saved, ours)
            run, _ = feed.carry_over(PlanOneRun.of(cursor, data.get("fingerprint"), saved))
            return Restored(Cursor(*run.cursor), run, [], Course.restored(None, cursor), run)
        old = SavedRun.model_validate(additions.get("run"))
        course = Course.restored(additions.get("course"), cursor)
    except ValidationError:
        raise _malformed(state["data"], "fingerprint") from None
    if cursor < old.cursor or cursor.epoch > old.cursor[0] + 1:  # planning the way there might never end
        raise StateError(
            f"The state's epoch and position are {tuple(cursor)}, but its sources stand at {old.cursor}. "
            "Load it as it was saved, and move on with `skip` or `set_epoch`."
        )
    run, in_sources = feed.carry_over(old)
    cursor, changes = Cursor(*run.cursor) if cursor == old.cursor else cursor, changed_since(saved, ours)
    if saved.get(_WIDTH) == ours[_WIDTH] and old.phase < len(config.widths):  # a phase may have its own
        changes += changed_since({"the width": old.width}, {"the width": config.widths[old.phase]})
    if (changes := changes + in_sources) and not allow_changes:
        raise StateError(
            f"The run has changed since the state was saved: {listed(changes)}. To go on with each source's "
            "unread samples under the new settings, pass allow_changes=True. Otherwise undo the changes."
        )
    return Restored(cursor, run, changes, course, old)


def last_division(state: Any) -> Division | None:
    """How the run of a state last divided its steps. None if it does not say, or is no sound state."""
    with contextlib.suppress(StateError, ValidationError):
        _check_form(state)
        entries = Course.restored(_take_additions(state["data"])[1].get("course"), Cursor(0, 0)).entries
        return entries[-1].division if entries else None
    return None


def listed(changes: list[str]) -> str:
    more = len(changes) - _MAX_LISTED
    return "; ".join(changes[:_MAX_LISTED]) + (f"; and {more:,} more" if more > 0 else "")


def _check_form(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"A loader's state is a dict, not {type(state).__name__}. {_ADVICE}")
    if "plan_version" not in state:
        for key, value in state.items():
            if isinstance(value, Mapping) and "plan_version" in value:
                raise StateError(
                    f"This is a whole checkpoint. Pass only the loader's part: checkpoint[{key!r}]."
                )
        keys = ", ".join(map(repr, list(state)[:5]))[:200] or "none"
        if "version" not in state:
            raise StateError(f"This is no loader's state; its keys are {keys}. {_ADVICE}")
    for key in ("version", "plan_version", "epoch", "position"):
        number = state.get(key)
        if type(number) is not int or not 0 <= number < 1 << 48:
            raise _malformed(state, key)
        if key in _VERSIONS and not 1 <= number <= _VERSIONS[key]:
            raise StateError(
                f"The state has {key} {number}, and this release reads up to {_VERSIONS[key]}. "
                "Upgrade Streampack."
            )
    for key in ("data", "settings"):
        if not isinstance(state.get(key), Mapping):
            raise _malformed(state, key)


def _malformed(state: Mapping[str, Any], key: str) -> StateError:
    return StateError(f"The state's {key!r} is {repr(state.get(key, 'absent'))[:200]}. {_ADVICE}")


def _take_additions(data: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The facts about the data with a bare fingerprint, and the additions that followed it."""
    fingerprint, _, text = str(data.get("fingerprint", "")).partition(" ")
    if not text:
        return dict(data), {}
    try:
        additions = json.loads(text)
    except (ValueError, RecursionError):
        additions = None
    if not isinstance(additions, dict) or not isinstance(additions.get("settings", {}), dict):
        raise _malformed(data, "fingerprint")
    recipes = additions.get("prepared", [])
    if not isinstance(recipes, list) or not all(
        SAVED_RECIPE.fullmatch(each) if isinstance(each, str) else False for each in recipes
    ):
        raise _malformed(data, "fingerprint")
    if not isinstance(names := additions.get("raw", []), list) or not all(
        type(name) is str for name in names
    ):
        raise _malformed(data, "fingerprint")
    if unknown := sorted(additions.keys() - _ADDITIONS):
        raise StateError(
            f"The state holds {unknown[0]!r}, which this release does not know. Upgrade Streampack."
        )
    return {**data, "fingerprint": fingerprint}, additions
