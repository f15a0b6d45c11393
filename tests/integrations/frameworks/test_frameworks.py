"""The loaders of torchtitan and Megatron-LM, and the runs of docs/pre-training.md."""

import functools
import re
from pathlib import Path

import pytest

from streampack import PackedLoader
from streampack.errors import StreampackError
from streampack.integrations._framework_config import read_config, with_steps
from streampack.integrations._framework_passes import FrameworkPasses
from tests.integrations.frameworks import INSTALLED, run_case, write_inputs
from tests.sharded import run_cases
from tests.support import make_samples, write_dataset


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not INSTALLED.is_dir(), reason="needs `make frameworks`")
def test_the_cases_on_two_ranks(tmp_path):
    """It is one test, so that the ranks start once under xdist too. Megatron's stand-ins must come last."""
    write_inputs(tmp_path)
    cases = {
        name: functools.partial(run_case, module, name, tmp_path)
        for module in ("trainer_cases", "torchtitan_cases", "megatron_cases")
        for name in re.findall(r"(?m)^def (test_\w+)", Path(__file__).with_name(f"{module}.py").read_text())
    }
    outcomes = run_cases(tmp_path, cases).items()
    errors = [f"{name}:\n{error}" for name, outcome in outcomes for error in outcome.errors if error]
    assert cases and not errors, "\n".join(errors)


def first_pass(source, *overrides, **data):
    config = read_config({"data": {"sources": source} | data}, overrides, 256, "the framework")
    config = with_steps(
        config, rows_per_pass=1, rows_per_step=2, world_size=1, hidden_size=8, reason="it has its sizes"
    )
    return next(FrameworkPasses(PackedLoader(config), "the framework", None))


def test_weights_trees_and_varying_shapes_are_refused(tmp_path):
    samples = make_samples([9] * 8)
    plain = str(write_dataset(tmp_path / "plain", [samples]))
    weighted = str(write_dataset(tmp_path / "weighted", [[each | {"loss_weight": 2.0} for each in samples]]))
    assert first_pass(plain, phases=[{"tokens": 9}, {"max_input_seq_length": 256}]).tokens.shape == (1, 256)
    for words, source, overrides, data in (
        ("plain mean", plain, ["loader.loss_mean=sample"], {}),
        ("plain mean", {"path": plain, "loss_weight": 2}, [], {}),
        ("plain mean", weighted, [], {}),
        ("trees", plain, ["packing.share_prefix=true"], {}),
        ("width of its own", plain, [], {"phases": [{"tokens": 9}, {"max_input_seq_length": 64}]}),
        ("step's size", plain, [], {"phases": [{"tokens": 9, "global_batch_size": 4}, {}]}),
        ("batch_size is 3", plain, ["loader.batch_size=3"], {}),
        ("max_tokens_per_mb is 512", plain, ["mb_spec.max_tokens_per_mb=512"], {}),
    ):
        with pytest.raises(StreampackError, match=words):
            first_pass(source, *overrides, **data)


@pytest.mark.slow
def test_pairs_and_pictures_are_refused(tmp_path):
    from tests.integrations.pairs import make_pairs, write_pairs
    from tests.media.pictures.models import write_samples

    write_pairs(tmp_path / "pairs", make_pairs())
    with pytest.raises(StreampackError, match="pair of answers"):
        first_pass(str(tmp_path / "pairs"))
    with pytest.raises(StreampackError, match="holds pictures"):
        first_pass(str(write_samples(tmp_path / "pictures", "llava")))
