import pytest

from streampack.cli.demo.dataset import WIDTH, conversations
from streampack.errors import InputError

TEXT = "A docstring that is long enough to be worth asking a question about."


def test_docstrings_that_fit_become_conversations(tmp_path):
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "shapes.py").write_text(
        f'raise SystemExit\nclass Ring:\n "Short."\n def area(self):\n  "{TEXT}"\n'
        f'def long():\n "{"é" * WIDTH}"\n'
    )
    assert [record["messages"] for record in conversations(tmp_path)] == [
        [{"role": "user", "content": "What is shapes.Ring.area for?"}, {"role": "assistant", "content": TEXT}]
    ]


def test_a_library_without_sources_is_named(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}, but found none"):
        list(conversations(tmp_path))
