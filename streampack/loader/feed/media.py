"""From the payloads of fetched samples to what their family's models take."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampack.base.arrays import run_sums
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.waiting import beat
from streampack.base.watchdog import StuckError, watched
from streampack.batch.compact import CompactBatches
from streampack.errors import InputError
from streampack.media.kind import MediaError, MediaKind, Processed, Size
from streampack.media.kinds import processors_for
from streampack.media.processed import ProcessedMedia, ProcessedSpans

_MAX_DAMAGE = 8  # messages for one task
_REWRITE = "Write the data again"


@dataclasses.dataclass
class _Span:
    kind: MediaKind
    number: int  # among its sample's spans of that kind
    tokens: slice  # of the task's
    size: Size
    payload: bytes
    decoded: Any = None  # set only where a transform is to see it

    def __str__(self) -> str:
        return f"{self.kind.noun} {self.number}"


class TaskMedia:
    """Decodes and processes the media of some batches. With `skip`, a sample that fails is skipped.

    Around a transform, call `for_transform` and then `take_back`. Call `processed` last.

    Attributes:
        files: The endings of the files that hold the media, and so are no fields.
    """

    def __init__(self, batches: CompactBatches, skip: bool, timeout: float | None) -> None:
        self._processors = {each.kind: each for each in processors_for(batches.shape.processor)}
        self._stored, self._skip, self._timeout = batches, skip, timeout
        self._skipped, self._damage = batches.skipped.copy(), list(batches.damage)
        self._by_sample: dict[int, list[_Span]] = {}
        self.files: set[str] = set()
        for kind in self._processors:
            self._read_spans(kind)

    def _read_spans(self, kind: MediaKind) -> None:
        files = self._stored.files
        payload_files = kind.payload_files(files)
        self.files |= {kind.table_file, *payload_files}
        if kind.table_file not in files:
            return
        for sample in np.flatnonzero((files[kind.table_file][0]["size"] >= 0) & ~self._skipped).tolist():
            try:
                spans = list(self._spans_of_piece(kind, payload_files, sample))
            except FormatError as error:
                self._fail(sample, str(error))
            if not self._skipped[sample]:
                self._by_sample.setdefault(sample, []).extend(spans)

    def _spans_of_piece(self, kind: MediaKind, payload_files: list[str], sample: int) -> Iterator[_Span]:
        """Those that lie in the part of the sample that was fetched."""
        batches = self._stored
        assert batches.provenance
        files = [name for name in payload_files if batches.files[name][0]["size"][sample] >= 0]
        table = kind.checked_table(read_array(batches.file(kind.table_file, sample) or b""), files, 1 << 31)
        first = int(batches.provenance.origins["start"][sample])
        last, shift = first + int(batches.lengths[sample]), int(batches.token_offsets[sample]) - first
        for number, (start, end, *size) in enumerate(table.tolist()):
            if start < last and end > first:
                check(first <= start and end <= last, f"it was cut in the middle of {kind.noun} {number}")
                payload = batches.file(files[number], sample) or b""
                yield _Span(kind, number, slice(start + shift, end + shift), tuple(size), payload)

    def _spans(self, sample: int, kind: MediaKind) -> list[_Span]:
        return [span for span in self._by_sample.get(sample, ()) if span.kind is kind]

    def _fail(self, sample: int, problem: str, cure: str = _REWRITE) -> None:
        """Raise an error; or skip the sample, with the other sequences of its group."""
        if self._skipped[sample]:
            return
        problem, branches = f"Sample {self._stored.key(sample)!r}: {problem}.", self._stored.branches
        if not self._skip:
            raise InputError(f"{problem} {cure}, or set loader.on_error to skip.") from None
        groups = np.arange(len(self._skipped)) if branches is None else branches["group"]
        for member in np.flatnonzero(groups == groups[sample]).tolist():
            self._skipped[member] = True
            self._by_sample.pop(member, None)
        self._damage = [*self._damage, problem][:_MAX_DAMAGE]

    def _decode(self, span: _Span) -> Any:
        seconds = self._timeout if span.kind.may_get_stuck else None
        try:
            return watched(lambda: span.kind.decode(span.payload, span.size), seconds)
        except StuckError:
            raise MediaError(
                f"kept two decoders stuck for {seconds:g} seconds (loader.worker_timeout)"
            ) from None

    def _with_skips(self, batches: CompactBatches, **changes: Any) -> CompactBatches:
        return dataclasses.replace(batches, skipped=self._skipped, damage=self._damage, **changes)

    def for_transform(self, batches: CompactBatches) -> CompactBatches:
        """The batches with each sample's decoded payloads among its values, for a transform to change."""
        assert batches.values is not None
        for sample, spans in list(self._by_sample.items()):
            try:
                for span in spans:
                    span.decoded = self._decode(span)
                    beat()
            except MediaError as error:
                self._fail(sample, f"{span} {error}")
        for sample, values in enumerate(batches.values):
            for kind in self._processors:
                if kind.plural in values:
                    values[f"stored_{kind.plural}"] = values[kind.plural]
                values[kind.plural] = [span.decoded for span in self._spans(sample, kind)]
        return self._with_skips(batches)

    def take_back(self, batches: CompactBatches) -> None:
        """Take the decoded payloads that the transform has returned out of the batches' values."""
        assert batches.values is not None
        for sample, values in enumerate(batches.values):
            for kind in self._processors:
                spans, returned = self._spans(sample, kind), values.pop(kind.plural, [])
                is_whole = isinstance(returned, list) and len(returned) == len(spans)
                if not (is_whole and all(map(kind.is_decoded, returned))):
                    raise InputError(
                        f"The transform must keep {kind.plural!r} a list of as many {kind.decoded_form} as "
                        f"it was given, but did not on sample {batches.key(sample)!r}."
                    )
                for span, decoded in zip(spans, returned, strict=True):
                    span.decoded = decoded

    def processed(self, batches: CompactBatches) -> CompactBatches:
        """The batches with `media` in place of the payloads. Each span fills exactly its placeholders."""
        for kind in self._processors:
            self._fail_strays(batches, kind)
        results: list[tuple[int, MediaKind, int, Processed]] = []
        for sample, spans in list(self._by_sample.items()):
            try:
                for span in spans:
                    results.append((sample, span.kind, *self._process(span, batches.tokens)))
                    beat()
            except MediaError as error:
                cure = _REWRITE if span.decoded is None else "Let the transform keep its size"
                self._fail(sample, f"{span} {error}", cure)
        by_kind = []
        for kind in self._processors:
            kept = {
                token: result
                for sample, its_kind, token, result in results
                if its_kind is kind and not self._skipped[sample]
            }
            tokens = sorted(kept)
            by_kind.append(ProcessedSpans.join(tokens, [kept[token] for token in tokens]))
        files = {name: data for name, data in batches.files.items() if name not in self.files}
        fields = {name: field for name, field in batches.shape.fields.items() if name not in self.files}
        shape = batches.shape.model_copy(update={"fields": fields})
        return self._with_skips(batches, media=ProcessedMedia(by_kind), files=files, shape=shape)

    def _fail_strays(self, batches: CompactBatches, kind: MediaKind) -> None:
        """Fail each sample that has a placeholder outside its spans."""
        placeholder_id = self._processors[kind].placeholder_id
        is_stray = batches.tokens == np.int64(placeholder_id)
        for sample in self._by_sample:
            for span in self._spans(sample, kind):
                is_stray[span.tokens] = False
        for sample in np.flatnonzero(run_sums(is_stray, batches.token_offsets)).tolist():
            self._fail(
                sample,
                f"it has the id {placeholder_id} of a {kind.noun}'s placeholder, where it has no {kind.noun}",
                "Remove that token from its text",
            )

    def _process(self, span: _Span, tokens: np.ndarray) -> tuple[int, Processed]:
        """The place of its first placeholder among the task's tokens, and its arrays."""
        processor = self._processors[span.kind]
        decoded = self._decode(span) if span.decoded is None else span.decoded
        places = np.flatnonzero(tokens[span.tokens] == np.int64(processor.placeholder_id))
        processed = processor.process(decoded, span.size, places)
        return span.tokens.start + int(places[0]), processed
