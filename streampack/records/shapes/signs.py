"""What a value shows of itself: that it is prose, a verdict on an answer, or media.

Names only refine that. Ids, URLs, dates, scores and tags show none of the three.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streampack.media.kinds import KINDS
from streampack.records.checks import MAX_DEPTH, plain_name

# Scripts that put no spaces between words, such as Thai and Chinese.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_SENTENCE_ENDS = tuple(".?!。？！؟।")  # noqa: RUF001 (other scripts' marks)
_NEXT_SENTENCE = re.compile(r"[a-z][.?!] [A-Z]")
_BETWEEN_TAGS = re.compile(r"[,;|>/、，]")  # noqa: RUF001
_URL = re.compile(r"\s*[a-z][a-z0-9+]{1,9}://\S*\s*")
_WORDS = re.compile(r"[^\W_]+")

_IDENTIFIER = re.compile(
    r"(\w+_)?(id|uuid|uid|key|hash|url|uri|link|licen[sc]e|copyright|citation|user_agent)s?"
)
_TAG = re.compile(
    r"(\w+_)?((sub)?(categor(y|ie)|topic|domain|subject|field)|tag|keyword|skill|title|name|author|model|lang"
    r"|language|dataset|date|time|timestamp|at|country|sentiment|emotion|genre|split)s?"
)
_TAG_OR_TEXT = re.compile(r"(\w+_)?(source|origin|task|type|kind|style|label|constraint)s?")
# What a synthetic record was derived from, as in MetaMathQA and Magicoder.
_PROVENANCE = re.compile(
    r"(original|orig|seed)_(question|query|problem|instruction|prompt|answer|response)s?|seed(_data|_text)?"
)

_GOOD = (
    "correct|good|desirable|chosen|preferred|pass(ed)?|(?<!human_)verified|accept(ed)?|approved|valid|success(ful)?|resolved"
    "|solved|helpful|is_safe|liked|thumbs_?up|ok|keep|label|verdict|judge?ment|feedback|vote"
)
_BAD = (
    "incorrect|wrong|bad|undesirable|rejected|fail(ed|ure)?|invalid|unhelpful|unsafe|hallucinat(ed|ion)"
    "|disliked?|thumbs_?down|downvoted?"
)
_GOOD_NAME = re.compile(rf"(?P<prefix>\w+_)?({_GOOD}|(?P<scale>correctness))")
_BAD_NAME = re.compile(rf"(?P<prefix>\w+_)?({_BAD})")
_BAD_WORD = re.compile(rf"{_BAD}|not_(correct|good|helpful|passed)|👎")
_OF_THE_PROMPT = re.compile("input|prompt|question|instruction|query|problem")

_ENDINGS = tuple(f".{ending}" for kind in KINDS for ending in kind.extensions)
_CLIP_ENDINGS = (".mp4", ".webm", ".mov", ".avi", ".mkv", ".mp3", ".wav", ".flac", ".ogg", ".m4a", ".opus")
_MEDIA_TYPE = re.compile(r"(input_)?(image|video|audio)(_url|/[\w.+-]+)?")
# How the files of PNG, JPEG, GIF and of WebP or WAV begin in base64.
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
_ODD_STARTS = (*_BASE64_STARTS, "data:", "{", "[")
_MEDIA_NAME = re.compile("image|img|picture|photo|video|audio|attachment")
_ENCODED = re.compile(
    r"(data:(image|video|audio)/[\w.+-]+;base64,|" + "|".join(_BASE64_STARTS) + r")[A-Za-z0-9+/\\]{64}"
)


class NameSigns(NamedTuple):
    is_metadata: bool  # whatever it holds
    is_tag: bool  # if it holds one short line
    is_tag_or_text: bool  # a tag, if that line is no sentence
    bad_values: frozenset[Any]  # those by which it would condemn an answer
    may_judge: bool  # it could hold a word such as "wrong"
    may_name_media: bool


@lru_cache(maxsize=4096)
def signs_of(name: str) -> NameSigns:
    bad: set[Any] = set()
    may_judge = not _OF_THE_PROMPT.search(name)
    if may_judge and (match := _BAD_NAME.fullmatch(name) or _GOOD_NAME.fullmatch(name)):
        is_number_too = match["prefix"] in (None, "is_") and not match.groupdict().get("scale")
        words, numbers = (
            (("true", "yes"), ("1",)) if match.re is _BAD_NAME else (("false", "no"), ("0", "-1"))
        )
        bad = {*words, *(numbers if is_number_too else ())}
    is_metadata = bool(_IDENTIFIER.fullmatch(name) or _PROVENANCE.fullmatch(name)) and name != "answer_key"
    is_tag = bool(_TAG.fullmatch(name))
    may_judge &= not (is_metadata or is_tag)
    is_tag_or_text, may_name_media = bool(_TAG_OR_TEXT.fullmatch(name)), bool(_MEDIA_NAME.search(name))
    return NameSigns(is_metadata, is_tag, is_tag_or_text, frozenset(bad), may_judge, may_name_media)


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.fullmatch(value) is not None


def words_of(text: str) -> list[str]:
    """Return what is left of a text when case, spaces and punctuation are set aside."""
    return _WORDS.findall(text.lower())


def is_prose(text: str, name: str = "") -> bool:
    """Whether it is sentences, code or a table, rather than a name, a date or some tags."""
    head, signs = text[:400].strip(), signs_of(name)
    is_sentence = head.rstrip("\"')").endswith(_SENTENCE_ENDS)
    is_one_line = len(head) <= 200 and "\n" not in head and not _NEXT_SENTENCE.search(head)
    if signs.is_metadata or (is_one_line and (signs.is_tag or (signs.is_tag_or_text and not is_sentence))):
        return False
    if not head.isascii() and (letters := len(_UNSPACED.findall(head))) >= 6 and not is_url(head):
        return is_sentence or letters >= 40 or max(map(len, _BETWEEN_TAGS.split(head))) >= 14
    if len(words := head.split()) < 3:
        return False
    small = sum(word.rstrip(".,;:?!").isalpha() and not word[0].isupper() for word in words)
    if is_sentence and small:
        return True
    if is_one_line and max(len(piece.split()) for piece in _BETWEEN_TAGS.split(head)) <= 3:
        return False
    if len(words) >= (6 if "\n" in head else 16):
        return any(map(str.isalpha, head))
    return len(words) >= 6 and small >= 4


def condemns(value: Any, name: str) -> bool:
    """Whether it says that an answer is bad. A good verdict changes no sample."""
    signs = signs_of(name)
    if isinstance(value, str):
        word = plain_name(value) if len(value) < 20 else ""
        return word in signs.bad_values or (signs.may_judge and _BAD_WORD.fullmatch(word) is not None)
    return bool(signs.bad_values) and str(value).lower().removesuffix(".0") in signs.bad_values


def encoded_media_in(text: str) -> re.Match[str] | None:
    """Find a media file in base64. Plain searches come first, and those for one letter are the fastest."""
    may_hold = (
        ("6" in text and "base64," in text)
        or ("V" in text and "iVBORw0K" in text)
        or ("j" in text and "/9j/" in text)
        or ("G" in text and ("R0lGOD" in text or "UklGR" in text))
    )
    return _ENCODED.search(text) if may_hold else None


def is_plainly_harmless(value: Any, name: str, depth: int = 0) -> bool:
    """Clear the commonest metadata quickly: numbers, flags, ids and URLs, also in objects and lists.

    False only means that it needs a closer look.
    """
    if type(value) is str:
        return _is_harmless_word(value, name) if len(value) < 20 else _is_harmless_id(value, name)
    if type(value) in _NUMBERS or value is None:
        return value is None or not signs_of(name).bad_values
    if depth > MAX_DEPTH:
        return False
    if type(value) is dict:
        for key, item in value.items():
            if type(item) is not float and not is_plainly_harmless(item, plain_name(key), depth + 1):
                return False
            if type(item) is float and item in (-1, 0, 1) and signs_of(plain_name(key)).bad_values:
                return False
        return True
    return type(value) is list and all(is_plainly_harmless(item, name, depth + 1) for item in value)


@lru_cache(maxsize=4096)
def _is_harmless_word(text: str, name: str) -> bool:
    is_odd = condemns(text, name) or is_media_type(text, name) or is_prose(text, name) or "=" in text
    return not is_odd and _is_harmless_id(text.replace(" ", "_"), name)


def _is_harmless_id(text: str, name: str) -> bool:
    if " " in text or "\n" in text or not text.isascii() or text.startswith(_ODD_STARTS):
        return False
    return "." not in text or not (text[-6:].lower().endswith(_ENDINGS) or signs_of(name).may_name_media)


def names_media(value: Any, name: str) -> bool:
    """Whether it is the path of a file of any kind of media."""
    return isinstance(value, str) and _is_path(value, name, _ENDINGS)


def holds_media(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > 64 and _ENCODED.match(value) is not None
    return any(kind.recognises(value) for kind in KINDS)


def names_clip(value: Any, name: str) -> bool:
    return isinstance(value, str) and _is_path(value, name, _CLIP_ENDINGS)


def is_media_type(value: Any, name: str) -> bool:
    """Whether it says that the object in which it lies is media, as `"type": "image"` does."""
    is_type = name in ("type", "mime_type", "mimetype", "media_type", "content_type")
    return is_type and isinstance(value, str) and _MEDIA_TYPE.fullmatch(value) is not None


def _is_path(text: str, name: str, endings: tuple[str, ...]) -> bool:
    return text[-6:].lower().endswith(endings) and not (
        signs_of(name).is_metadata or is_url(text) or is_prose(text)
    )


def unpacked(value: Any) -> Any:
    """Return the list or the object that a text holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value[:8].lstrip().startswith(("{", "[")):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            return value
    return value


