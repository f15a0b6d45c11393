"""What a data worker takes on, and how it says no."""

import dataclasses

from streampack.errors import StreampackError
from streampack.loader.feed.protocol import Problem

MAX_REQUEST_BYTES = 16 << 10
# A request also has room for a saved run: so much for each lane of each path, and of so many more that the
# run may once have had; for each shard; and for what a converted state lists as half read.
_LANE_BYTES, _SPARE_PATHS, _SHARD_BYTES, _CONVERTED_BYTES = 2 << 10, 256, 8, 4 << 20
MAX_GLOBAL_BATCH_SIZE = 1 << 16
_CHUNK_LANE_BYTES = 64  # in a state; a step has up to two lanes of chunks for each pack
MAX_EPOCHS_PER_ANSWER = 256
PLANNING_SECONDS = 0.25  # this long after it arrived, a request plans no further

_STATUSES = {
    "malformed": 400,
    "altered": 400,
    "unauthorized": 401,
    "stale": 401,
    "no_route": 404,
    "mismatch": 409,
    "limit": 413,
    "past_end": 416,
    "settings": 422,
    "shard": 500,
    "packer": 500,
    "internal": 500,
    "storage": 502,
    "busy": 503,
    "planning": 503,
    "not_ready": 503,
}


def max_request_bytes(paths: int, lanes: int, shards: int, has_chunks: bool = False) -> int:
    """The largest request that a worker reads, once it has opened its data."""
    run_bytes = _LANE_BYTES * (paths + _SPARE_PATHS) * lanes + _SHARD_BYTES * shards + _CONVERTED_BYTES
    return MAX_REQUEST_BYTES + run_bytes + _CHUNK_LANE_BYTES * 2 * MAX_GLOBAL_BATCH_SIZE * has_chunks


@dataclasses.dataclass(frozen=True)
class Limits:
    """Each is set by the flag of `streampack serve` that has its name."""

    threads: int
    max_requests: int
    max_batch_tokens: int
    max_buffer_mb: int
    client_timeout: float
    drain_timeout: float

    @property
    def max_connections(self) -> int:
        return max(4 * self.max_requests, 64)


class Refusal(StreampackError):
    """Becomes the answer to a request."""

    def __init__(self, reason: str, message: str, planned: int = 0, clock: int = 0) -> None:
        super().__init__(message)
        self.status = _STATUSES[reason]
        self.problem = Problem(reason=reason, message=str(self), planned=planned, clock=clock)
