"""A second kind of media needs nothing but its own classes and an entry in the table of kinds."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_toy_kind_is_written_indexed_planned_loaded_and_reported(tmp_path):
    """Its cases run in a process of their own, since the formats read the table as they are imported."""
    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.media.tones", f"--basetemp={tmp_path}"]
    command = [sys.executable, "-m", "pytest", *options, "tests/media/tone_cases.py"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
