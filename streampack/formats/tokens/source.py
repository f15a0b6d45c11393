"""Other programs' token files as a source, read in place as virtual shards."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.waiting import in_threads
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import Option, ShardError, warn
from streampack.formats.columns import Column
from streampack.formats.listing import Kind, Listing
from streampack.formats.manifest import ShardSummary
from streampack.formats.names import key_prefix
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import OpenedPath
from streampack.formats.tokens.arrow import NoTokenColumnError
from streampack.formats.tokens.documents import Documents, FileDescription, UndescribedFileError, entry_name
from streampack.formats.tokens.runs import DocumentRun
from streampack.formats.tokens.sample_reader import TokenFileReader
from streampack.formats.tokens.token_file import TokenFile
from streampack.media.kind import MediaKind
from streampack.storage.files import Storage
from streampack.storage.listing import real_url
from streampack.storage.urls import redact, split

_OPENING_THREADS = 8


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class VirtualShard:
    """The shard protocol over consecutive documents of a token file."""

    file: TokenFile
    run: DocumentRun
    url: str
    name: str
    summary: ShardSummary

    excluded = ()
    is_compressed = False
    column_names = ()

    @property
    def is_remote(self) -> bool:
        return self.file.data.is_remote

    def _documents(self) -> Documents:
        return self.file.samples(self.run, 0, self.run.samples).documents

    def _numbers(self, samples: np.ndarray) -> np.ndarray:
        """Return the numbers of some samples among the file's documents."""
        run = self.run
        kept = None if run.samples == run.end - run.first else self.file.samples(run, 0, run.samples).kept
        return run.first + (samples if kept is None else kept[samples])

    def check_tokens(self) -> None:
        """Do nothing, since every sample of a token file has tokens."""

    def warm(self, *, columns: bool = False) -> None:
        self._documents()

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        return self.lengths_between(0, self.run.samples)

    def lengths_between(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        before, documents, *_ = self.file.samples(self.run, first, end)
        wanted = slice(first - before, end - before)
        lengths = documents.lengths[wanted].astype(np.int32)
        return lengths, documents.losses()[wanted].astype(np.int32) if self.run.has_mask else lengths - 1

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        if (documents := self._documents()).edges is not None:
            return documents.edges
        edges = np.zeros(2 * len(documents.lengths), np.int32)
        edges[1::2] = documents.lengths
        return np.arange(0, len(edges) + 1, 2), edges

    @property
    def has_masks(self) -> bool:
        return bool(self.run.has_mask)

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no groups.")

    def spans(self, kind: MediaKind) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no {kind.plural}.")

    def column_digest(self, name: str) -> str:
        return ""

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        if names:
            raise ShardError(
                f"{self.file.data.name} is read in place, and has no column {names[0]!r} to select by. "
                "Convert it with `streampack write --index-columns`."
            )
        return {}

    @property
    def content_key(self) -> str:
        """The summary's digest covers only some of the ids, so the files' stamps stand for the others."""
        file = self.file
        return entry_name(
            list(file.files.values()), self.summary.digest, file.dtype.name, {**file.description.fields}
        )

    def content_digests(self) -> np.ndarray:
        """Return values that stand for each document's file and number, so that no token is read."""
        numbers = self._numbers(np.arange(self.run.samples))
        return numbers.astype(np.uint64) + np.frombuffer(self.file.fingerprint, ">u8")[0]

    def keys(self, samples: np.ndarray) -> list[str]:
        prefix = key_prefix(self.file.data.url)
        return [f"{prefix}{number}" for number in self._numbers(samples).tolist()]

    def origin(self, key: str) -> str | None:
        return f"{split(self.file.data.name)[1]}, document {key.rpartition(':')[2]}"

    def new_reader(self, *, salvage: bool) -> TokenFileReader:
        return TokenFileReader()


def _shards_of(file: TokenFile) -> list[VirtualShard]:
    url, name, shards = real_url(file.data.url), file.data.name, []
    for run in file.document_runs():
        marks = run.first.to_bytes(8, "little") + run.digest.to_bytes(8, "little")
        summary = ShardSummary(
            size=run.tokens * file.dtype.itemsize,
            digest=xxh3_128_hexdigest(file.fingerprint + marks),
            samples=run.samples,
            tokens=run.tokens,
            loss_tokens=run.loss_tokens,
            max_length=run.longest,
            max_token_id=file.top_id,
            untokenized=0,
        )
        end = f"@{run.first}"
        shards.append(VirtualShard(file, run, redact(url) + end, name + end, summary))
    return shards


class NotTokensError(ShardError):
    """A path has files that are named like token files, but what it holds is raw data."""


class TokenFileFormat:
    source_keys: tuple[str, ...] = ("dtype", "eos_token_id", "repeated_eos", "vocab_size")

    def __init__(self, data: DataConfig, storage: Storage) -> None:
        self._storage = storage
        self._fields = {str(role): name for role, name in data.fields.items()}

    def accepts(self, listing: Listing) -> bool:
        return listing.kind is Kind.TOKENS

    def open(self, source: SourceConfig, listings: Sequence[Listing]) -> OpenedPath:
        remarks, name = list[str](), redact(source.path)
        description = FileDescription(
            source.dtype, source.eos_token_id, source.vocab_size, self._fields, source.repeated_eos
        )
        # In YAML, `eos_token_id: null` is as natural a way to say that there is none.
        may_lack_eos = source.dtype is not None and "eos_token_id" in source.model_fields_set
        urls = [url for listing in listings for url in listing.token_files.values()]

        def open_file(url: str) -> tuple[TokenFile, list[VirtualShard]]:
            file = TokenFile.open(url, self._storage, description, may_lack_eos=may_lack_eos)
            return file, _shards_of(file)

        try:
            opened = in_threads(open_file, urls, _OPENING_THREADS) if len(urls) > 1 else [open_file(urls[0])]
        except UndescribedFileError as error:  # such as an array of scores beside the records
            raise NotTokensError(str(error)) if any(map(Listing.has_records, listings)) else error from None
        except NoTokenColumnError as error:
            raise error if self._fields else NotTokensError(str(error)) from None
        if not any(shards for _, shards in opened):
            raise ShardError(f"{name} holds no tokens. Check the path.")
        if unread := sorted({column for file, _ in opened for column in file.unread_columns}):
            remarks.append(
                f"{name} is read in place, without its lists {', '.join(unread)}. If one is a loss mask, "
                "name it in "
                + Option("data.fields")
                + "; to get them in batches, use `streampack write --keep`"
            )
        for remark in remarks:
            warn(remark + ".", stacklevel=2)
        return OpenedPath(
            [shard for _, shards in opened for shard in shards],
            token_names=token_names(self._fields),
            has_unknown_ids=any(file.description.vocab_size is None for file, _ in opened),
        )
