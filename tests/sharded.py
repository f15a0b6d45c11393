"""Ranks on loopback, started once for many cases, and what sharding needs to run on CPUs.

A case is a function at the top of a test module, or a `functools.partial` of one. All ranks call it,
and what they return must pickle:

    @pytest.fixture(scope="module")
    def ranks(tmp_path_factory):
        folder = tmp_path_factory.mktemp("ranks")
        return run_cases(folder, {"zero-3": partial(train, folder, stage=3)})

    def test_it(ranks):
        first, second = ranks["zero-3"].values()

Tensor parallelism and FSDP2 through `from_pretrained(distributed_config=...)` need nothing more.
DeepSpeed runs inside `deepspeed_on_cpus()`, and `Trainer`'s own `fsdp=` inside `fsdp_on_cpus()`.
"""

import contextlib
import dataclasses
import datetime
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.examples.launch import free_port

_SERVE = "import sys, tests.sharded as s; s._serve(*sys.argv[1:])"


@dataclasses.dataclass
class Outcome:
    """What a case returned on each rank, and the traceback of each rank on which it raised."""

    results: list
    errors: list

    def values(self):
        """Each rank's result. An error on any rank fails the test."""
        assert not any(self.errors), "\n".join(filter(None, self.errors))
        return self.results


def run_cases(folder, cases, ranks=2, backend="gloo"):
    """Runs the cases, given by name, one after the other. Returns an `Outcome` for each name."""
    folder = Path(folder)
    (folder / "cases.pickle").write_bytes(pickle.dumps(cases))
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
    }
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context(open(folder / "ranks.log", "w")), []
        for rank in map(str, range(ranks)):
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, folder, backend],
                cwd=Path(__file__).parents[1],
                env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank} | _on_one_card(rank, backend),
                stdout=log,
                stderr=log,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            process.wait()

    def outcome(number):
        ended = None, "The rank ended before this case did:\n" + (folder / "ranks.log").read_text()[-4000:]
        files = [folder / f"case-{number}-rank-{rank}.pickle" for rank in range(ranks)]
        pairs = [pickle.loads(file.read_bytes()) if file.exists() else ended for file in files]
        return Outcome([result for result, _ in pairs], [error for _, error in pairs])

    return {name: outcome(number) for number, name in enumerate(cases)}


def _on_one_card(rank, backend):
    """NCCL refuses two ranks on one card, unless it takes each for a machine. They then talk on loopback."""
    if backend != "nccl":
        return {}
    machine = {"NCCL_HOSTID": rank, "GROUP_RANK": rank, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return machine | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "DS_ACCELERATOR": "cuda"}


def _serve(folder, backend):
    from accelerate import ParallelismConfig
    from accelerate.state import AcceleratorState, GradientState

    ParallelismConfig._validate_accelerator = lambda *_: None  # it refuses CPUs
    cases = pickle.loads(Path(folder, "cases.pickle").read_bytes())
    timeout = datetime.timedelta(seconds=120)
    if backend == "nccl":
        torch.cuda.set_device(0)
    dist.init_process_group(backend, timeout=timeout)
    # This group is never taken for a collective inside a case.
    between_cases = dist.new_group(timeout=2 * timeout, backend="gloo")
    for number, case in enumerate(cases.values()):
        try:
            with mock.patch.dict(os.environ):  # `TrainingArguments` leaves settings there
                pair = pickle.dumps((case(), None))
        except Exception:
            pair = pickle.dumps((None, traceback.format_exc()))
        Path(folder, f"case-{number}-rank-{dist.get_rank()}.pickle").write_bytes(pair)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        dist.barrier(between_cases)
    dist.destroy_process_group()


@contextlib.contextmanager
def deepspeed_on_cpus():
    """Inside, give `TrainingArguments` `use_cpu=False, ddp_backend="gloo", deepspeed=zero_config(3)`."""
    import deepspeed
    from accelerate import DistributedType, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"),
        # gloo does all the work, so no extension is compiled.
        mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", return_value=None),
        # Without a GPU, Accelerate takes each rank for a job of its own.
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)),
    ):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        try:
            yield
        finally:
            unset_hf_deepspeed_config()


def zero_config(stage, **zero_optimization):
    """A DeepSpeed config that takes any torch optimizer and clips nothing."""
    return {
        "zero_optimization": {"stage": stage} | zero_optimization,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.0,
    }


@contextlib.contextmanager
def fsdp_on_cpus():
    """Inside, give `TrainingArguments` `fsdp=True`, which Accelerate otherwise follows only on GPUs."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    original = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # as Accelerate does

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp):
        yield


def whole_weights(model):
    """All of a model's weights as one vector, however they are sharded. Every rank calls it."""
    weights, gathered = list(model.parameters()), contextlib.nullcontext()
    if any(hasattr(weight, "ds_id") for weight in weights):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(weights)
    with gathered:
        whole = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in weights]
        return torch.cat([weight.detach().float().flatten() for weight in whole])
