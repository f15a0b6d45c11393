"""A whole search: the scan, and then all that can be said of the first samples that it found."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.garbage import fewer_collections
from streampack.base.parallel import Parallelism, usable_cores
from streampack.catalog.lazy_units import NoTotalsError
from streampack.catalog.raw_options import prepare_options
from streampack.config.load import ConfigLike
from streampack.config.prepare import PrepareConfig, as_names, prepare_config
from streampack.errors import ConfigError, StateError, spelling, warn
from streampack.formats.tokens.documents import FileDescription
from streampack.records.tokenizers.tokenizer import Tokenizer, tokenizer_of
from streampack.report.samples import find_tokenizer
from streampack.report.search.copies import find_copies
from streampack.report.search.corpus import Corpus
from streampack.report.search.exclude_list import entries_to_keep, write_list
from streampack.report.search.findings import Findings, Hit
from streampack.report.search.items import Item, read_items
from streampack.report.search.lines import WantedLine, find_lines
from streampack.report.search.matching import SetMatcher, TextMatcher
from streampack.report.search.scan import Block, Job, Scanner, scan
from streampack.report.search.spelling import IdSpelling, Spelling
from streampack.report.search.steps import holds_any, trace_steps
from streampack.report.target import Target, open_target
from streampack.storage.urls import redact

MAX_TEXT = 1 << 14
_OVERLAP = 4 * MAX_TEXT  # tokens, of which a character has four at most
_CONTEXT, _SHOWN = 32, 160  # tokens on either side of what was found, and of that itself
_READING = {"split", "format", "encoding", "quoting", "text_unit", "ignore", "dtype", "eos_token_id"}

Matcher = TextMatcher | SetMatcher


@dataclasses.dataclass(frozen=True)
class Query:
    """One of the first three says what is searched for."""

    text: str | None = None
    items: Sequence[Item] | None = None
    duplicates: bool = False
    show: int = 100
    last_step: int | None = None
    tokenizer: Any = None


class _Detail(NamedTuple):
    """What was found in one sample."""

    spans: np.ndarray  # rows of (first, end), in its tokens
    has_loss: bool
    excerpt: list[np.ndarray]  # the tokens before the best span, in it and after it
    text: int = 0  # of the evaluation set
    covered: int = 0


def _found_in(matcher: Matcher, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples that match, and the texts that they hold."""
    matches = matcher.match(*matcher.spelling.spell(block.target.tokens, block.bounds))
    matches = matches[~block.target.skipped[matches["row"]]]
    return block.samples[np.unique(matches["row"])], np.unique(matches["text"])


def _details_in(matcher: Matcher | None, block: Block) -> dict[int, _Detail]:
    """Without a matcher, all of a sample counts."""
    details = {}
    for row, sample in enumerate(block.samples.tolist()):
        place = slice(*block.bounds[row : row + 2])
        tokens, trained = block.target.tokens[place], block.target.mask[place] != 0
        trained[0] &= block.first > 0
        spans, best, found = np.array([[0, len(tokens)]]), 0, (0, 0)
        if matcher:
            if not len(matches := matcher.match(*matcher.spelling.spell(tokens, np.array([0, len(tokens)])))):
                continue
            ends = matcher.spelling.token_ends(tokens)
            spans = np.stack(
                [ends.searchsorted(matches["first"], "right"), ends.searchsorted(matches["end"]) + 1], 1
            )
            best = np.lexsort((matches["first"] - matches["end"], -matches["covered"]))[0]
            found = matches[["text", "covered"]][best].item()
        first, end = spans[best].tolist()
        cuts = [max(first - _CONTEXT, 0), first, min(end, first + _SHOWN), end, end + _CONTEXT]
        excerpt = [tokens[cuts[at] : cuts[at + 1]].copy() for at in (0, 1, 3)]
        has_loss = bool(np.diff(offsets_of(trained)[spans]).any())
        details[sample] = _Detail(spans + block.first, has_loss, excerpt, *found)
    return details


def _details(corpus: Corpus, matcher: Matcher | None, addresses: np.ndarray) -> dict[int, _Detail]:
    shards, details = addresses >> 32, dict[int, _Detail]()
    jobs = [
        Job(number, corpus.catalog.shards[number], addresses[shards == number] & 0xFFFFFFFF)
        for number in np.unique(shards).tolist()
    ]
    scanner = Scanner(functools.partial(_details_in, matcher), _OVERLAP)
    for scanned in scan(scanner, jobs, Parallelism(corpus.parallelism.processes)):
        for sample, new in (pair for block in scanned.results for pair in block.items()):
            old = details.setdefault(address := scanned.job.number << 32 | sample, new)
            if old is not new:  # another part of a long sample
                spans = np.concatenate([old.spans, new.spans])
                details[address] = old._replace(spans=spans, has_loss=old.has_loss or new.has_loss)
    return dict(sorted(details.items()))


