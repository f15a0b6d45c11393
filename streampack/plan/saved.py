"""A standing as it is saved and sent, with enough of the settings to say later what has changed."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from streampack.plan.cursor_text import as_text
from streampack.plan.planner import Planner
from streampack.plan.progress import Progress

_Count = Annotated[int, Field(ge=0, lt=2**60)]


class _Saved(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class SavedSource(_Saved):
    tokens: _Count  # consumed, in the whole run
    passes: float  # likewise. It is for people: the cursor decides.
    size: _Count  # the tokens of a pass
    shards: tuple[_Count, str]  # their number and digest
    settings: dict[str, float | str]
    cursor: str


class SavedRun(_Saved):
    cursor: tuple[_Count, _Count]
    tokens: tuple[_Count, _Count, _Count, _Count]  # of the run, the epoch, its weighted sources, the phase
    phase: _Count
    width: _Count
    past: str  # a digest of the phases that have ended
    phase_length: _Count | None
    packing: str  # a digest of all else that decides how samples are packed
    settings: str  # a digest of all data and settings
    lineage: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
    sources: dict[str, SavedSource]  # in the config's order
    retired: dict[str, SavedSource] = {}  # those that have left the config, and may come back


def passes_of(plan: Planner, at: Progress, number: int) -> float:
    source = at.sources[number]
    tokens = source.pass_tokens and plan.phases[at.phase].packers[number].totals_per_pass.tokens
    return round(source.passes + min(source.pass_tokens / max(tokens, 1), 1.0), 4)


def save(plan: Planner, at: Progress, lineage: str, retired: Mapping[str, SavedSource]) -> SavedRun:
    identity, phase = plan.identity, plan.phases[at.phase]
    sources = {
        name: SavedSource.model_construct(
            tokens=source.tokens,
            passes=passes_of(plan, at, number),
            size=phase.packers[number].totals_per_pass.tokens,
            shards=identity.shards[number],
            settings=settings,
            cursor=as_text(source, plan.unread(at, number)),
        )
        for number, (name, source, settings) in enumerate(
            zip(plan.names, at.sources, identity.of_sources(at.phase), strict=True)
        )
    }
    return SavedRun(
        cursor=at.cursor,
        tokens=(at.tokens, at.epoch_tokens, at.weighted_tokens, at.phase_tokens),
        phase=at.phase,
        width=phase.width,
        past=identity.past(at.phase),
        phase_length=phase.tokens,
        packing=identity.packing,
        settings=identity.settings,
        lineage=lineage,
        sources=sources,
        retired=dict(retired),
    )
