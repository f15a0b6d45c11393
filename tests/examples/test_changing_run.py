import re

import pytest

from examples.train_changing_run import audit
from tests.examples.launch import run_python

pytestmark = pytest.mark.slow


def test_a_run_through_every_kind_of_change_has_no_repeat_and_no_gap(tmp_path):
    output = run_python("examples/train_changing_run.py", "--out", tmp_path)
    jobs = re.findall(r"^(\d) ranks, width (\d+): loss (\S+),", output, re.MULTILINE)
    assert [job[:2] for job in jobs] == [("1", "64"), ("2", "64"), ("3", "64"), ("2", "128")]
    assert float(jobs[-1][2]) < float(jobs[0][2])
    assert re.search(r"^85 steps and [\d,]+ samples: 0 repeats, 0 gaps$", output, re.MULTILINE)


def test_the_audit_finds_a_repeat_and_a_gap():
    ids = {"web": {"a", "b"}}
    assert audit([["a"], ["b"], ["b"], ["a"]], ids, 0) == (0, 0)
    assert audit([["a"], ["a"], ["b"]], ids, 0)[0] and audit([["a"]], ids, 0) == (0, 1)
