import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_demo_runs_from_a_wheel_in_an_empty_folder(tmp_path):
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
    script = f"import streampack.cli.main as cli; assert cli.__file__.startswith({str(site)!r})"
    script += "; cli.main(['demo', '--steps', '3'])"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "loss" in result.stdout, result.stderr
    assert not list(folder.iterdir())