def _reasons(corpus: Corpus, shard: int, details: dict[int, _Detail]) -> Iterator[str | None]:
    """Yield why the run does not read what was found in each of these samples of one shard, or None."""
    reasons, table = corpus.left_out(shard), corpus.table
    loaded = next(table.each([shard])) if corpus.target.width else None
    for sample, detail in details.items():
        reason = next((name for name, flags in reversed(reasons.items()) if flags[sample]), None)
        if not reason and loaded and loaded.is_whole is not None and not loaded.is_whole[sample]:
            pieces = loaded.others[loaded.others["sample"] == sample]
            is_kept = len(pieces) and holds_any(table.sequences_of(pieces).pieces, detail.spans)
            reason = None if is_kept else "packing.overlong"
        yield reason


def _hits(corpus: Corpus, details: dict[int, _Detail], tokenizer: Tokenizer | None) -> list[Hit]:
    catalog, hits, wanted = corpus.catalog, list[Hit](), list[WantedLine]()
    decode = tokenizer.decode if tokenizer else lambda ids: "".join(f" {each}" for each in ids.tolist())
    for number in sorted({address >> 32 for address in details}):
        own = {address & 0xFFFFFFFF: detail for address, detail in details.items() if address >> 32 == number}
        shard, name = catalog.shards[number], catalog.sources[catalog.source_of[number]].name
        keys, reasons = shard.keys(np.array(list(own))), _reasons(corpus, number, own)
        for (sample, detail), key, reason in zip(own.items(), keys, reasons, strict=True):
            known = [ids[ids < tokenizer.info.vocab_size] if tokenizer else ids for ids in detail.excerpt]
            before, text, after = map(decode, known)
            if (both := decode(np.concatenate(known[:2]))).startswith(before):  # with a first space
                text = both[len(before) :]
            wanted.append(WantedLine(number, key, origin := shard.origin(key), text))
            hit = Hit(corpus.id_of(number << 32 | sample), key, name, origin and redact(origin))
            hit.before, hit.text, hit.after = before, text + "..." * (len(known[1]) == _SHOWN), after
            hit.left_out, hit.has_loss = reason, detail.has_loss
            hits.append(hit)
    for at, file, line in find_lines(corpus.target, wanted):
        hits[at].source, hits[at].line = f"{file}, line {line}", line
    return hits


def _add_steps(findings: Findings, target: Target, details: dict[int, _Detail], last: int | None) -> None:
    if target.stream is None:
        reason = " ".join(target.problems) or "Name the run's config to see them."
        findings.notes.append(f"The steps are unknown. {reason}")
        return
    if target.overlong_refusal:
        findings.notes.append(
            f"A loader would refuse over-long samples. The steps assume {target.config.packing.overlong!r}."
        )
    spans = {address: detail.spans for address, detail in details.items()}
    try:
        deliveries, findings.steps = trace_steps(target, spans, last, findings.notes)
    except (StateError, NoTotalsError) as error:
        findings.notes.append(f"The steps are unknown. {error}")
        return
    for hit, steps in zip(findings.hits, deliveries.values(), strict=True):
        hit.steps = steps
        if not all(each.is_past for each in steps):  # as where `set_weights` has raised a weight of 0
            hit.left_out = None


def _tokenizer(target: Target, name: Any, *, is_needed: bool) -> Tokenizer | None:
    """A raw source's own goes first, since it may be an object that no name leads to."""
    sections = (prepare_options(entry.config, target.config) for entry in target.catalog.entries)
    given = next((each.tokenizer for each in sections if each and each.tokenizer is not None), None)
    if name is None and given is not None and not isinstance(given, str):
        return tokenizer_of(PrepareConfig(tokenizer=given))
    tokenizer, notes = find_tokenizer(
        target.catalog, given if name is None and not target.catalog.tokenizer else name
    )
    if tokenizer is None and is_needed:
        reason = notes[0].partition("them. ")[2]
        raise ConfigError(
            f"Searching for text needs the data's tokenizer. {reason} Name it with --tokenizer."
        )
    return tokenizer


@fewer_collections()
def _matcher(target: Target, query: Query, tokenizer: Tokenizer | None) -> Matcher | None:
    if query.items is not None:
        templates = (info.chat_templates or {} for info in target.catalog.tokenizers.values())
        template = " ".join(text for each in templates for text in each.values()).replace("\\n", "\n")
        return SetMatcher(
            Spelling(tokenizer, is_loose=True) if tokenizer else IdSpelling(), query.items, template
        )
    return TextMatcher(Spelling(tokenizer, is_loose=False), query.text) if tokenizer and query.text else None


def check_query(text: str | None, has_items: bool, duplicates: bool) -> None:
    if (text is not None) + has_items + duplicates != 1:
        raise ConfigError(
            "Search for one thing: a text, an evaluation set (--against FILE), or --duplicates."
        )
    if text is not None and not (text.strip() and len(text) <= MAX_TEXT):
        raise ConfigError(f"The text has {len(text.strip()):,} characters. Give from 1 to {MAX_TEXT:,}.")


