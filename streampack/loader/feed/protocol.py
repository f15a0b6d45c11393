"""What trainers and data workers say to each other. No request names a path, and none is ever unpickled."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from xxhash import xxh3_64

from streampack import __version__
from streampack.batch.compact import BatchShape
from streampack.config.schema import Config, MicroBatchConfig
from streampack.errors import ConfigError
from streampack.loader.feed.feed import DataFacts, Demands
from streampack.loader.feed.schedule import Layout
from streampack.plan.opened import SourceShare
from streampack.plan.overlong import OverlongCounts
from streampack.plan.saved import SavedRun
from streampack.plan.settings import digest, mixing_settings, plan_settings
from streampack.storage.urls import redact

# The protocol's version is the release. Two releases may pack the same data differently, so ranks that were
# served by both would repeat some samples and lose others.
PREFIX = f"/v{__version__}/"
TOKEN_VARIABLE = "STREAMPACK_TOKEN"
CHECKSUM_HEADER = "Streampack-Checksum"
EPOCH_PACKS_HEADER = "Streampack-Epoch-Packs"
# A trainer may leave these to the workers, which have the sources.
OPTIONAL_SETTINGS = ("data.fields", "data.split", "data.sources", "data.holdout", "data.exclude")
_MAX_TOKEN_BYTES = 1024

_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Whole = Annotated[int, Field(ge=0, lt=2**31)]
_Position = Annotated[int, Field(ge=0, lt=2**48)]


class Request(BaseModel):
    """Names the stream. Without a fingerprint, it is only good for asking what a worker serves."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, hide_input_in_errors=True)

    fingerprint: str | None
    settings: dict[str, Any]
    origin: SavedRun | None = None  # the restored run that the stream goes on from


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
    run: SavedRun


class RankRequest(Request):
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


class BatchRequest(RankRequest):
    fingerprint: str
    epoch: _Whole
    position: _Position
    steps: _Count
    layout: Layout = "packed"  # in which micro-batches are counted


class Description(BaseModel):
    facts: DataFacts
    source_names: list[str]
    shape: BatchShape
    steps: _Count  # the most in one answer
    demands: Demands  # as far as they are known without reading indexes
    optional_settings: dict[str, Any]  # the worker's values of those that a trainer may leave out


class DemandsAnswer(BaseModel):
    demands: Demands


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
