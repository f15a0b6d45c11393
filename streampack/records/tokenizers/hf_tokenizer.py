"""Hugging Face tokenizers: each text is tokenised once, whole, and its offsets give the mask."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from streampack.base.arrays import span_indices
from streampack.base.text import decode_text
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option, require
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.media.processor import ProcessorInfo, ProcessorParts
from streampack.records.checks import load_fault, quote
from streampack.records.shapes.content import Conversation, Document, Example, Pieces
from streampack.records.tokenizers.dropped import LOST_REASONING
from streampack.records.tokenizers.encoder import Encoded, TextEncoder
from streampack.records.tokenizers.escapes import EscapedEncoder
from streampack.records.tokenizers.expansion import ExpandedItem, SpanExpander, load_processor, open_expanders
from streampack.records.tokenizers.fim import KEPT_WHOLE, REARRANGED, FillInMiddle
from streampack.records.tokenizers.identity import both_digests, named_templates
from streampack.records.tokenizers.special_text import SpecialText, turn_markers
from streampack.records.tokenizers.template import ChatTemplate, Span, spaced_for
from streampack.records.tokenizers.turns import TurnFinder
from streampack.records.tokenizers.words import any_of

_NO_TEMPLATE = "none"
_MAX_FINDERS = 64
_JOINED = "prompt and completion were joined as they are, with no chat template"
_BARE_PROMPT = "the prompt was written as it is, with no chat template"


@dataclass(slots=True)
class _Rendering:
    """A text, and the spans whose mask differs from `default`. Plain text still needs its BOS and EOS."""

    text: str
    spans: list[Span] | None
    default: bool
    plain: bool
    notes: set[str]
    holes: Sequence[Span] = ()  # what is untrained, whatever the spans say
    weights: Sequence[tuple[Span, float]] = ()  # of the answers whose weight is not 1
    trains_end: bool = True
    is_open: bool = False  # it is a prompt, which gets no EOS
    media: Sequence[ExpandedItem] = ()
    is_escaped: bool = False  # it spells control tokens that are meant as text


class HuggingFaceTokenizer:
    processor: ProcessorInfo | None

    def __init__(
        self, name: str, loaded: Any, config: PrepareConfig, parts: ProcessorParts | None = None
    ) -> None:
        """With the `parts` of a processor, whose tokenizer `loaded` is, it also takes media."""
        if not hasattr(loaded, "backend_tokenizer"):
            raise ConfigError(
                f"The tokenizer {name!r} gives no character offsets, which labels need. "
                "Use a name, a folder or a transformers tokenizer that has a tokenizer.json."
            )
        saved = json.loads(loaded.backend_tokenizer.to_str())
        vocabulary = _vocabulary(loaded, saved)
        templates = (parts and parts.chat_template) or loaded.chat_template
        sources = _template_sources(config.chat_template, templates)
        of_rules, of_vocabulary = both_digests(saved, vocabulary)
        self.info = TokenizerInfo(
            name=name,
            fingerprint=of_rules,
            vocab_size=max(vocabulary.values()) + 1,
            pad_token_id=loaded.eos_token_id if loaded.pad_token_id is None else loaded.pad_token_id,
            vocabulary=of_vocabulary,
            chat_templates=sources or None,
            template_variables=_read_variables(config.template_variables, sources) or None,
        )
        self._encoder = TextEncoder(loaded.backend_tokenizer, saved)
        self._start, self._after, self._end = _document_marks(loaded)
        self.processor, self._expanders = open_expanders(parts, config) if parts else (None, [])
        self._bos = loaded.bos_token
        variables = {**loaded.special_tokens_map, **config.template_variables}
        controls = [token["content"] for token in saved["added_tokens"]]
        self._sources, self._variables, self._controls = sources, variables, controls
        self._fim = FillInMiddle.of(config, controls)
        self._finders: dict[tuple[str, str], TurnFinder] = {}
        self._special_text = self._policy(
            config.special_text, saved["added_tokens"], loaded.special_tokens_map
        )
        self._unmovable = any_of([*self._fim.markers, *self._special_text.controls] if self._fim else ())
        self._end_text = self._encoder.backend.decode(self._end, skip_special_tokens=False).strip()
        self._unknown = _unknown_token(saved["model"], vocabulary)
        self.rules = repr((sources, variables, config.special_text, self._start, self._end))

    def _policy(self, name: str, added: list[dict[str, Any]], named: dict[str, Any]) -> SpecialText:
        templates = [ChatTemplate(source, self._variables) for source in self._sources.values()]
        markers = turn_markers(templates, self._controls)
        of_media = {token for expander in self._expanders for token in expander.tokens}
        markers |= {token for token in self._controls if token in of_media or token in named.values()}
        return SpecialText(name, [token["content"] for token in added if token["special"]], markers, named)

    @cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._encoder.backend, self._special_text.controls)

    @classmethod
    def of_tokenizer(cls, source: Any, config: PrepareConfig) -> Self:
        if isinstance(source, str):
            return cls(source, _load(source), config)
        return cls(getattr(source, "name_or_path", "") or "unnamed", source, config)

    @classmethod
    def of_processor(cls, config: PrepareConfig) -> Self:
        name, parts = load_processor(config)
        return cls(name, parts.tokenizer, config, parts)

    @property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer`, which adds, pads and truncates nothing."""
        return self._encoder.backend

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return str(self._encoder.backend.decode(list(map(int, ids)), skip_special_tokens=False))

    def encode(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray] | InputError]:
        renderings: list[_Rendering | InputError] = []
        for example in examples:
            try:
                rendering = self._render(example)
                renderings.append(
                    _expanded(rendering, example, self._expanders) if self._expanders else rendering
                )
            except InputError as error:
                renderings.append(error)
        good = [
            rendering
            for rendering in renderings
            if isinstance(rendering, _Rendering) and not rendering.is_escaped
        ]
        with_offsets = any(each.spans or each.holes or each.weights or each.media for each in good)
        encodings = iter(self._encoder.encode([rendering.text for rendering in good], with_offsets))

        def fields(rendering: _Rendering) -> dict[str, np.ndarray] | InputError:
            encoding = (
                self._escaped_encoder.encode(rendering.text) if rendering.is_escaped else next(encodings)
            )
            return encoding if isinstance(encoding, InputError) else self._label(rendering, encoding)

        return [fields(each) if isinstance(each, _Rendering) else each for each in renderings]

    def _render(self, example: Example) -> _Rendering:
        content, notes, policy = example.content, example.notes, self._special_text
        if isinstance(content, Document):
            pieces, is_escaped = policy.in_text(
                content.pieces or [(content.text, True)], notes, is_laid_out=example.shape == "segments"
            )
            if content.pieces is not None:
                return self._render_pieces(pieces, False, notes, is_escaped)
            text = pieces[0][0] if example.media else self._rearranged(pieces[0][0], is_escaped, notes)
            return _Rendering(self._spelt(text), None, True, True, notes, is_escaped=is_escaped)
        assert isinstance(content, Conversation)
        finder = self._finder(content, notes)
        if finder is None:
            if content.plain is None:
                raise ConfigError(
                    f"A conversation needs a chat template, and {self.info.name!r} is used without one. For "
                    "a base model, name the tokenizer of its instruct model, or pass "
                    + Option("prepare.chat_template", "FILE", is_example=True)
                    + ". Only a 'prompt' and its answer, or a transcript, can do without."
                )
            if content.trained_weights:
                raise InputError(
                    f"a message's weight needs a chat template. Give the record a {LOSS_WEIGHT} instead."
                )
            notes.add(_BARE_PROMPT if content.is_prompt else _JOINED)
            if any("reasoning_content" in message for message in content.messages):
                notes.add(LOST_REASONING)
            pieces, is_escaped = policy.in_text(content.plain, notes, is_prompted=True)
            rendering = self._render_pieces(pieces, content.train_prompts, notes, is_escaped)
            rendering.is_open = content.is_prompt
            return rendering
        chat = spaced_for(finder.template, content) if self._expanders else content
        chat, is_escaped = policy.in_chat(chat, finder.marks, notes)
        if chat.variables != content.variables:
            finder = self._finder(chat, notes) or finder
        text, spans, holes = finder.find(chat, notes)
        differing = [span for index, span in spans.items() if chat.trained[index] != chat.train_prompts]
        weights = [(spans[index], weight) for index, weight in chat.trained_weights.items()]
        return _Rendering(
            text, differing, chat.train_prompts, False, notes, holes, weights, is_escaped=is_escaped
        )

    def _rearranged(self, text: str, is_escaped: bool, notes: set[str]) -> str:
        """The markers are spelt in it, so it gets the tokens that a prompt of this form will."""
        if not (self._fim and (parts := self._fim.arrange(text))):
            return text
        if is_escaped or self._unmovable.search(text):
            notes.add(KEPT_WHOLE)
            return text
        notes.add(REARRANGED)
        return "".join(part for part, _ in parts)

    def _spelt(self, text: str) -> str:
        for expander in self._expanders:
            text = expander.marker.spelt(text)
        return text

    def _render_pieces(
        self, pieces: Pieces, train_all: bool, notes: set[str], is_escaped: bool
    ) -> _Rendering:
        text, spans = "", []
        for piece, trained in pieces:
            piece = self._spelt(piece)
            if trained and piece and not train_all:
                spans.append((len(text), len(text) + len(piece)))
            text += piece
        trains_end = train_all or pieces[-1][1]
        return _Rendering(text, spans, train_all, True, notes, trains_end=trains_end, is_escaped=is_escaped)

    def _finder(self, chat: Conversation, notes: set[str]) -> TurnFinder | None:
        """A record's own variables may change how turns open and end, so each set of them has its own."""
        kind = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        source = self._sources.get(kind)
        for name in chat.variables:
            if source is None or name not in source:
                notes.add(f"'chat_template_kwargs' sets {quote(name)}, which no template reads")
        if source is None:
            return None
        key = kind, json.dumps(chat.variables) if chat.variables else ""
        if (finder := self._finders.get(key)) is None:
            if len(self._finders) > _MAX_FINDERS:
                self._finders = {}
            markers = [expander.marker for expander in self._expanders]
            template = ChatTemplate(source, self._variables | chat.variables, markers)
            finder = self._finders[key] = TurnFinder(template, self._controls)
        return finder

    def _label(self, rendering: _Rendering, encoding: Encoded) -> dict[str, np.ndarray] | InputError:
        ids = encoding.ids
        start, end = self._added(rendering, ids)
        if self._unknown and self._unknown[1] in ids and self._unknown[0] not in rendering.text:
            rendering.notes.add(
                f"text that the tokenizer cannot spell became its unknown token, {self._unknown[0]}; filter "
                "it out, or use a tokenizer that falls back to bytes"
            )
        fields = {
            "input_ids": np.concatenate([start, ids, end], dtype=np.uint32, casting="unsafe")
            if start or end
            else ids
        }
        tables = []
        for expander in self._expanders:
            try:
                if len(table := expander.table(rendering.text, encoding, rendering.media)):
                    table[:, :2] += len(start)
                    tables.append(table)
                    fields[expander.kind.plural] = table
            except InputError as error:
                return error
        if rendering.spans is None:
            return fields
        mask = fields["loss_mask"] = np.full(len(fields["input_ids"]), rendering.default, np.uint8)
        for span in rendering.spans:
            first, last = encoding.overlapping(rendering.text, span)
            if first >= last:
                return InputError("the tokenizer gives no token for one of its answers. Remove the record.")
            mask[len(start) + first : len(start) + last] = not rendering.default
        for span in rendering.holes:
            first, last = encoding.overlapping(rendering.text, span)
            mask[len(start) + first : len(start) + last] = 0
        if rendering.weights:
            weights = fields[LOSS_WEIGHT] = np.ones(len(mask), np.float32)
            for span, weight in rendering.weights:
                first, last = encoding.overlapping(rendering.text, span)
                weights[len(start) + first : len(start) + last] = weight
        if end:
            mask[-len(end) :] = rendering.trains_end and (rendering.plain or rendering.default)
        for table in tables:
            mask[span_indices(table[:, 0], table[:, 1] - table[:, 0])] = 0
        return fields

    def _added(self, rendering: _Rendering, ids: np.ndarray) -> tuple[list[int], list[int]]:
        """Return the ids before and after those of the text."""
        if rendering.plain:
            start = self._start if ids[: len(self._start)].tolist() != self._start else []
            return start, [] if rendering.is_open or self._is_ended(rendering.text, ids) else self._end
        # Unlike a tokenizer, a processor adds its special tokens to a chat that does not begin with a BOS.
        if self._expanders and not (self._bos and rendering.text.startswith(self._bos)):
            return self._start, self._after
        return [], []

    def _is_ended(self, text: str, ids: np.ndarray) -> bool:
        """A line break after the EOS does not call for another."""
        is_spelt = bool(self._end_text) and text[-200:].rstrip().endswith(self._end_text)
        return is_spelt or ids[-len(self._end) :].tolist() == self._end