class Leaf(NamedTuple):
    path: str  # such as `meta.passage`. The items of a list have its path.
    name: str
    value: Any
    is_listed: bool  # it lies in a list, so that its path does not lead to it alone


def leaves(value: Any, path: str, name: str) -> list[Leaf]:
    """Return the values at every depth, less the numbers and flags that their names clear of suspicion."""
    found: list[Leaf] = []
    _gather(value, path, name, False, 0, found)
    return found


def _gather(value: Any, path: str, name: str, is_listed: bool, depth: int, found: list[Leaf]) -> None:
    if type(value := unpacked(value)) is str:
        found.append(Leaf(path, name, value, is_listed))
    elif depth > MAX_DEPTH:
        return
    elif isinstance(value, dict | Mapping):
        for key, item in value.items():
            if item is not None and (type(item) not in _NUMBERS or signs_of(plain_name(key)).bad_values):
                _gather(item, f"{path}.{plain_name(key)}", plain_name(key), is_listed, depth + 1, found)
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(items, list | tuple):
            items = [items]
        if signs_of(name).bad_values or not _NUMBERS.issuperset(map(type, items)):
            for item in items:
                _gather(item, path, name, True, depth + 1, found)
    elif value is not None:
        found.append(Leaf(path, name, value, is_listed))


_NUMBERS = frozenset((int, float, bool))


def texts_in(value: Any) -> Iterator[str]:
    """Yield what a value says, without the roles of any messages in it."""
    for leaf in leaves(value, "", ""):
        if isinstance(leaf.value, str) and leaf.name not in ("role", "from", "type"):
            yield leaf.value.strip()
