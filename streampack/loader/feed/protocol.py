"""What trainers and data workers say to each other. No request names a path, and none is ever unpickled.

A new key in a request needs a default, so that older trainers are still served.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from xxhash import xxh3_64

from streampack.batch.compact import BatchShape
from streampack.config.schema import Config, MicroBatchConfig
from streampack.errors import ConfigError
from streampack.loader.feed.feed import DataFacts, Demands
from streampack.plan.opened import SourceShare
from streampack.plan.overlong import OverlongCounts
from streampack.plan.saved import SavedRun
from streampack.plan.settings import digest, mixing_settings, plan_settings
from streampack.storage.urls import redact

PREFIX = "/v1/"
TOKEN_VARIABLE = "STREAMPACK_TOKEN"
CHECKSUM_HEADER = "Streampack-Checksum"
EPOCH_PACKS_HEADER = "Streampack-Epoch-Packs"
# A trainer may leave these to the workers, which have the sources.
OPTIONAL_SETTINGS = (
    "data.sources.weight",
    "data.fields",
    "data.split",
    "data.sources",
    "data.holdout",
    "data.exclude",
)
_MAX_TOKEN_BYTES = 1024

_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Whole = Annotated[int, Field(ge=0, lt=2**31)]
_Position = Annotated[int, Field(ge=0, lt=2**48)]


class Request(BaseModel):
    """Names the stream. Without a fingerprint, it is only good for asking what a worker serves."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, hide_input_in_errors=True)

    fingerprint: str | None
    settings: dict[str, Any]
    origin: SavedRun | None = None  # under plan 2, the restored run that the stream goes on from


class CountRequest(Request):
    fingerprint: str
    epoch: _Whole
    limit: _Position | None = None


class StandingRequest(Request):
    fingerprint: str
    epoch: _Whole
    position: _Position


class CarryRequest(Request):
    fingerprint: str
    run: SavedRun


class DemandsRequest(Request):
    fingerprint: str
    exact: bool


class SummaryRequest(Request):
    traced: bool = False  # whether the trainer takes the count of lost targets


class DealRequest(Request):
    """One rank's part of the stream. Nothing in it is taken from the worker's own config."""

    rank: _Whole
    world_size: _Count
    batch_size: _Count
    tail: Literal["pad", "drop"]
    endless: bool
    balance: Literal["none", "kk"]
    mb_spec: MicroBatchConfig
    pad_token_id: _Whole | None
    on_error: Literal["error", "skip"]


class BatchRequest(DealRequest):
    fingerprint: str
    epoch: _Whole
    position: _Position
    steps: _Count
    padded: bool = False  # whether micro-batches are counted as padded rows
    unshared: bool = False  # or as rows without trees
    extras: bool = False  # whether the trainer takes groups, each pack's epoch and each step's totals
    traced: bool = False  # whether it takes each sample's origin
    pictures: bool = False  # whether it processes pictures


class Description(BaseModel):
    facts: DataFacts
    sources: list[tuple[str, float | None]]  # name and weight
    shape: BatchShape
    steps: _Count  # the most in one answer


class MixedDescription(Description):
    mixing: dict[str, Any] = {}  # under plan 2, the settings that a trainer may leave out


class DemandsAnswer(BaseModel):
    demands: Demands | None = None
    traces: bool = False  # whether the worker can tell each sample's origin


class PackCount(BaseModel):
    packs: Annotated[int, Field(ge=0)]


class RunAnswer(BaseModel):
    run: SavedRun
    changes: list[str] = []
    problem: str | None = None  # why the run cannot go on


class RunEnd(BaseModel):
    end: tuple[_Whole, _Position] | None


class Summary(BaseModel):
    overlong: OverlongCounts
    sources: tuple[SourceShare, ...]


class Problem(BaseModel):
    """The body of every answer that is not a success."""

    reason: str
    message: str
    planned: int = 0  # with the reason `planning`: the segments that are done


def stream_settings(config: Config) -> dict[str, Any]:
    reading: dict[str, Any] = {
        "data.fields": dict(config.data.fields),
        "data.split": config.data.split or "train",
    }
    if config.plan_version > 1:
        data = config.data
        # Exclusions are known by their last parts here, and by what they leave out in the fingerprint.
        reading |= {
            "data.holdout": data.holdout,
            "data.exclude": digest([redact(each).rpartition("/")[2] for each in data.exclude]),
        }
    return {"plan_version": config.plan_version} | plan_settings(config) | mixing_settings(config) | reading


def checksum(request: bytes, answer: Iterable[Any]) -> str:
    """Covers the request too, so that a sound answer to another question is not taken."""
    digest = xxh3_64(request)
    for buffer in answer:
        digest.update(buffer)
    return digest.hexdigest()


def read_token(file: str | None) -> str | None:
    """The bearer token from the file, else from the environment."""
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
