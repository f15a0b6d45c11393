import io

import pytest

from streampack.base.text import EncodingError, decode_text, text_blocks

TEXT = "Café 上😀\n" * 20_000  # several blocks, which end inside characters


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrules_the_named_encoding(encoding, ending):
    data = ("\ufeff" + TEXT.replace("\n", ending)).encode(encoding)
    assert "".join(text_blocks(io.BytesIO(data), "cp1252")) == decode_text(data) == TEXT
    assert decode_text(data, keep_newlines=True) == TEXT.replace("\n", ending)


def test_without_a_mark_the_named_encoding_is_never_second_guessed():
    data = "一二".encode("utf-16-be")  # it starts as "N" does in utf-16-le
    assert list(text_blocks(io.BytesIO(data), "utf-16-be")) == ["一二"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "fault"),
    [("utf-8", b"\xe9 a"), ("utf-8", b"\xe2\x82"), ("utf-8-sig", b"\xe9 a"), ("utf-16", b"a")],
)
@pytest.mark.parametrize("lines", [1, 20_000])
def test_a_fault_is_given_its_line(encoding, fault, ending, lines):
    data = (f"Café 上{ending}" * lines).encode(encoding) + fault
    with pytest.raises(EncodingError, match=f"line {lines + 1}: the byte {fault[0]:#x} .* {encoding}"):
        decode_text(data)


def test_an_encoding_that_needs_a_mark_refuses_a_file_without_one():
    with pytest.raises(EncodingError, match=r"line 1: .* encoding utf-16"):
        list(text_blocks(io.BytesIO(b"a\0"), "utf-16"))
