import re

import pytest

from tests.examples.launch import call_example

pytestmark = pytest.mark.slow


def test_a_planted_question_is_found_traced_across_a_changed_resume_and_excluded(tmp_path):
    findings, output = call_example("find_leak", "--out", tmp_path)
    before, after = output.split("From here on")
    met = list(map(int, re.findall(r"met it in step (\d+)", before)))
    (hit,) = findings.hits
    assert hit.source.endswith("chats.jsonl, line 138") and hit.item.endswith("eval.jsonl, line 1")
    assert [each.step for each in hit.steps if each.is_past] == met and met[0] < 25 <= met[-1]
    assert "met it" not in after
