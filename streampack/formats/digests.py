"""The digests by which a holdout divides samples. A sample must keep its side, so never change them.

They depend on a sample's token ids, its loss mask and its media, and not on how or where it is stored.

`mix` is the output function of SplitMix64, with its increment, and sums are modulo 2**64.

- The digest of some tokens is `mix` of the sum of `mix(position * 2**32 + id)`, with positions from 0.
- A sequence's prompt is the tokens before its first loss, if they are two or more. The mask of the first
  token is ignored.
- A sample's content digest is the sum of its sequences' digests.
- Its prompt digest is that of its shortest prompt, and of several the lowest. Without a prompt, it is the
  content digest.
- For each payload of media in turn, a digest becomes `mix` of itself, plus the XXH3-64 of the file. A prompt
  takes only those that begin in it.

`catalog/holdout.py` gives the turns of a chat with media, which are the samples `KEY#1`, `KEY#2` and so on,
the digests of the first. It holds a sample out if `mix` of its digest is below the share times 2**64.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.jit import kernel, lean_kernel
from streampack.base.waiting import beat
from streampack.formats.samples.fields import Field
from streampack.formats.shard import Shard, Wanted
from streampack.formats.target import Target
from streampack.media.kind import MediaKind

_Spans = tuple[np.ndarray, np.ndarray]  # as `Shard.spans` gives them
_TOKENS_AT_ONCE, _TOKENS_FOR_A_SPAN = 1 << 22, 1 << 16
_SHORTEST_PROMPT = 2  # one token may be a start token, which all samples have


class Digests(NamedTuple):
    """A uint64 for each sample. Where a sample has no prompt, the two are equal."""

    prompt: np.ndarray
    content: np.ndarray


class ShardDigests(NamedTuple):
    digests: Digests
    is_damaged: np.ndarray  # for each sample. Its digests then mean nothing.
    problem: str = ""  # with the first of those


def mixed(values: Any) -> Any:
    """Return SplitMix64's output for a uint64, or for each of an array."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


_mixed = lean_kernel(mixed)


@lean_kernel
def _sum_ids(ids: np.ndarray, first: int, end: int) -> Any:
    """Return the sum of a value for each of these tokens, which stands for its position and its id."""
    total = np.uint64(0)
    for position in range(first, end):
        total += _mixed(np.uint64(position) << np.uint64(32) | np.uint64(ids[position]))
    return total


@kernel
def _of_sequences(ids: np.ndarray, mask: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each sequence's prompt length, which is 0 if it has none, and its two digests."""
    count = len(bounds) - 1
    lengths, prompts, contents = (
        np.empty(count, np.int64),
        np.empty(count, np.uint64),
        np.empty(count, np.uint64),
    )
    for sequence in range(count):
        start, end = bounds[sequence], bounds[sequence + 1]
        length = 1  # a first token never has a loss, whatever its mask says
        while start + length < end and not mask[start + length]:
            length += 1
        lengths[sequence] = length if _SHORTEST_PROMPT <= length < end - start else 0
        of_prompt = _sum_ids(ids[start:end], 0, lengths[sequence])
        prompts[sequence] = _mixed(of_prompt)
        contents[sequence] = _mixed(of_prompt + _sum_ids(ids[start:end], lengths[sequence], end - start))
    return lengths, prompts, contents


def _of_tokens(target: Target, lengths: np.ndarray, counts: np.ndarray) -> tuple[Digests, np.ndarray]:
    """Return the digests of samples that have `counts` sequences each, and the lengths of their prompts."""
    prompt_lengths, prompts, contents = _of_sequences(target.tokens, target.mask, offsets_of(lengths))
    contents = np.add.reduceat(contents, firsts := offsets_of(counts)[:-1])
    # A group goes by its shortest prompt, which for the turns of a chat is that of the first.
    owners = np.repeat(np.arange(len(counts)), counts)
    shortest = np.lexsort((prompts, prompt_lengths, prompt_lengths == 0, owners))[firsts]
    has_prompt = prompt_lengths[shortest] > 0
    return Digests(np.where(has_prompt, prompts[shortest], contents), contents), prompt_lengths[shortest]


def _runs(shard: Shard, lengths: np.ndarray, spans: Mapping[MediaKind, _Spans]) -> Iterator[Wanted]:
    """Yield the samples that have tokens, in runs whose tokens and media fit in memory."""
    load = lengths + sum(np.diff(offsets) for offsets, _ in spans.values()) * _TOKENS_FOR_A_SPAN
    samples = np.flatnonzero(lengths)
    firsts = np.flatnonzero(np.diff(offsets_of(load[samples])[:-1] // _TOKENS_AT_ONCE, prepend=-1))
    for first, end in itertools.pairwise([*firsts.tolist(), len(samples)]):
        yield Wanted(shard, samples[first:end], np.arange(end - first))


def _add_media(
    digests: Digests,
    prompt_lengths: np.ndarray,
    samples: np.ndarray,
    target: Target,
    spans: Mapping[MediaKind, _Spans],
) -> None:
    """Chain each payload to its sample's content, and to its prompt unless it comes after that."""
    files = target.files()
    for kind, (offsets, table) in spans.items():
        for name in kind.payload_files(files):
            (places, data), number = files[name], int(name.split(".")[1])
            rows = np.flatnonzero((places["size"] >= 0) & ~target.skipped)
            of_files = np.array(
                [xxh3_64_intdigest(data[at : at + size].data) for at, size in places[rows].tolist()],
                np.uint64,
            )
            starts = table["start"][offsets[samples[rows]] + number]
            is_in_prompt = (starts < prompt_lengths[rows]) | (prompt_lengths[rows] == 0)
            digests.content[rows] = mixed(digests.content[rows]) + of_files
            digests.prompt[rows[is_in_prompt]] = (mixed(digests.prompt[rows]) + of_files)[is_in_prompt]


def read_digests(shard: Shard, fields: Mapping[str, Field]) -> ShardDigests:
    """Read all of a shard's samples. `fields` are those of its dataset."""
    summary, lengths = shard.summary, shard.lengths()[0].astype(np.int64)
    spans = {kind: shard.spans(kind) for kind in summary.kinds}
    payloads = {name: fields[name] for kind in spans for name in kind.payload_files(fields)}
    offsets, sequence_lengths = np.arange(len(lengths) + 1), lengths
    if summary.sequences:
        offsets, table = shard.sequences()
        sequence_lengths = table["length"]
    prompt, content = np.zeros((2, len(lengths)), np.uint64)
    is_damaged, problem = np.zeros(len(lengths), bool), ""
    token_type = np.uint16 if summary.max_token_id < 1 << 16 else np.int32
    with contextlib.closing(shard.new_reader(salvage=True)) as reader:
        for wanted in _runs(shard, lengths, spans):
            samples = wanted.samples
            target = Target(np.zeros_like(samples), lengths[samples], payloads, token_type, skip=True)
            reader.start_task([wanted] if shard.is_remote else [])
            reader.read_into(wanted, target)
            counts = offsets[samples + 1] - offsets[samples]
            of_sequences = sequence_lengths[span_indices(offsets[samples], counts)]
            digests, prompt_lengths = _of_tokens(target, of_sequences, counts)
            _add_media(digests, prompt_lengths, samples, target, spans)
            prompt[samples], content[samples] = digests
            is_damaged[samples], problem = target.skipped, problem or "".join(target.damage[:1])
            beat()
    return ShardDigests(Digests(prompt, content), is_damaged, problem)
