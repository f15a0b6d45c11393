"""What a user gets from a wheel, in an empty folder."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.test_docs import BLOCK, FILE, README

ROOT = Path(__file__).parents[1]


def run_from(site, folder, script):
    check = f"import streampack; assert streampack.__file__.startswith({str(site)!r})\n"
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run(
        [sys.executable, "-c", check + script], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_demo_and_the_readmes_first_example_run(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    sources = {
        path.relative_to(ROOT)
        for path in ROOT.glob("streampack/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {path.relative_to(site) for path in site.glob("streampack/**/*") if path.is_file()} == sources
    (folder := tmp_path / "empty").mkdir()
    result = run_from(site, folder, "from streampack.cli.main import main; main(['demo', '--steps', '3'])")
    assert result.returncode == 0 and "loss" in result.stdout, result.stderr
    assert not list(folder.iterdir())

    readme = README.read_text()
    for name, text in FILE.findall(readme):
        (folder / name).write_text(text)
    (loop,) = (code for language, code in BLOCK.findall(readme) if language == "python")
    result = run_from(
        site, folder, loop + "print(loader.stats.loss_tokens, state['epoch'], len(optimizer.state) > 0)"
    )
    if "OSError" in result.stderr and "huggingface.co" in result.stderr:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert result.returncode == 0 and result.stdout.split() == ["4", "1", "True"], result.stderr
