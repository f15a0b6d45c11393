import functools
import http.server
import json
import os
import re
import subprocess
import sys
import tarfile
import threading

import pytest

from streampack import PackedLoader, ShardWriter
from streampack.cli.main import main
from streampack.formats.manifest import decode_manifest
from tests.support import make_config, random_lengths, write_lengths


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder of its own, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, command="inspect"):
        with pytest.raises(SystemExit) as stop:
            main([command, *map(str, arguments)])
        output = "".join(capsys.readouterr())
        assert stop.value.code == status, output
        return output

    return run


@pytest.mark.slow
def test_the_overview_needs_neither_shards_nor_torch(tmp_path):
    write_lengths(tmp_path, random_lengths(90))
    loader = PackedLoader(make_config(tmp_path))
    steps = len(list(loader))
    for shard in tmp_path.glob("*.tar"):
        shard.unlink()
    script = "import sys; sys.modules['torch'] = None; from streampack.cli.main import main; main()"
    arguments = ["inspect", tmp_path, "--width", "64", "--html", tmp_path / "report.html"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert f"steps        {steps}, of 1 pack on 1 rank" in output
    assert f"fill         {loader.stats.fill:.1%};" in output
    assert f"loss tokens  {loader.stats.loss_tokens:,} " in output


def test_a_folder_without_a_width_gives_its_lengths_and_says_what_is_missing(inspect):
    write_lengths("data", [4, 4, 9])
    output, report = inspect("data"), json.loads(inspect("data", "--json"))
    assert "median 4" in output and "Add --width N" in output and "Epoch" not in output
    assert (report["settings"], report["epoch"], report["dataset"]["tokens"]) == (None, None, 17)


def test_a_config_takes_overrides_and_a_width(inspect, tmp_path):
    write_lengths("data", [16] * 24)
    (tmp_path / "run.yaml").write_text("packing: {max_input_seq_length: 16}\nloader: {global_batch_size: 4}")
    arguments = ["run.yaml", "data.sources=data", "--json", "--world-size", 2]
    assert json.loads(inspect(*arguments))["epoch"]["steps"] == 6
    assert json.loads(inspect(*arguments, "--width", 48))["epoch"]["steps"] == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            ["--width", 32],
            ["2 samples (66.7%) over 32, which a loader refuses", "assumes 'split'", "Epoch 0"],
        ),
        (["--width", 32, "packing.overlong=drop"], ["2 dropped; 90 tokens (90.0%) lost"]),
        (["--width", 8, "packing.overlong=drop"], ["3 dropped", "would not start", "no samples to read"]),
        (["--width", 64, "mb_spec.max_tokens_per_mb=20"], ["would not start", "Raise it to 50", "Epoch 0"]),
    ],
)
def test_what_would_stop_training_is_reported_and_not_fatal(inspect, settings, expected):
    write_lengths("data", [10, 40, 50])
    output = inspect("data", *settings, "--html", "report.html")
    assert [text for text in expected if text not in output] == []


def test_shards_without_tokens_or_samples_are_described(inspect, tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with tarfile.open("text.tar", "w") as archive:
        archive.add("a.txt")
    output = inspect("text.tar", "--width", 8, "--show", 1, "--html", "report.html")
    assert "1 in 1 shard" in output and "without token ids" in output and "no sample with tokens" in output
    tarfile.open("empty.tar", "w").close()
    assert "0 in 1 shard" in inspect("empty.tar", "--width", 8, "--html", "report.html")


def test_a_step_leads_back_to_the_records_of_the_input_file(inspect, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"text": "line {n}"}}\n' for n in range(1, 41)))
    inspect(
        "in.jsonl", "--out", "data", "--tokenizer", "bytes", "--shuffle", "--processes", 1, command="write"
    )
    report = json.loads(inspect("data", "--width", 32, "--step", 2, "--show", 99, "--json"))
    output = inspect("data", "--width", 32, "--step", 2)
    assert len(report["samples"]) == len(report["step"]["records"]) == output.count(", record ") == 4
    for sample in report["samples"]:
        text = "".join(stretch["text"] for stretch in sample["stretches"])
        assert sample["source"].endswith(f"in.jsonl, record {text[5:].removesuffix('<|end|>')}")
        assert f"{sample['source']}\n" in output


