"""The loaders of torchtitan and Megatron-LM, and the runs of docs/pre-training.md and long-context.md."""

import functools
import re
import shlex
from pathlib import Path

import pytest

from streampack import PackedLoader
from streampack.cli.main import main
from streampack.errors import StreampackError
from streampack.integrations._framework_config import for_validation, read_config, with_steps
from streampack.integrations._framework_passes import FrameworkPasses
from tests.catalog.raw_text import documents, put
from tests.formats.tokens.writers import write_megatron
from tests.integrations.frameworks import INSTALLED, block_on_page, code_on_page, run_case, write_inputs
from tests.sharded import run_cases
from tests.support import make_samples, write_dataset


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not INSTALLED.is_dir(), reason="needs `make frameworks`")
@pytest.mark.parametrize(
    "modules",
    [("trainer_cases", "torchtitan_cases"), pytest.param(("megatron_cases",), marks=pytest.mark.sharded)],
    ids=["trainer and torchtitan", "megatron"],
)
def test_the_cases_on_two_ranks(tmp_path, modules):
    """Many cases are one test, so that the ranks start once under xdist too."""
    write_inputs(tmp_path)
    cases = {
        name: functools.partial(run_case, module, name, tmp_path)
        for module in modules
        for name in re.findall(r"(?m)^def (test_\w+)", Path(__file__).with_name(f"{module}.py").read_text())
    }
    outcomes = run_cases(tmp_path, cases).items()
    errors = [f"{name}:\n{error}" for name, outcome in outcomes for error in outcome.errors if error]
    assert cases and not errors, "\n".join(errors)


@pytest.mark.slow
def test_the_manuals_run_resumes_with_other_weights_and_tells_what_it_saw(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    put(
        tmp_path / "corpus/web/a.parquet",
        [*documents("web", 19), *(f"the quick brown fox {n}" for n in range(3))],
    )
    write_megatron(tmp_path / "corpus", [[65 + at] * 20 for at in range(20)], name="code_text_document")
    small = {r"Hugging\S+": "bytes", " 2048": " 128", " 256": " 4", "0.001": "0.2"}
    for steps, changes, arguments in ((1, small, []), (2, small | {"0.8": "9"}, ["--resume"])):
        config = block_on_page("file: blend.yaml")
        for old, new in changes.items():
            config = re.sub(old, new, config)
        Path("blend.yaml").write_text(config)
        monkeypatch.setattr("sys.argv", ["train.py", *arguments])
        script = code_on_page("a long run", VOCABULARY=300, HIDDEN=16, STEPS=steps, EVERY=1)
        assert script["train"].stats.batches == 1 and script["validation"].stats.samples
    assert "eval_loss/web" in capsys.readouterr().out
    commands = block_on_page("not run: needs the run's checkpoint").replace("1000", "2").replace("700", "1")
    for command in commands.splitlines():
        with pytest.raises(SystemExit, match="0"):
            main(shlex.split(command)[1:])
    printed = capsys.readouterr().out
    weight = float(re.search(r"(?m)^  web .*% +([\d.]+)% ", printed)[1])
    assert weight == pytest.approx(80, abs=0.5)  # that of step 1, and not today's
    assert re.search(r"step [12] on rank 0 \(past\)", printed)


def make_passes(source, *overrides, **data):
    config = read_config({"data": {"sources": source} | data}, overrides, 256, "the framework")
    config = with_steps(
        config, rows_per_pass=1, rows_per_step=2, world_size=1, hidden_size=8, reason="it has its sizes"
    )
    return FrameworkPasses(PackedLoader(config), "the framework", None)


def first_pass(*arguments, **data):
    return next(make_passes(*arguments, **data))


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


def test_validation_never_reads_the_training_data_by_default(tmp_path):
    source = str(write_dataset(tmp_path, [make_samples([9] * 40)]))

    def count(*overrides):
        config = read_config({"data": {"sources": source}}, ["loader.endless=true", *overrides], 64, "it")
        return sum(len(batch.keys) for batch in PackedLoader(for_validation(config, endless=False)))

    assert 0 < count("data.holdout=0.25") < 20 and count("data.split=all") == 40
    with pytest.raises(StreampackError, match="for validation"):
        count()


def test_new_weights_hold_from_the_next_step_and_after_a_resume(tmp_path):
    sources = [
        {"path": write_megatron(tmp_path, [[token] * 8] * 99, name=name)["path"], "name": name, "weight": 1}
        for token, name in ((1, "a"), (2, "b"))
    ]
    passes, resumed = make_passes(sources), make_passes(sources)
    assert {int(next(passes).tokens.max()) for _ in range(2)} == {1, 2}
    passes.loader.set_weights({"a": 0, "b": 1})
    resumed.restore(passes.save())
    assert [int(next(each).tokens.max()) for each in (passes, resumed) for _ in range(4)] == [2] * 8


@pytest.mark.slow
def test_pairs_and_pictures_are_refused(tmp_path):
    from tests.integrations.pairs import make_pairs, write_pairs
    from tests.media.pictures.models import write_samples

    write_pairs(tmp_path / "pairs", make_pairs())
    with pytest.raises(StreampackError, match="pair of answers"):
        first_pass(str(tmp_path / "pairs"))
    with pytest.raises(StreampackError, match="holds pictures"):
        first_pass(str(write_samples(tmp_path / "pictures", "llava")))
