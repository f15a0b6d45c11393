"""Weights that are set while a run goes on.

They take the place of the config's until a phase with weights of its own begins. An epoch keeps its tokens.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from streampack.errors import ConfigError, did_you_mean
from streampack.plan.planner import Planner
from streampack.plan.policy import check_policy
from streampack.plan.progress import Progress
from streampack.plan.saved import SavedRun


def _as_weight(name: str, value: Any) -> float:
    try:
        weight = math.nan if isinstance(value, bool | str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for several numbers
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(
            f"set_weights gives {name} the weight {repr(value)[:80]}. A weight is a finite number, 0 or more."
        )
    return weight


def listed_weights(weights: Mapping[str, Any] | None, names: Sequence[str]) -> tuple[float, ...]:
    """Return a user's weights in the order of the sources' names. None gives an empty tuple."""
    if weights is None:
        return ()
    if not isinstance(weights, Mapping):
        raise ConfigError(
            f"set_weights got a {type(weights).__name__}. Pass a dict of weights by source name, such as "
            "dict(zip(loader.source_names, weights))."
        )
    for name in weights.keys() - set(names):
        raise ConfigError(
            f"set_weights names {name!r}, which is no source.{did_you_mean(str(name), names)} The sources "
            f"are {', '.join(names[:20])}. Paths need a name in data.sources to be weighted apart."
        )
    listed = tuple(_as_weight(name, weights.get(name, 0)) for name in names)
    if not any(listed):
        raise ConfigError("set_weights got no weight above 0. Give a source one, or None for the config's.")
    return listed


def with_weights(planner: Planner, phase: int = 0, weights: tuple[float, ...] = ()) -> Planner:
    """Return a planner that has these weights from a phase on, and no others that were set.

    It shares all that this one has read and packed.
    """
    if not weights and not any(each.set_weights for each in planner.phases):
        return planner
    steered, configs = copy.copy(planner), planner.config.phases
    steered.phases = [each.as_configured for each in planner.phases]
    for number in range(phase, len(configs)) if weights else ():
        if number > phase and configs[number].weights is not None:
            break
        configured = steered.phases[number]
        unchecked = [
            shard
            for source, demand, weight in zip(
                planner.catalog.sources, configured.demands, weights, strict=True
            )
            if weight and not (demand.weight or demand.passes)
            for shard in source.shards
        ]
        if unchecked:
            check_policy(planner.pieces.at(configured.width), unchecked)
        steered.phases[number] = configured.with_weights(weights)
    return steered


def steer(planner: Planner, at: Progress, weights: tuple[float, ...]) -> tuple[Planner, Progress]:
    """Return the planner and the progress from which the next pack has these weights, or else the config's.

    Each source stays as far behind its share as it was, so a small weight holds however often it is set.
    """
    if planner.config.is_validation:
        raise ConfigError("A validation loader reads each sample once, so it has no weights to set.")
    if len(weights) not in (0, len(planner.names)):
        raise ConfigError(f"There are {len(weights)} weights for {len(planner.names)} sources.")
    if len(ahead := planner.advance(at, 1)):
        at = ahead.before  # which is in the next phase, if the last pack ended one
    steered = with_weights(planner, at.phase, weights)
    if weights and steered.phases[at.phase].is_exhausted(at.sources) and not planner.is_over(at):
        names = [name for name, weight in zip(planner.names, weights, strict=True) if weight]
        raise ConfigError(
            f"set_weights leaves nothing to read, since {', '.join(names[:20])} had max_passes already. "
            "Give another source a weight."
        )
    if weights:
        at = dataclasses.replace(at, weighted_tokens=at.epoch_tokens)
    return steered, steered.past_an_empty_rest(steered.weighed(at))


def kept_weights(
    planner: Planner, saved: SavedRun, phase: int, old_names: Sequence[str | None], changes: list[str]
) -> tuple[float, ...]:
    """Return the weights that a saved run had set, unless the config's own mix has been edited since."""
    if not saved.weights:
        return ()

    def amounts(settings: Mapping[str, float | str]) -> list[float | str | None]:
        return [settings.get("weight"), settings.get("passes")]

    before = {name: amounts(source.settings) for name, source in saved.sources.items()}
    now = dict(zip(old_names, map(amounts, planner.identity.of_sources(phase)), strict=True))
    if before != now or phase != saved.phase or len(saved.weights) != len(old_names):
        changes.append("the config's weights take the place of those from set_weights")
        return ()
    by_name: dict[str | None, float] = dict(zip(saved.sources, saved.weights, strict=True))
    return tuple(by_name[name] for name in old_names)
