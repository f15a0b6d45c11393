"""The reference cases of misread records, through the command. test_kinds.py has each kind without them."""

import json
from pathlib import Path

import pytest

from streampack import show_samples
from streampack.cli.main import main
from tests.conftest import SHARED
from tests.write.support import trl_templates

FOLDER = SHARED / "data/records"
CASES = json.loads((FOLDER / "cases.json").read_text()) if FOLDER.is_dir() else [{"file": "none"}]
# No reading can bring back what the tokenizer cannot spell.
NOTED = {"unknown-token.jsonl": "unknown token"}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: Path(case["file"]).stem)
def test_it_is_read_right(shared, tmp_path, capsys, case):
    flags = [flag.replace("{trl}", str(trl_templates())) for flag in case["flags"]]
    with pytest.raises(SystemExit) as exit:
        main(["write", str(FOLDER / case["file"]), "--out", str(tmp_path), "--processes", "1", *flags])
    printed = capsys.readouterr()
    if "cannot be loaded" in printed.err:
        pytest.skip("the Hugging Face Hub cannot be reached")
    if case.get("must_refuse"):
        assert (
            exit.value.code == 1
            and "looks like a picture" in printed.err
            and not list(tmp_path.glob("*.tar"))
        )
        return
    assert exit.value.code == 0, printed.err
    if case["file"] in NOTED:
        assert NOTED[case["file"]] in printed.out
        return
    samples = show_samples(tmp_path, 99)
    trained, untrained = (
        "\0".join(part.text for sample in samples for part in sample.stretches if part.trained == flag)
        for flag in (True, False)
    )
    whole = "\0".join("".join(part.text for part in sample.stretches) for sample in samples)
    assert all(text in trained for text in case["must_train"])
    assert all(text in untrained and text not in trained for text in case["must_not_train"])
    assert not any(text in trained for text in case.get("must_have_no_loss", ()))
    assert not any(text in whole for text in case.get("must_be_absent", ()))
    assert len(samples) == case.get("must_have_samples", len(samples))
