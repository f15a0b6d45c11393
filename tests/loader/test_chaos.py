import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_run_in_which_everything_goes_wrong_gives_the_same_batches():
    pytest.importorskip("aiohttp")
    command = [sys.executable, "-m", "tests.loader.chaos", "0"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "interrupts" in result.stdout and "answers: short" in result.stdout
