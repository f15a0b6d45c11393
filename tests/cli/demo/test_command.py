import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from streampack import PackedLoader, load_config
from streampack.cli.main import main
from tests.support import keys_of, make_config, write_lengths

SFT = Path(__file__).parents[3] / "configs" / "sft.yaml"


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["demo", *map(str, arguments)])
    return stop.value.code, "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_loss_falls_on_full_packs_and_no_shard_is_left_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code, output = run(capsys, "--steps", 6)
    first, last = map(float, re.search(r"loss +([\d.]+) -> ([\d.]+)", output).groups())
    packed, padded = map(float, re.search(r"fill +([\d.]+)%.* ([\d.]+)%", output).groups())
    assert code == 0 and last < first - 1 and packed > 95 and padded < 50
    assert re.search(r"[\d,]+ tokens a second", output)
    assert not list(tmp_path.rglob("*.tar"))


@pytest.mark.slow
def test_shards_are_written_without_torch_twice_and_fit_the_sft_config(tmp_path, capsys):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from streampack.cli.main import main; main()"
    )
    arguments = ["--out", tmp_path, "--steps", "0"]
    subprocess.run([sys.executable, "-c", script, "demo", *arguments], check=True)
    code, output = run(capsys, *arguments)
    keys = keys_of(PackedLoader(load_config(SFT, [f"data.sources={tmp_path}", "loader.num_workers=0"])))
    assert code == 0 and f"{len(set(keys)):,} samples in {len(list(tmp_path.glob('*.tar')))} shards" in output


def test_another_dataset_is_not_replaced(tmp_path, capsys):
    samples = write_lengths(tmp_path, [3, 4, 5])
    code, output = run(capsys, "--out", tmp_path, "--steps", 0)
    assert code == 1 and "that the demo did not write" in output
    assert sorted(keys_of(PackedLoader(make_config(tmp_path)))) == sorted(samples)


def test_writing_alone_needs_a_folder(capsys):
    code, output = run(capsys, "--steps", 0)
    assert code == 1 and "--out shards/demo" in output
