import importlib
import json
import random
import sys
import uuid
from pathlib import Path

import pytest

from streampack import PackedLoader, register_shape
from streampack.catalog import recipe
from streampack.catalog.code_digest import code_digest
from streampack.errors import ConfigError, InputError, StateError
from streampack.records.shapes.adapters import CUSTOM_SHAPES
from streampack.write.job import _Job
from tests.servers import FileServer
from tests.support import make_config


def server_with(folder, headers):
    """It gives every file these headers."""
    server = FileServer(folder)

    class Handler(server.RequestHandlerClass):
        def end_headers(self):
            for name, value in headers.items():
                self.send_header(name, value)
            super().end_headers()

    server.RequestHandlerClass = Handler
    return server


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, {}])
def test_two_urls_whose_files_look_alike_are_prepared_apart(tmp_path, cache_dir, headers):
    def last_id(url):
        (batch,) = PackedLoader(make_config(url, 16_384, prepare={}))
        return int(batch.input_ids.max())

    for folder, last in (("en", 2), ("de", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.jsonl").write_text(json.dumps({"input_ids": [1] * 10_000 + [last]}))
    with server_with(tmp_path, headers) as server:
        assert last_id(f"{server.url}/en/train.jsonl?signature=a") == 2
        assert last_id(f"{server.url}/de/train.jsonl") == 3
        assert last_id(f"{server.url}/en/train.jsonl?signature=b") == 2
    assert len(list(cache_dir.glob("prepared/*/"))) == 2


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}])
def test_a_query_may_choose_the_file_and_a_new_signature_does_not(tmp_path, cache_dir, monkeypatch, headers):
    def last_id(query, served):
        (tmp_path / "train.jsonl").write_text(json.dumps({"input_ids": [1] * 10_000 + [served]}))
        (batch,) = PackedLoader(make_config(f"{server.url}/train.jsonl?{query}", 16_384, prepare={}))
        return int(batch.input_ids.max())

    with server_with(tmp_path, headers) as server:
        assert last_id("v=a&key=1", 2) == 2
        assert last_id("v=b&key=1", 3) == 3
        assert last_id("v=a&key=2&X-Amz-Signature=1", 2) == 2
        monkeypatch.setattr(recipe.RecipeFinder, "_read", None)
        assert last_id("v=a&key=2&X-Amz-Signature=2", 2) == 2
    assert len(list(cache_dir.glob("prepared/*/"))) == 2


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    """A folder with one record, from which modules are imported. The shape `quiz` goes afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(CUSTOM_SHAPES, "quiz", None)
    del CUSTOM_SHAPES["quiz"]
    Path("quiz.jsonl").write_text('{"ask": "2+2?"}\n')
    yield
    for module in ("own_shape", "own_words"):
        sys.modules.pop(module, None)


def loader_of(source="quiz.jsonl"):
    return PackedLoader(make_config([source], 128, prepare={"tokenizer": "bytes"}))


def text_of(source="quiz.jsonl"):
    (batch,) = loader_of(source)
    return bytes(token for token in batch.input_ids[batch.input_ids < 256].tolist()).decode().strip("\0")


# What a module holds beside its shape, how the shape gets its prompt, and whether its code tells all.
PROMPTS = {
    "constant": ("PROMPT = 'WORD'", "PROMPT", True),
    "table": ("PROMPTS = {'en': ['WORD']}", "''.join(each for each in PROMPTS['en'])", True),
    "helper": ("import re\ndef prompt(word='WORD'): return re.sub('x', '', word)", "prompt()", True),
    "closure": ("prompt = (lambda word: lambda: word)('WORD')", "prompt()", True),
    "module": ("import own_words", "own_words.prompt()", True),
    "module as a value": ("import own_words", "getattr(own_words, 'PROMPT')", False),
    "late import": ("def prompt():\n import own_words\n return own_words.PROMPT", "prompt()", False),
    "class": ("class Words: prompt = 'WORD'", "Words.prompt", False),
    "file": ("from pathlib import Path", "Path('prompt.txt').read_text()", False),
    "open": ("def prompt():\n with open('prompt.txt') as file: return file.read()", "prompt()", False),
    "environment": ("import os", "os.getenv('PROMPT')", False),
}


@pytest.mark.parametrize("case", PROMPTS)
def test_an_edit_to_anything_that_a_shape_uses_is_prepared_again(quiz, cache_dir, monkeypatch, case):
    beside, prompt, is_known = PROMPTS[case]

    def start_with(word):
        Path("prompt.txt").write_text(word)
        monkeypatch.setenv("PROMPT", word)
        Path("own_words.py").write_text(f"PROMPT = {word!r}\ndef prompt(): return PROMPT")
        shape = f"def read(record): return {{'text': {prompt} + record['ask']}}"
        Path("own_shape.py").write_text(f"{beside.replace('WORD', word)}\n{shape}\n")
        for module in ("own_shape", "own_words"):
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        read = register_shape("quiz", ["ask"])(importlib.import_module("own_shape").read)
        assert (code_digest(read) is not None) == is_known
        return text_of()

    assert start_with("Old: ") == start_with("Old: ") == "Old: 2+2?"
    state = loader_of().state_dict()
    assert start_with("New: ") == "New: 2+2?"
    assert len(list(cache_dir.glob("prepared/*/"))) == 2
    with pytest.raises(StateError, match="the options under prepare changed"):
        loader_of().load_state_dict(state)


def test_a_shape_may_draw_random_numbers_or_count_its_calls(quiz, cache_dir):
    register_shape("quiz", ["ask"])(lambda record: {"text": str(random.random())})
    before = random.getstate()
    first = text_of()
    assert random.getstate() == before
    random.random()
    assert text_of() == first and len(list(cache_dir.glob("prepared/*/"))) == 1
    calls = []
    register_shape("quiz", ["ask"])(lambda record: calls.append(1) or {"text": f"Call {len(calls)}"})
    assert text_of() == "Call 1"


def test_a_shape_that_never_gives_the_same_is_refused(quiz):
    register_shape("quiz", ["ask"])(lambda record: {"text": uuid.uuid4().hex})
    with pytest.raises(ConfigError, match=r"gave other records when quiz\.jsonl was read again"):
        text_of()


def test_a_source_that_no_shape_takes_is_not_read_again(quiz, monkeypatch):
    register_shape("quiz", ["other"])(lambda record: {"text": uuid.uuid4().hex})
    Path("quiz.jsonl").write_text('{"text": "Plain"}\n')
    assert text_of() == "Plain"
    monkeypatch.setattr(recipe, "output_digest", None)
    assert text_of() == "Plain"


def test_a_recipe_with_fewer_parts_or_other_rules_is_no_change_by_the_user():
    assert recipe.changed_parts("old-a-b-c-d-e", "new-a-b-c-d-x-f-g") == []
    assert recipe.changed_parts("old-a-b-c-d-e-f-g", "new-x-b-c-d-e-x-x") == ["inputs", "options"]


@pytest.mark.parametrize("step", ["map", "filter", "concatenate"])
def test_a_dataset_is_known_by_its_rows_and_not_by_its_fingerprint(quiz, monkeypatch, step):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk("stored")
    stored = datasets.load_from_disk("stored")
    for letter in "ab":
        options = {"keep_in_memory": True, "new_fingerprint": "same"}
        if step == "filter":
            dataset = stored.filter(lambda row, letter=letter: row["text"] == letter, **options)
        else:
            dataset = stored.map(lambda row, letter=letter: {"text": letter}, **options)
        if step == "concatenate":
            dataset = datasets.concatenate_datasets([stored, dataset])
        assert sorted(text_of(dataset)) == sorted(dataset["text"])
    assert sorted(text_of(stored)) == ["a", "b"]
    monkeypatch.setattr(recipe, "_dataset_digest", lambda _: pytest.fail("a stored Dataset was read again"))
    assert sorted(text_of(stored)) == ["a", "b"]


def test_a_file_that_is_written_again_meanwhile_leaves_no_short_dataset(quiz, monkeypatch):
    path, lines, write_parts = Path("quiz.jsonl"), ['{"text": "a"}\n'] * 3, _Job._write_parts

    def beside_an_export(*arguments):
        path.write_text(lines[0])
        write_parts(*arguments)
        path.write_text("".join(lines))

    path.write_text("".join(lines))
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="changed while it was being prepared"),
    ):
        patch.setattr(_Job, "_write_parts", beside_an_export)
        text_of()
    assert text_of() == "aaa"


@pytest.mark.parametrize("left", ["*.tar*", "*.tar", "manifest.json"])
def test_what_a_killed_removal_leaves_is_prepared_again(quiz, cache_dir, left):
    Path("quiz.jsonl").write_text('{"text": "Plain"}\n')
    text_of()
    (folder,) = cache_dir.glob("prepared/*/")
    for file in set(folder.iterdir()) - set(folder.glob(left)):
        file.unlink()
    assert text_of() == "Plain"
