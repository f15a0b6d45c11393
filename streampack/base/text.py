"""The one place where the bytes of a user's file become text. Nothing is guessed or replaced."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO

_BLOCK_BYTES = 1 << 16
_CODECS_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")


class EncodingError(ValueError):
    """Bytes do not fit their encoding. The message starts with the line; the caller names the file."""


def text_blocks(stream: IO[bytes], encoding: str = "utf-8", *, keep_newlines: bool = False) -> Iterator[str]:
    """Yield a buffered stream's text, a block at a time. A byte-order mark overrules `encoding`.

    Every line ending becomes "\\n", unless `keep_newlines` is set.
    """
    block = stream.read(_BLOCK_BYTES)
    if (marked := json.detect_encoding(block)) in _CODECS_WITH_MARK:
        encoding = marked
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines, line = io.IncrementalNewlineDecoder(None, translate=not keep_newlines), 1
    while True:
        state = decoder.getstate()
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            before_fault = block[: error.start - len(error.object)]
            line += newlines.decode(decoder.decode(before_fault), final=True).count("\n")
            raise EncodingError(
                f"line {line}: the byte {error.object[error.start]:#04x} does not fit the encoding {encoding}"
            ) from None
        except UnicodeError as error:
            raise EncodingError(f"line {line}: it does not fit the encoding {encoding} ({error})") from None
        if text:
            yield text
        if not block:
            return
        line, block = line + text.count("\n"), stream.read(_BLOCK_BYTES)


def decode_text(data: bytes, *, keep_newlines: bool = False) -> str:
    """Return the text of a whole file, which is UTF-8 unless it has a byte-order mark."""
    return "".join(text_blocks(io.BytesIO(data), keep_newlines=keep_newlines))