def search(target: Target, query: Query, parallelism: Parallelism, out: str | None = None) -> Findings:
    storage, items = target.catalog.storage, query.items or ()
    kept = entries_to_keep(out, target.config, storage) if out else []
    has_only_ids = all(any(not isinstance(text.value, str) for text in item.texts) for item in items)
    tokenizer = _tokenizer(target, query.tokenizer, is_needed=bool(query.text) or not has_only_ids)
    matcher, corpus, texts = _matcher(target, query, tokenizer), Corpus(target, parallelism), set[int]()
    if matcher:
        parts = [np.empty(0, np.int64)]
        for scanned in corpus.scan(Scanner(functools.partial(_found_in, matcher), _OVERLAP)):
            parts += [scanned.job.number << 32 | samples for samples, _ in scanned.results if len(samples)]
            texts.update(text for _, own in scanned.results for text in own.tolist())
        addresses = np.unique(np.concatenate(parts))
    else:
        addresses = (copies := find_copies(corpus))["address"]
    catalog = corpus.catalog
    counts = np.bincount(catalog.source_of[addresses >> 32], minlength=len(catalog.sources)).tolist()
    by_source = {source.name: count for source, count in zip(catalog.sources, counts, strict=True)}
    findings = Findings(corpus.samples, corpus.tokens, addresses, catalog.labels, by_source)
    findings.notes, findings.world_size = corpus.notes + target.warnings, target.layout.world_size
    if retired := [
        each.name for each in (target.checkpoint.sources if target.checkpoint else ()) if each.retired
    ]:
        findings.notes.append(f"Sources that have left the config were not searched: {', '.join(retired)}.")
    if out:
        labels = [catalog.labels[at] for at in np.unique(addresses >> 32).tolist()]
        write_list(out, kept, findings.each_id(), labels, storage)

    details = _details(corpus, matcher, addresses[: query.show])
    findings.hits = _hits(corpus, details, tokenizer)
    if isinstance(matcher, SetMatcher):
        findings.items, findings.found_items = (
            len(items),
            [items[at].place for at in matcher.items_with(texts)],
        )
        findings.unsearched_items = [items[at].place for at in matcher.unsearched]
        for hit, detail in zip(findings.hits, details.values(), strict=True):
            hit.item = items[matcher.item_of[detail.text]].place
            hit.overlap = detail.covered / int(matcher.own_letters[detail.text])
    elif not matcher:
        sources = [catalog.source_of[copies[name] >> 32] for name in ("address", "original")]
        findings.across_sources = int(np.count_nonzero(sources[0] != sources[1]))
        for hit, original in zip(findings.hits, copies["original"][: query.show].tolist(), strict=True):
            hit.copy_of = corpus.id_of(original)
    if details and (matcher or target.checkpoint or query.last_step is not None):
        _add_steps(findings, target, details, query.last_step)
    return findings


def find(
    source: ConfigLike,
    text: str | None = None,
    *,
    against: str | os.PathLike[str] | Sequence[str] | None = None,
    duplicates: bool = False,
    out: str | os.PathLike[str] | None = None,
    state: str | os.PathLike[str] | None = None,
    earlier: Sequence[ConfigLike] = (),
    world_size: int | None = None,
    last_step: int | None = None,
    show: int = 100,
    tokenizer: Any = None,
    threads: int | None = None,
    ray_address: str | None = None,
    **reading: Any,
) -> Findings:
    """Return the samples that hold a text, that overlap an evaluation set, or that are copies.

    The arguments are the flags of `streampack find`.

    Args:
        source: A config, or a folder of shards.
        reading: How `against` is read: `split`, `format`, `encoding`, `quoting`, `text_unit`, `ignore`,
            `dtype` and `eos_token_id`.
    """
    check_query(text, against is not None, duplicates)
    if unknown := reading.keys() - _READING:
        raise ConfigError(f"find has no argument {min(unknown)!r}.")
    target = open_target(
        os.fspath(source) if isinstance(source, os.PathLike) else source,
        world_size=world_size,
        state=Path(state) if state else None,
        earlier=earlier,
        parallelism=Parallelism(ray_address=ray_address),
    )
    items = None
    if against is not None:
        paths = as_names(os.fspath(against) if isinstance(against, os.PathLike) else against)
        description = FileDescription(reading.pop("dtype", None), reading.pop("eos_token_id", None))
        with spelling("python"):
            items = read_items(
                list(map(os.fspath, paths)), target.catalog.storage, prepare_config(**reading), description
            )
    query = Query(text, items, duplicates, max(show, 0), last_step, tokenizer)
    parallelism = Parallelism(threads or usable_cores(), ray_address)
    findings = search(target, query, parallelism, os.fspath(out) if out else None)
    for note in findings.notes:
        warn(note, stacklevel=2)
    return findings
