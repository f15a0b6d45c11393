"""A config, the command and `ShardWriter` take the same options, and each spells them its own way."""

import inspect
import json
from pathlib import Path

import pytest
import typer.main

from streampack import ShardWriter, load_config
from streampack.catalog.opening import open_sources
from streampack.cli.main import app
from streampack.config.prepare import FILE_OPTIONS, PrepareConfig
from streampack.errors import ConfigError, InputError, Option, options_in
from tests.write.support import chat, save, say

DEFAULTS = {name: field.default for name, field in PrepareConfig.model_fields.items()}
RELEASED_FLAGS = """
    --out --tokenizer --processor --picture-setting --picture-root --fetch-pictures --pictures-first
    --chat-template --template-var --train-on --side --special-text --map --keep --index-columns
    --index-column --ignore --shapes --split --per-token --per-sample --pad-value --vocab-size --dtype
    --eos-token-id --format --encoding --text-unit --on-error --shuffle --seed --compress --max-shard-mb
    --max-shard-samples --processes --ray --overwrite --append --part
"""
UNREAD = {"text": "A", "question": "Is it git commit --shuffle now?"}
WEIGHTED = {"messages": [say("user", "Q", weight=1), say("assistant", "A")]}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_command(records, *flags):
    save(Path("in.jsonl"), records)
    app(["write", "in.jsonl", "--out", "out", "--tokenizer", "bytes", *flags], standalone_mode=False)


def by_config(records, **options):
    save(Path("in.jsonl"), records)
    sections = {"data": {"sources": "in.jsonl"}, "packing": {"max_input_seq_length": 64}}
    open_sources(load_config({"prepare": {"tokenizer": "bytes", **options}, **sections}))


def by_writer(records, **options):
    with ShardWriter("out", "bytes", **options) as writer:
        for record in records:
            writer.write(record)


def test_every_flag_has_help_and_the_default_of_the_config():
    flags = [each for each in typer.main.get_command(app).commands["write"].params if each.name != "inputs"]
    assert {name for flag in flags for name in flag.opts} >= set(RELEASED_FLAGS.split())
    assert all(flag.help for flag in flags)
    defaults = {flag.name: flag.default or None for flag in flags if flag.name in DEFAULTS}
    of_writing = {name: value or None for name, value in DEFAULTS.items() if name != "lazy"}
    assert defaults == of_writing | {"max_shard_bytes": 64}


def test_the_writer_lists_its_arguments_with_the_defaults_of_the_config():
    arguments = inspect.signature(ShardWriter).parameters
    defaults = {name: arguments[name].default for name in arguments if name in DEFAULTS}
    assert defaults == {name: value for name, value in DEFAULTS.items() if name not in FILE_OPTIONS}
    assert defaults["max_shard_bytes"] == 64 << 20
    by_writer([chat("Q", "A")], columns=None, pad_values=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "^shuffle is about reading files"),
        ({"trian_on": None}, "no argument 'trian_on'. Did you mean 'train_on'"),
        ({"train_on": "lsat"}, "^train_on is 'lsat'.*Did you mean 'last'"),
    ],
)
def test_the_writer_refuses_what_it_would_not_use(options, message):
    with pytest.raises(ConfigError, match=message):
        ShardWriter("out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("write", "hint"),
    [
        (by_command, "pass --map prompt=question --map answer=text."),
        (by_config, "pass prepare.columns: {prompt: question, answer: text}."),
        (by_writer, 'pass columns={"prompt": "question", "answer": "text"}.'),
    ],
)
def test_an_error_spells_its_hints_for_the_user_and_leaves_quoted_text_alone(write, hint):
    with pytest.raises(ConfigError) as error:
        write([UNREAD])
    assert hint in str(error.value) and repr(UNREAD["question"]) in str(error.value)
    assert error.value.options == (
        Option("prepare.columns", {"prompt": "question", "answer": "text"}),
        Option("prepare.ignore", ["question"]),
    )
    for option in error.value.options:
        by_config([UNREAD], **{option.name: option.value})


def test_a_note_spells_its_hint_for_the_user(capsys):
    by_command([WEIGHTED])
    assert "see --train-on all\n" in capsys.readouterr().out
    by_config([WEIGHTED])
    assert "see prepare.train_on: all\n" in capsys.readouterr().err
    with pytest.warns(UserWarning, match='see train_on="all"') as caught:
        by_writer([WEIGHTED], overwrite=True)
    assert options_in(caught[0].message) == (Option("prepare.train_on", "all"),)


def test_a_rejected_record_keeps_its_hint():
    with pytest.raises(InputError, match=r"All 1 records were rejected.* prepare\.train_on: all") as error:
        by_config([chat("Q")], on_error="skip")
    assert error.value.options == (Option("prepare.train_on", "all"), Option("prepare.train_on", "none"))
    by_command([chat("Q"), chat("Q", "A")], "--on-error", "skip")
    assert "--train-on all" in json.loads(Path("out/rejects.jsonl").read_text())["error"]


@pytest.mark.slow
def test_an_error_keeps_its_hint_across_a_process_pool():
    with pytest.raises(InputError, match=r"line 2: .* use --on-error skip\.$") as error:
        by_command([chat("Q", "A"), {"input_ids": [10**6]}], "--processes", "2", "--max-shard-samples", "1")
    assert error.value.options[-1] == Option("prepare.on_error", "skip")
    assert "in _call_in_process" in str(error.value.__cause__)
