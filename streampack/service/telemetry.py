"""Logs, as one JSON object a line on standard error, and Prometheus metrics."""

import datetime
import json
import logging
import sys
import time
from typing import Any

from streampack.errors import require
from streampack.storage.urls import redact

_QUIET_SECONDS = 1.0
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_last_logged: dict[tuple[str, str], float] = {}


def log(level: str, event: str, **fields: Any) -> None:
    """Only ASCII is written, so no text can break the line or steer a terminal."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    fields = {name: redact(value) if isinstance(value, str) else value for name, value in fields.items()}
    sys.stderr.write(json.dumps({"time": now, "level": level, "event": event, **fields}) + "\n")
    sys.stderr.flush()


def log_sparingly(level: str, event: str, reason: str, **fields: Any) -> None:
    """At most once a second for each reason, so that clients cannot flood the log. Metrics count all."""
    if (now := time.monotonic()) >= _last_logged.get((event, reason), -_QUIET_SECONDS) + _QUIET_SECONDS:
        _last_logged[event, reason] = now
        log(level, event, reason=reason, **fields)


class _LibraryLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(("aiohttp", "asyncio")):  # they quote requests, with their tokens
            error = record.exc_info[0] if record.exc_info else None
            log_sparingly("warning", "connection_error", error.__name__ if error else record.name)
        else:
            log(record.levelname.lower(), "library", source=record.name, message=record.getMessage())


def capture_library_logs() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogs()], force=True)
    logging.captureWarnings(True)


class Metrics:
    def __init__(self) -> None:
        self._client = client = require("prometheus_client", "serve")
        self._registry = client.CollectorRegistry()
        client.ProcessCollector(registry=self._registry)

        def make(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"streampack_{name}", text, labels, registry=self._registry, **options)

        self.requests = make(client.Counter, "requests", "Requests by how they ended.", "route", "outcome")
        self.seconds = make(
            client.Histogram, "request_seconds", "From arrival to the last byte.", "route", buckets=_BUCKETS
        )
        self.work_seconds = make(client.Counter, "work_seconds", "Time that threads spent making answers.")
        self.tokens = make(client.Counter, "tokens", "Real tokens sent.")
        self.sent_bytes = make(client.Counter, "sent_bytes", "Bytes of answers sent.")
        self.skipped = make(client.Counter, "skipped_samples", "Damaged samples that were sent masked.")
        self.dropped = make(client.Counter, "dropped_connections", "Connections cut as idle or slow.")
        self.in_progress = make(client.Gauge, "requests_in_progress", "Requests admitted and not ended.")
        self.buffered = make(client.Gauge, "buffered_bytes", "Bytes of answers that wait for their clients.")
        self.connections = make(client.Gauge, "connections", "Open connections.")
        self.ready = make(client.Gauge, "ready", "1 while it takes requests.")

    def render(self) -> tuple[bytes, str]:
        """The text of all metrics, and its content type."""
        return self._client.generate_latest(self._registry), self._client.CONTENT_TYPE_LATEST
