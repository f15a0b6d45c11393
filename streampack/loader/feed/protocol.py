"""What trainers and data workers say to each other. No request names a path, and none is ever unpickled."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from xxhash import xxh3_64

from streampack import __version__
from streampack.base.checks import check
from streampack.batch.compact import BatchShape
from streampack.config.schema import Config, LossMean, LossWeight, MicroBatchConfig
from streampack.errors import ConfigError
from streampack.loader.feed.feed import DataFacts, Demands
from streampack.loader.feed.schedule import Layout
from streampack.loader.feed.sketches import SourceSketch
from streampack.plan.costs import CostModel
from streampack.plan.old_states import PlanOneRun
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import SourceShare
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.settings import digest, mixing_settings, plan_settings
from streampack.storage.urls import redact

# The protocol's version is the release. Two releases may pack the same data differently, so ranks that were
# served by both would repeat some samples and lose others.
PREFIX = f"/v{__version__}/"
TOKEN_VARIABLE = "STREAMPACK_TOKEN"
CHECKSUM_HEADER = "Streampack-Checksum"
SIGNATURE_HEADER = "Streampack-Signature"  # in place of the checksum, in the answer to a signed request
EPOCH_PACKS_HEADER = "Streampack-Epoch-Packs"
# A trainer may leave these to the workers, which have the sources.
OPTIONAL_SETTINGS = ("data.fields", "data.split", "data.sources", "data.holdout", "data.exclude")
_MAX_TOKEN_BYTES = 1024
_SIZE_BYTES = 8

_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Whole = Annotated[int, Field(ge=0, lt=2**31)]
_Position = Annotated[int, Field(ge=0, lt=2**48)]


class Request(BaseModel):
    """Names the stream. Without a fingerprint, it is only good for asking what a worker serves."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, hide_input_in_errors=True)

    fingerprint: str | None
    settings: dict[str, Any]
    origin: SavedRun | None = None  # the restored run that the stream goes on from
    global_batch_size: _Count = 1  # which decides the lanes of large sources


class CountRequest(Request):
    fingerprint: str
    epoch: _Whole
    limit: _Position | None = None


class ProgressRequest(Request):
    fingerprint: str
    epoch: _Whole
    position: _Position


class CarryRequest(Request):
    fingerprint: str
    run: SavedRun | PlanOneRun


class RankRequest(Request):
    """One rank's part of the stream. What it holds is never taken from the worker's own config."""

    rank: _Whole
    world_size: _Count
    batch_size: _Count
    tail: Literal["pad", "drop"]
    endless: bool
    balance: Literal["auto", "none", "kk"]
    mb_spec: MicroBatchConfig
    pad_token_id: _Whole | None
    on_error: Literal["error", "skip"]
    loss_mean: LossMean = "token"
    loss_weights: list[LossWeight] | None = None  # None if the trainer leaves its sources to the worker


class BatchRequest(RankRequest):
    fingerprint: str
    epoch: _Whole
    position: _Position
    steps: _Count
    layout: Layout = "packed"  # in which micro-batches are counted
    costs: tuple[_Whole, _Whole, _Whole] = CostModel()  # by which packs are dealt


class StreamStart(BaseModel):
    """What depends on the run that a stream goes on from, since that decides which paths are one source."""

    run: SavedRun  # where the stream begins
    shares: tuple[SourceShare, ...]
    max_steps: _Count  # in one answer, for any rank


class Description(BaseModel):
    facts: DataFacts
    start: StreamStart  # of a new run
    shape: BatchShape
    steps: _Count  # the most that make one task for this rank
    demands: Demands  # as far as they are known without reading indexes
    overlong: OverlongCounts | None  # None if many indexes would have to be read for it
    optional_settings: dict[str, Any]  # the worker's values of those that a trainer may leave out
    sources: list[SourceSketch]


class DemandsAnswer(BaseModel):
    demands: Demands


class OverlongAnswer(BaseModel):
    overlong: OverlongCounts


class PackCount(BaseModel):
    packs: Annotated[int, Field(ge=0)]


class CarryAnswer(BaseModel):
    start: StreamStart | None = None
    changes: list[str] = []
    problem: str = ""  # without a start, why the run cannot go on


class RunEnd(BaseModel):
    end: tuple[_Whole, _Position] | None


class Problem(BaseModel):
    """The body of every answer that is not a success."""

    reason: str
    message: str
    planned: int = 0  # with the reason `planning`: a number that grows with the work that is done
    clock: Annotated[int, Field(ge=0, lt=2**36)] = 0  # with the reason `stale`: the worker's time, in seconds


def stream_settings(config: Config) -> dict[str, Any]:
    """The settings that a trainer and its workers must agree on, by dotted key."""
    data = config.data
    reading = {
        "data.fields": dict(data.fields),
        "data.split": data.split or "train",
        "data.holdout": data.holdout,
        # Exclusions are known by their last parts here, and by what they leave out in the fingerprint.
        "data.exclude": digest([redact(each).rpartition("/")[2] for each in data.exclude]),
    }
    return plan_settings(config) | mixing_settings(config) | reading


def version_problem(side: str) -> str:
    """The message for a route that a worker lacks. `side` is who says it: "trainer" or "worker"."""
    return (
        f"The {side} runs Streampack {__version__}, whose requests go by POST to {PREFIX}. Run the same "
        "release on both the trainer and the worker. If you do, check service.urls."
    )


def join_answer(batches: list[Any], updates: bytes) -> list[Any]:
    """The buffers of an answer with batches: their wire form, their updates, and the updates' size."""
    return [*batches, updates, len(updates).to_bytes(_SIZE_BYTES, "little")]


def split_answer(body: bytes) -> tuple[memoryview, bytes]:
    """The batches' wire form, which is not copied, and the updates."""
    start = len(body) - _SIZE_BYTES - int.from_bytes(body[-_SIZE_BYTES:], "little")
    check(start >= 0, "it is cut short")
    return memoryview(body)[:start], body[start:-_SIZE_BYTES]


def cursors_after(steps: np.ndarray, end: Cursor) -> list[Cursor]:
    """Every place where a loader may stand after one of some steps. They have an update each."""
    return list(dict.fromkeys([*map(Cursor, steps["epoch"].tolist(), steps["position"].tolist()), end]))


def checksum(request: bytes, answer: Iterable[Any]) -> str:
    """The digest of an answer. It covers the request too, so that one to another request is not taken."""
    hasher = xxh3_64(request)
    for buffer in answer:
        hasher.update(buffer)
    return hasher.hexdigest()


def read_token(file: str | None) -> str | None:
    """The token from the file, else from the environment."""
    if file is None:
        if not (data := os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))):
            return None
    else:
        try:
            with Path(file).expanduser().open("rb") as opened:
                data = opened.read(2 * _MAX_TOKEN_BYTES)
        except OSError as error:  # without the name, which may be the token itself, given by mistake
            raise ConfigError(f"Cannot read the token file: {error.strerror}. Check its path.") from None
    if not re.fullmatch(rb"[!-~]{1,%d}" % _MAX_TOKEN_BYTES, data.strip()):
        raise ConfigError(
            f"{'The token file' if file else '$' + TOKEN_VARIABLE} must hold 1 to {_MAX_TOKEN_BYTES} ASCII "
            "characters without spaces. Make a token with `openssl rand -hex 32`."
        )
    return data.strip().decode()