def _expanded(rendering: _Rendering, example: Example, expanders: Sequence[SpanExpander]) -> _Rendering:
    for expander in expanders:
        text, items, moved = expander.expand(rendering.text, example.media_of(expander.kind))
        if items:
            spans, holes = list(map(moved, rendering.spans or ())), list(map(moved, rendering.holes))
            items += [item._replace(span=moved(item.span)) for item in rendering.media]
            weights = [(moved(span), weight) for span, weight in rendering.weights]
            rendering = replace(rendering, text=text, spans=spans, holes=holes, weights=weights, media=items)
    return rendering


def _read_variables(variables: dict[str, Any], sources: dict[str, str]) -> dict[str, Any]:
    """Return those of the variables that a template reads, as a manifest stores them."""
    read = {
        name: value for name, value in variables.items() if any(name in each for each in sources.values())
    }
    return dict(json.loads(json.dumps(read, default=str)))


def _vocabulary(loaded: Any, saved: dict[str, Any]) -> dict[str, int]:
    """Return what `get_vocab` would, which is slow.

    A few classes have their own, and of two tokens with one id only one is saved.
    """
    vocabulary, usual = saved["model"]["vocab"], require("transformers", "hf").PreTrainedTokenizerFast
    is_whole = len(vocabulary) == loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False)
    if getattr(type(loaded), "get_vocab", None) is usual.get_vocab and is_whole and type(vocabulary) is dict:
        return vocabulary | {token["content"]: token["id"] for token in saved["added_tokens"]}
    return loaded.get_vocab()


