"""A password or a signature in any option reaches no file, error, warning, log, state or repr."""

import logging
import traceback
import warnings

import pytest

from streampack import PackedLoader, load_config
from streampack.config.explain import KEYS
from streampack.config.load import build_config
from streampack.config.schema import SourceConfig
from streampack.errors import ConfigError, StreampackError
from tests.servers import FileServer
from tests.support import write_lengths

SECRET = "hunter2"
SOURCE_KEYS = [f"data.sources.0.{name}" for name in SourceConfig.model_fields if name != "dataset"]
# Of any other key, the value is the user's own words, and Streampack reads no file by it.
LOCATIONS = [
    "data.sources.0.path",
    "data.exclude",
    "prepare.tokenizer",
    "prepare.processor",
    "prepare.chat_template",
    "prepare.picture_root",
    "storage.options",
    "storage.cache_dir",
    "storage.plan_dir",
    "service.urls",
    "service.token_file",
    "service.ca_file",
]


def with_secret(url):
    return url.replace("://", f"://me:{SECRET}@") + f"?signature={SECRET}"


def base(path):
    patience = {"give_up_after": 1}
    return {
        "data": {"sources": [{"path": str(path)}]},
        "packing": {"max_input_seq_length": 8},
        "storage": patience,
        "service": patience,
    }


def test_no_repr_and_no_refusal_shows_it_whatever_the_key():
    url, accepted = with_secret("https://127.0.0.1:1/a"), set()
    for key in [*KEYS, *SOURCE_KEYS]:
        for value in (url, [url], {"name": url}):
            try:
                config = build_config(base("a"), changes={key: value})
            except ConfigError as error:
                assert SECRET not in "".join(traceback.format_exception(error)), key
            else:
                accepted.add(key)
                assert SECRET not in f"{config} {config!r} {config.data.sources} {config.prepare}", key
    assert accepted >= set(LOCATIONS)


def test_a_refused_value_that_is_cut_short_shows_no_password_with_a_slash():
    url = f"s3://me:{SECRET}/{'x' * 80}@bucket/data"
    with pytest.raises(ConfigError) as caught:
        build_config(base("a"), changes={"data.source": url})
    assert "(it is 's3://bucket/data')" in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "name"),
    [
        *((key, "absent") for key in LOCATIONS),
        ("data.sources.0.path", "shards"),
        ("data.sources.0.path", "raw.jsonl"),
        ("data.exclude", "list.txt"),
    ],
)
def test_a_run_leaves_it_nowhere(key, name, tmp_path, cache_dir, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    caplog.set_level(logging.DEBUG, "streampack")
    write_lengths(tmp_path / "shards", [2, 3])
    (tmp_path / "list.txt").write_text("# nothing\n")
    (tmp_path / "raw.jsonl").write_text('{"messages": [{"role": "assistant", "content": "Hi"}]}\n')
    is_raw = key.startswith("prepare.") or name == "raw.jsonl"
    tree = base("raw.jsonl" if is_raw else "shards") | {"packing": {"max_input_seq_length": 64}}
    if is_raw:
        tree["prepare"] = {} if key == "prepare.processor" else {"tokenizer": "bytes"}
    with FileServer(tmp_path) as server, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        url = with_secret(f"{server.url}/{name}")
        value = {"headers": {"Cookie": SECRET}} if key == "storage.options" else url
        if key.endswith("_file"):
            tree["service"] = {"urls": server.url.replace("http", "https"), "give_up_after": 1}
        try:
            with PackedLoader(load_config(build_config(tree, changes={key: value}))) as loader:
                seen = [list(loader), loader, loader.config, loader.state_dict(), loader.stats]
        except StreampackError as error:
            assert name == "absent", error
            seen = traceback.format_exception(error)
    seen += [*capfd.readouterr(), caplog.text, [str(each.message) for each in warned]]
    for path in [*tmp_path.rglob("*"), *cache_dir.rglob("*")]:
        seen += [path, path.is_file() and path.read_bytes()]
    assert [text for text in map(repr, seen) if SECRET in text] == []