def test_control_codes_and_markup_stay_text_in_the_terminal(inspect):
    question = "\x1b]0;title\x07[red]:smile:\r\n  loss | forged\x9b2J"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "one\ntwo"}]
    with ShardWriter("data", "bytes") as writer:
        writer.write({"messages": turns})
    assert inspect("data", "--show", 1).splitlines()[1:] == [
        r"       | <|user|>\x1b]0;title\x07[red]:smile:\r",
        r"       |   loss | forged\x9b2J<|end|><|assistant|>",
        "  loss | one",
        "  loss | two<|end|>",
    ]
    output = inspect("data", "--show", 1, "--json")
    assert output.isascii() and question in json.loads(output)["samples"][0]["stretches"][0]["text"]


def test_credentials_in_a_url_are_shown_nowhere(inspect, tmp_path):
    pytest.importorskip("aiohttp")
    write_lengths("data", random_lengths(30))

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=".")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/data?signature=hunter2"
        arguments = [url, "--width", 64, "data.epoch_tokens=400", "--step", 0, "--show", 1]
        outputs = [inspect(*arguments, "--html", "report.html"), inspect(*arguments, "--json")]
        outputs.append(inspect(url.replace("/data", "/run.yaml"), status=1))
        server.shutdown()
    for output in (*outputs, (tmp_path / "report.html").read_text()):
        assert f"127.0.0.1:{server.server_port}/" in output and "hunter2" not in output


@pytest.mark.slow
def test_a_hundred_million_samples_are_estimated_from_a_few_indexes(inspect, tmp_path):
    write_lengths("one", [8, 24] * 5000, per_shard=10_000)
    manifest = decode_manifest((tmp_path / "one/manifest.json").read_bytes(), "one")
    shards = tuple(manifest.shards[0].model_copy(update={"name": f"{n}.tar"}) for n in range(10_000))
    os.mkdir("many")
    (tmp_path / "many/manifest.json").write_bytes(manifest.model_copy(update={"shards": shards}).encode())
    for shard in shards:
        os.link("one/shard-000000.tar.index", f"many/{shard.name}.index")
    output = inspect("many", "--width", 64, "loader.batch_size=1000")
    assert "100,000,000 in 10,000 shards" in output and "from 64 of 10,000 indexes" in output
    packed, segments = re.search(r"(\d+) of the epoch's ([\d,]+) segments", output).groups()
    assert 0 < int(packed) < int(segments.replace(",", "")) / 50
    steps = int(output.partition("steps        about ")[2].partition(", of")[0].replace(",", ""))
    assert steps == pytest.approx(25_000, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["absent.yaml"], "Cannot read the config absent.yaml"),
        (["data/manifest.json"], "Name the folder"),
        (["chat.jsonl"], "Run `streampack write` on it first"),
        (["remote.yaml"], "Add data.sources=DIR"),
        (["data", "packing.algorithm=tight"], "as in --width 4096"),
        (["data", "--width", 8, "packing.algorithm=tihgt"], "Did you mean 'tight'?"),
        (["data", "--step", 0], "give --width"),
        (["data", "--html", "absent/report.html"], "a folder that exists"),
        (["data", "--html", "remote.yaml"], "would replace remote.yaml"),
    ],
)
def test_a_mistake_gets_one_message_with_the_fix(inspect, tmp_path, arguments, message):
    write_lengths("data", [3])
    (tmp_path / "remote.yaml").write_text(
        "packing: {max_input_seq_length: 8}\nservice: {urls: http://worker}"
    )
    output = inspect(*arguments, status=1)
    assert output.startswith("error: ") and message in output and output.count("\n") == 1
