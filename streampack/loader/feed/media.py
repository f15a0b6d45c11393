"""From the payloads of fetched samples to what their family's models take.

A loader holds up to 2 * `num_workers` + 2 batches, whose pixels stay bytes until `model_inputs()` makes them
float32 on the device. An item that cannot be decoded, or that does not fill its placeholders, makes its
sample damaged. So does a decoder that is stuck twice for `loader.worker_timeout`.
"""

import dataclasses
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import run_sums
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.parallel import usable_cores
from streampack.base.waiting import beat, in_threads
from streampack.base.watchdog import StuckError, watched
from streampack.batch.compact import CompactBatches
from streampack.errors import InputError
from streampack.media.kind import MediaError, MediaKind, Processed, Size
from streampack.media.kinds import processors_for
from streampack.media.processed import ProcessedMedia, ProcessedSpans, digest_of

_MAX_DAMAGE = 8  # messages for one task
_MAX_THREADS = 4  # the other ranks of a node need cores too
_REWRITE = "Write the data again"


@dataclasses.dataclass
class _Span:
    kind: MediaKind
    number: int  # among its sample's spans of that kind
    tokens: slice  # of the task's
    size: Size
    payload: bytes
    is_shared: bool  # whether it lies in the slots of another sequence of its tree
    decoded: Any = None  # set only where a transform is to see it

    def __str__(self) -> str:
        return f"{self.kind.noun} {self.number}"


class _Job(NamedTuple):
    sample: int
    span: _Span
    places: np.ndarray  # of the placeholders, among the span's tokens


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
        self._groups = (
            np.arange(len(self._skipped)) if batches.branches is None else batches.branches["group"]
        )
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
        is_member = (
            np.count_nonzero(self._groups[max(sample - 1, 0) : sample + 2] == self._groups[sample]) > 1
        )
        # A group's table holds for each of its sequences.
        first = 0 if is_member else int(batches.provenance.origins["start"][sample])
        shared = 0 if batches.branches is None else int(batches.branches["shared"][sample])
        last, shift = first + int(batches.lengths[sample]), int(batches.token_offsets[sample]) - first
        for number, (start, end, *size) in enumerate(table.tolist()):
            if start < last and end > first:
                is_whole = first <= start and end <= last and not start < shared < end
                check(is_whole, f"it was cut in the middle of {kind.noun} {number}")
                payload, tokens = (
                    batches.file(files[number], sample) or b"",
                    slice(start + shift, end + shift),
                )
                yield _Span(kind, number, tokens, tuple(size), payload, start < shared)

    def _spans(self, sample: int, kind: MediaKind) -> list[_Span]:
        return [span for span in self._by_sample.get(sample, ()) if span.kind is kind]

    def _fail(self, sample: int, problem: str, cure: str = _REWRITE) -> None:
        """Raise an error; or skip the sample, with the other sequences of its group."""
        if self._skipped[sample]:
            return
        problem = f"Sample {self._stored.key(sample)!r}: {problem}."
        if not self._skip:
            raise InputError(f"{problem} {cure}, or set loader.on_error to skip.") from None
        for member in np.flatnonzero(self._groups == self._groups[sample]).tolist():
            self._skipped[member] = True
            self._by_sample.pop(member, None)
        self._damage = [*self._damage, problem][:_MAX_DAMAGE]

    def _decode(self, span: _Span, decode: Callable[[bytes, Size], Any]) -> Any:
        seconds = self._timeout if span.kind.may_get_stuck else None
        try:
            return watched(lambda: decode(span.payload, span.size), seconds)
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
                    span.decoded = self._decode(span, span.kind.decode)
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
        jobs: dict[Hashable, _Job] = {}
        placed: list[tuple[int, _Span, int, Hashable]] = []
        for sample, spans in self._by_sample.items():
            for span in spans:
                placeholder_id = self._processors[span.kind].placeholder_id
                places = np.flatnonzero(batches.tokens[span.tokens] == np.int64(placeholder_id))
                # The sequences of a group have the same payloads, unless a transform has had them.
                owner = (self._groups[sample], places.tobytes()) if span.decoded is None else sample
                key: Hashable = owner, span.kind, span.number
                jobs.setdefault(key, _Job(sample, span, places))
                placed.append((sample, span, span.tokens.start + int(places[:1].sum()), key))
        results = {}
        for (key, (sample, span, _)), result in zip(jobs.items(), self._run([*jobs.values()]), strict=True):
            if isinstance(result, MediaError):
                cure = _REWRITE if span.decoded is None else "Let the transform keep its size"
                self._fail(sample, f"{span} {result}", cure)
            else:
                results[key] = result
        kept = [
            (sample, span, token, *results[key])
            for sample, span, token, key in placed
            if not self._skipped[sample]
        ]
        self._check_shared([(sample, span, digest) for sample, span, _, _, digest in kept])
        by_kind = []
        for kind in self._processors:
            own = sorted((each[2:] for each in kept if each[1].kind is kind), key=lambda each: each[0])
            columns: list[list[Any]] = [[each[at] for each in own] for at in range(3)]
            by_kind.append(ProcessedSpans.join(*columns))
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

    def _check_shared(self, spans: list[tuple[int, _Span, int]]) -> None:
        """Refuse a tree whose sequences show different things, by their digests, in one shared span."""
        digests, shared = defaultdict(set), {}
        for sample, span, digest in spans:
            digests[key := (self._groups[sample], span.kind, span.number)].add(digest)
            if span.is_shared:
                shared[key] = sample, span
        for key, (sample, span) in shared.items():
            if len(digests[key]) > 1:
                raise InputError(
                    f"The transform gave the sequences of group {self._stored.key(sample)!r} different "
                    f"versions of {span}, which they share. Change it in one way for all, as with a seed "
                    "from the sample's __key__, or turn packing.share_prefix off."
                )

    def _run(self, jobs: list[_Job]) -> list[tuple[Processed, int] | MediaError]:
        """A DataLoader's worker, which is a daemon, has others beside it. Any other process uses threads."""
        threads = 1 if multiprocessing.current_process().daemon else min(_MAX_THREADS, usable_cores())
        safe = [at for at, job in enumerate(jobs) if self._processors[job.span.kind].is_thread_safe]
        done = {}
        if min(threads, len(safe)) > 1:
            done = dict(zip(safe, in_threads(self._process, [jobs[at] for at in safe], threads), strict=True))
        return [done[at] if at in done else self._process(job) for at, job in enumerate(jobs)]

    def _process(self, job: _Job) -> tuple[Processed, int] | MediaError:
        """A span's arrays and its digest, or why it has none."""
        span, processor = job.span, self._processors[job.span.kind]
        beat()
        try:
            decoded = self._decode(span, processor.decode) if span.decoded is None else span.decoded
            processed = processor.process(decoded, span.size, job.places)
        except MediaError as error:
            return error
        return processed, digest_of(*([span.payload] if span.decoded is None else processed.arrays.values()))
