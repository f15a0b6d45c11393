"""Other programs' token files as a source, read in place as virtual shards."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.waiting import in_threads
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import ConfigError, InputError, ShardError
from streampack.formats.columns import Column
from streampack.formats.manifest import ShardSummary
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import OpenedPath
from streampack.formats.splits import token_files_of_split
from streampack.formats.tokens.documents import Documents, FileDescription
from streampack.formats.tokens.names import key_prefix
from streampack.formats.tokens.sample_reader import TokenFileReader
from streampack.formats.tokens.token_file import DocumentRun, TokenFile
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
        return self.file.documents(self.run)[0]

    def _numbers(self) -> np.ndarray:
        """Of its samples among the file's documents."""
        first, end, samples, *_ = self.run
        kept = None if samples == end - first else self.file.documents(self.run)[1]
        return np.arange(first, end) if kept is None else first + kept

    def check_tokens(self) -> None:
        """Every sample has some."""

    def warm(self, *, columns: bool = False) -> None:
        self._documents()

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        found = self._documents()
        return found.lengths.astype(np.int32), found.losses().astype(np.int32, copy=False)

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        if (found := self._documents()).edges is not None:
            return found.edges
        edges = np.zeros(2 * len(found.lengths), np.int32)
        edges[1::2] = found.lengths
        return np.arange(0, len(edges) + 1, 2), edges

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no groups.")

    def pictures(self) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no pictures.")

    def column_digest(self, name: str) -> str:
        return ""

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        if names:
            raise ShardError(
                f"{self.file.data.name} is read in place, and has no column {names[0]!r} to select by. "
                "Convert it with `streampack write --index-columns`."
            )
        return {}

    def content_digests(self) -> np.ndarray:
        """They stand for a document's file and number, since its tokens would have to be read."""
        return self._numbers().astype(np.uint64) + np.frombuffer(self.file.fingerprint, ">u8")[0]

    def keys(self, samples: np.ndarray) -> list[str]:
        prefix = key_prefix(self.file.data.url)
        return [f"{prefix}{number}" for number in self._numbers()[samples].tolist()]

    def origin(self, key: str) -> str | None:
        return f"{split(self.file.data.name)[1]}, document {key.rpartition(':')[2]}"

    def new_reader(self, *, salvage: bool) -> TokenFileReader:
        return TokenFileReader()


def _shards_of(file: TokenFile) -> list[VirtualShard]:
    url, name, shards = real_url(file.data.url), file.data.name, []
    for run in file.survey():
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


def description_of(source: SourceConfig, data: DataConfig) -> FileDescription:
    fields = {str(role): name for role, name in data.fields.items()}
    return FileDescription(source.dtype, source.eos_token_id, source.vocab_size, fields)


def open_token_files(source: SourceConfig, data: DataConfig, storage: Storage) -> OpenedPath | None:
    """None if the path names no token files."""
    remarks, said = list[str](), description_of(source, data)
    try:
        urls = token_files_of_split(source.path, storage, data.split, remarks)
    except InputError as error:
        raise ConfigError(_as_setting(str(error))) from None
    if not urls:
        return None

    def open_one(url: str) -> tuple[TokenFile, list[VirtualShard]]:
        file = TokenFile.open(url, storage, said)
        return file, _shards_of(file)

    opened = in_threads(open_one, urls, _OPENING_THREADS) if len(urls) > 1 else [open_one(urls[0])]
    if not any(shards for _, shards in opened):
        raise ShardError(f"{redact(source.path)} holds no tokens. Check data.sources.")
    if unread := sorted({name for file, _ in opened for name in file.unread_columns}):
        remarks.append(
            f"{redact(source.path)} is read in place, without its lists {', '.join(unread)}. If one is a "
            "loss mask, name it in data.fields; to get them in batches, use `streampack write --keep`"
        )
    for remark in remarks:
        warnings.warn(f"{_as_setting(remark)}.", stacklevel=2)
    return OpenedPath(
        [shard for _, shards in opened for shard in shards],
        token_names=token_names(said.fields),
        has_unknown_ids=any(file.said.vocab_size is None for file, _ in opened),
    )


def _as_setting(message: str) -> str:
    return (
        message.replace("pass --split", "set --split")
        .replace("--split ", "data.split: ")
        .replace("--split", "data.split")
    )
