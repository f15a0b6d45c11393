"""Real processes. Each launch costs seconds of imports, so each test checks much."""

import json
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from examples.common import make_model
from tests.examples.launch import free_port, printed_losses, python, run_python
from tests.examples.ranks import RUNS, STARTS, run
from tests.integrations.training import (
    EPOCHS,
    SAMPLES,
    VOCAB_SIZE,
    mean_loss,
    planned_batches,
    train_one_by_one,
    updates_of,
    write_course,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    config = write_course(tmp_path / "data")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return config


@pytest.mark.long
def test_every_trainer_on_two_ranks_equals_one_rank_and_the_plain_loop(config, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    run_python(*torchrun, "--master-port", free_port(), "-m", "tests.examples.ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))

    model = make_model(VOCAB_SIZE)
    for name, (_, accumulate, _) in RUNS.items():
        expected = train_one_by_one(updates_of(planned_batches(config), accumulate))
        model.load_state_dict(expected.weights)
        for after in STARTS[accumulate]:
            print(f"{name} after step {after}")  # shown on a failure
            outcome = first[name, after]
            expected.assert_matches(outcome["losses"], outcome["weights"], after)
            torch.testing.assert_close(second[name, after]["weights"], outcome["weights"], atol=0, rtol=0)
            if accumulate > 1:
                assert outcome["eval_loss"] == pytest.approx(mean_loss(model, SAMPLES).item(), abs=2e-5)

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        for after in (8, 0):  # first from the checkpoint of the two ranks
            torch.testing.assert_close(run(tmp_path, "ddp", after), first["ddp", after], atol=2e-5, rtol=0)
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.long
def test_a_killed_process_restarts_to_the_same_losses(config, tmp_path):
    script = ["examples/train_torchrun.py", "--config", tmp_path / "config.json", "--out", tmp_path]
    script += ["--vocab-size", VOCAB_SIZE, "--save-every", 4]

    def place():
        return {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    with python(*script, "--epochs", 10**6, "loader.num_workers=2", **place()) as process:
        before = printed_losses("".join(process.stdout.readline() for _ in range(10)))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    after = printed_losses(
        run_python(*script, "--epochs", EPOCHS, "--resume", tmp_path / "step-8", **place())
    )

    assert len(before) == 10 and after[:2] == before[8:]
    state = {"model": make_model(VOCAB_SIZE).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "step-16")
    train_one_by_one(updates_of(planned_batches(config))).assert_matches(before[:8] + after, state["model"])
