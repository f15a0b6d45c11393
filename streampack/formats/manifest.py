"""The manifest: what a dataset holds. It is written last, so its presence means that the data is whole.

It is a JSON object in `manifest.json`. A key that is empty may be absent, and an unknown one is ignored.

    format      "streampack-manifest"
    version     as in `base/container.py`
    requires    those of `FEATURES` that a reader must know. `token-records` marks another program's shard
                with padding, a `response_mask`, packed rows, or per-token fields that are in JSON or are
                shorter than the tokens.
    tokenizer   a `TokenizerInfo`
    processor   only with media: the settings that turn their files into inputs. Kinds besides pictures are
                under `others`. Shards with media are refused without it.
    fields      each field's `kind`, which is `token`, `sample` or `bytes`. A `token` field also has a
                `dtype`, a trailing `shape` and a `pad` value.
    field_map   what `streampack index` was given as `--field`
    per_token   what it was given as `--per-token`
    shards      a `ShardEntry` for each shard
    columns     each index column's kind: `number`, `bool` or `text`
    info        the writer's notes. `inputs` lists the input files, with null where a program gave the
                records. `contents` has the sum of each input's record digests, `index_columns` the columns
                that the writer was given, and `merged` the last job array. `note_parts` has each note that
                names an option, as a list of strings and options. A line of `rejects.jsonl` has the same for
                its error, in `error_parts`.
    checksum    the XXH3-64 of all other keys, as compact JSON with sorted keys

A manifest is refused if a digest is not hexadecimal, or if a name leads outside the folder. A dataset's
fingerprint is a hash of its shards' digests and counts, in order. It never depends on a path.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic import Field as Bounded
from xxhash import xxh3_64_hexdigest

from streampack.base.container import VERSION, NewerFormatError, check_requirements, check_version
from streampack.config.prepare import MAX_SHARD_SAMPLES
from streampack.errors import ShardError
from streampack.formats.names import INDEX_SUFFIX, sidecar_name
from streampack.formats.samples.fields import Field, merge_fields
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS
from streampack.media.processor import ProcessorInfo
from streampack.storage.urls import stays_inside

MANIFEST_NAME = "manifest.json"
# What an index or a manifest may require of its reader.
TOKEN_RECORDS = "token-records"  # samples mean what the reader of token records makes of their files
MIXED_TYPES = "mixed-types"  # a per-token field is stored in several types, and is widened as it is read
GROUPS = "groups"  # a sample may hold several sequences
MEDIA = tuple(kind.plural for kind in KINDS)  # some tokens stand for files of the sample
FEATURES = (TOKEN_RECORDS, MIXED_TYPES, GROUPS, *MEDIA)
_Total = Annotated[int, Bounded(ge=0, lt=1 << 50)]
_Int32 = Annotated[int, Bounded(ge=0, lt=1 << 31)]
_Digest = Annotated[str, Bounded(pattern=r"^[0-9a-f]{1,64}$")]  # files in the cache are named by these
_FORMAT = "streampack-manifest"
ColumnKind = Literal["number", "bool", "text"]
KIND_WORDS = {"number": "numbers", "bool": "true or false", "text": "text"}


class NewerDataError(ShardError):
    """A later release wrote the manifest or index, so it must not be rebuilt as if it were damaged."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


@dataclass(frozen=True)
class TokenizerInfo:
    name: str
    fingerprint: str
    vocab_size: _Total
    pad_token_id: _Int32 | None = None
    vocabulary: str | None = None  # a digest of the tokens and their ids, and of nothing else
    chat_templates: dict[str, str] | None = None  # by their use; None where no conversation was written
    template_variables: dict[str, Any] | None = None  # of `prepare.template_variables`, those that are read


class _Counts(_Frozen):
    size: _Total  # as stored
    digest: _Digest  # XXH3-128 of the uncompressed tar
    samples: Annotated[int, Bounded(ge=0, le=MAX_SHARD_SAMPLES)]
    tokens: _Total
    loss_tokens: _Total
    max_length: _Int32
    max_token_id: _Int32
    untokenized: _Int32  # samples with no token ids
    # Set only if it holds groups. A group's tokens and length count each of its sequences whole.
    sequences: _Int32 | None = None
    frames: _Int32 | None = None  # set only if it is stored as small zstd frames


def span_keys(kind: MediaKind) -> tuple[str, str]:
    """Return a summary's keys for all spans of a kind, and for the most in one sample."""
    return kind.plural, f"max_{kind.plural}"


if TYPE_CHECKING:
    _CountsWithSpans = _Counts
else:
    _span_fields = {key: (_Int32 | None, None) for kind in KINDS for key in span_keys(kind)}
    _CountsWithSpans = create_model("_CountsWithSpans", __base__=_Counts, **_span_fields)