def _unknown_token(model: dict[str, Any], vocabulary: dict[str, int]) -> tuple[str, int] | None:
    if model.get("unk_id") is not None:
        return model["vocab"][model["unk_id"]][0], model["unk_id"]
    return (
        (model["unk_token"], vocabulary[model["unk_token"]]) if model.get("unk_token") in vocabulary else None
    )


def _load(name: str) -> Any:
    transformers = require("transformers", "hf")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the files and the converters each raise kinds of their own
        raise ConfigError(
            f"The tokenizer {name!r} cannot be loaded: {load_fault(name, error)} "
            "Give a model's name on the Hugging Face Hub, a folder that holds a tokenizer, or 'bytes'."
        ) from (None if "://" in name else error)  # the Hub's client quotes a URL with its secrets


def _document_marks(loaded: Any) -> tuple[list[int], list[int], list[int]]:
    """Return what the tokenizer itself adds before and after a text, and the end of a plain document."""
    probe = loaded("x", return_special_tokens_mask=True)
    ids, added = list(probe["input_ids"]), list(probe["special_tokens_mask"])
    if 0 not in added:
        raise ConfigError("The tokenizer has no vocabulary. Check that its folder holds a tokenizer.json.")
    after = ids[len(added) - added[::-1].index(0) :]
    return ids[: added.index(0)], after, after if loaded.eos_token_id is None else [loaded.eos_token_id]


def _template_sources(
    path: str | os.PathLike[str] | None, templates: str | dict[str, str] | None
) -> dict[str, str]:
    """Return the templates by their use: `default`, and `tool_use` where a model has a second one."""
    if path == _NO_TEMPLATE:
        return {}
    if path is not None:
        try:
            templates = decode_text(Path(path).read_bytes())
            if Path(path).suffix.lower() == ".json":
                templates = json.loads(templates)["chat_template"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"The chat template {str(path)[:200]!r} cannot be read ({error}). Give a Jinja file, or a "
                "JSON file with a 'chat_template'. To use a model's template, name that model in "
                + Option("prepare.tokenizer")
                + "."
            ) from None
    return named_templates(templates)