class ShardSummary(_CountsWithSpans):
    """Only the kinds of media that the shard holds have their `span_keys` set."""

    @property
    def kinds(self) -> list[MediaKind]:
        return [kind for kind in KINDS if getattr(self, kind.plural)]

    def span_count(self, kind: MediaKind) -> int:
        return getattr(self, kind.plural) or 0

    def max_spans(self, kind: MediaKind) -> int:
        return getattr(self, span_keys(kind)[1]) or 0

    @model_validator(mode="after")
    def _has_samples_for_its_tokens(self) -> "ShardSummary":
        """A shard without samples is never opened, so its index would not show the count to be wrong."""
        if self.tokens and not self.samples:
            raise ValueError("a shard has tokens but no samples")
        return self

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: Any) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value is not None}


class Sidecar(_Frozen):
    digest: _Digest
    columns: dict[str, _Digest] = {}  # of the values of each column in which some sample has one

    def __hash__(self) -> int:
        return hash(self.digest)


class ShardEntry(ShardSummary):
    name: str
    index_digest: _Digest
    sidecar: Sidecar | None = None

    @property
    def files(self) -> list[str]:
        """The names of the shard, its index, and its sidecar if it has one."""
        sidecar = [sidecar_name(self.name, self.sidecar.digest)] if self.sidecar else []
        return [self.name, self.name + INDEX_SUFFIX, *sidecar]

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str) -> str:
        if not stays_inside(name):
            raise ValueError(f"shard name {name!r} leaves the dataset's folder")
        return name


class Manifest(_Frozen):
    tokenizer: TokenizerInfo | None = None
    fields: dict[str, Field] = {}
    field_map: dict[str, str] = {}
    shards: tuple[ShardEntry, ...]
    info: dict[str, Any] = {}
    per_token: tuple[str, ...] = ()  # the fields that `streampack index --per-token` named
    requires: tuple[str, ...] = ()
    columns: dict[str, ColumnKind] = {}  # those in the shards' sidecars
    processor: ProcessorInfo | None = None  # set only if a shard holds media

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def loss_tokens(self) -> int:
        return sum(shard.loss_tokens for shard in self.shards)

    def span_count(self, kind: MediaKind) -> int:
        return sum(shard.span_count(kind) for shard in self.shards)

    def encode(self) -> bytes:
        """Return the content of the manifest's file."""
        body = {"format": _FORMAT, "version": VERSION, **json.loads(self.model_dump_json())}
        return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode() + b"\n"


def holds_media(requires: Iterable[str]) -> bool:
    """Whether shards with these requirements need a record of their processor."""
    return any(name in MEDIA for name in requires)


def _checksum(body: Mapping[str, Any]) -> str:
    """Return a checksum of the content and not the bytes, so that line ends and indentation do not count."""
    return xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def is_ours(data: bytes | None) -> bool:
    """Whether a file is meant to be a manifest of ours, even if it is damaged. True if there is none."""
    return not data or _FORMAT.encode() in data or b'"index_digest"' in data


def decode_manifest(data: bytes, name: str) -> Manifest | None:
    """Return None for sound JSON that is some other program's manifest."""
    try:
        if not (body := json.loads(data)):
            raise ValueError("it is empty")
        if not isinstance(body, dict) or not (body.get("format") == _FORMAT or b'"index_digest"' in data):
            return None
        check_version(body.get("version"))
        check_requirements(body.get("requires", ()), FEATURES)
        if body.pop("checksum", None) == _checksum(body):
            return Manifest.model_validate(body)
        problem = "it fails its checksum"
    except NewerFormatError as error:
        raise NewerDataError(f"Manifest {name} cannot be read: {error}. Upgrade Streampack.") from None
    except ValidationError as error:
        problem = "{loc}: {msg}".format(**error.errors()[0])
    except (ValueError, TypeError, RecursionError) as error:
        problem = f"it cannot be parsed: {error}"
    raise ShardError(
        f"Manifest {name} is damaged ({problem}). Restore it, or rebuild it with `streampack index`."
    )


class Described(Protocol):
    """An index's header, or a finished part."""

    fields: dict[str, Field]
    requires: tuple[str, ...]


def merge_descriptions(described: Mapping[str, Described]) -> tuple[dict[str, Field], tuple[str, ...]]:
    """Return the fields of the named shards or parts together, and what a reader of all of them requires."""
    fields = merge_fields((owner, each.fields) for owner, each in described.items())
    requires = {name for each in described.values() for name in each.requires}
    if any(
        field.dtype != fields[name].dtype
        for each in described.values()
        for name, field in each.fields.items()
    ):
        requires.add(MIXED_TYPES)
    return fields, tuple(sorted(requires))


def merge_kinds(columns: Mapping[str, Mapping[str, ColumnKind]]) -> dict[str, ColumnKind]:
    """Return the columns of the named shards, parts or datasets together."""
    merged: dict[str, tuple[str, ColumnKind]] = {}
    for owner, kinds in columns.items():
        for name, kind in kinds.items():
            first_owner, known = merged.setdefault(name, (owner, kind))
            if known != kind:
                raise ShardError(
                    f"The column {name!r} holds {KIND_WORDS[known]} in {first_owner} but {KIND_WORDS[kind]} "
                    f"in {owner}. Give it one type throughout."
                )
    return {name: merged[name][1] for name in sorted(merged)}
