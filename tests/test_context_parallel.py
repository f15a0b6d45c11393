"""Under context parallelism, losses and gradients are those of the samples run one by one."""

from functools import partial

import pytest

from tests import context_parallel as cases
from tests.context_parallel import PASSES, WEIGHTED, check_backward, check_trainer
from tests.sharded import deepspeed_on_cpus, fsdp_on_cpus, run_cases, zero_config

pytestmark = pytest.mark.slow

WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
ONE_KEY_HEAD = {"num_key_value_heads": 1}
FSDP = {"stand_ins": fsdp_on_cpus, "arguments": {"fsdp": True, "fsdp_config": {"version": 2}}}
ZERO = {"stand_ins": deepspeed_on_cpus, "arguments": {"use_cpu": False, "deepspeed": zero_config(3)}}
BY_ARGUMENTS = {"by_arguments": True, "sizes": {"cp_size": 2}}
ON_TWO = {
    "trainer": partial(check_trainer, **WEIGHTED),
    "ddp, weights": partial(check_backward, wrap=cases.with_ddp, **PASSES, **WEIGHTED),
    "refused models": cases.check_refused_models,
}
OTHER_WAYS = {
    "bare, whole rows": partial(check_backward, model=ONE_KEY_HEAD),
    "eager, probed at first use": partial(check_backward, model={"attention": "eager"}, is_probed=False),
    "windows, trees": partial(check_backward, model={"architecture": "gemma3_text", **WINDOWS}, trees=True),
    "own loop": cases.check_own_loop,
    "refused uses": cases.check_refused_uses,
    "fsdp without a mesh": partial(check_backward, wrap=cases.with_plain_fsdp, **PASSES),
    "data worker": cases.check_data_worker,
    "noise": cases.check_noise,
    "refused data": cases.check_refused_data,
}
MORE_ON_TWO = {
    "fsdp": partial(check_backward, wrap=cases.with_fsdp, **PASSES),
    "static, compiled": cases.check_compiled,
    "dataset": partial(check_backward, as_dataset=True, mean="sample"),
    "dummy passes": partial(check_backward, wrap=cases.with_ddp, mb_spec={"n_mbs": 9}),
    "learned positions": partial(check_backward, model={"architecture": "gpt2"}),
    "latent attention": partial(check_backward, model={"architecture": "deepseek_v3"}),
    "planes": partial(check_backward, model={"architecture": "qwen2_5_vl"}),
    "refused trainers": cases.check_refused_trainers,
    "router": partial(cases.check_router, sees_logits=False),
    "router beside logits": partial(cases.check_router, sees_logits=True),
}
TRAINERS = {
    "sft": partial(check_trainer, kind="sft"),
    "sft, weights": partial(check_trainer, kind="sft", **WEIGHTED),
    "sft, smoothing": partial(check_trainer, kind="sft", arguments={"label_smoothing_factor": 0.1}),
    "smoothing": partial(check_trainer, arguments={"label_smoothing_factor": 0.1}, **WEIGHTED),
    "subclass": partial(check_trainer, kind="subclass"),
    "cp_size, fsdp": partial(check_trainer, **BY_ARGUMENTS, **FSDP),
    "sft, cp_size, packing": partial(
        check_trainer,
        kind="sft",
        **BY_ARGUMENTS,
        **FSDP | {"arguments": FSDP["arguments"] | {"packing": True}},
    ),
    "zero-3": partial(check_trainer, **ZERO),
    "lightning": cases.check_lightning,
}
TWO_BY_TWO = {"dp": 2, "cp": 2}
ON_FOUR = {
    "two key heads": partial(check_backward, model={"num_key_value_heads": 2}, wrap=cases.with_ddp, **PASSES),
    "six heads": partial(
        check_backward, model={"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
    ),
    "bare, dp x cp": partial(check_backward, sizes=TWO_BY_TWO, **WEIGHTED),
    "ddp, cp x dp": partial(check_backward, sizes={"cp": 2, "dp": 2}, wrap=cases.with_ddp, **PASSES),
    "fsdp, dp x cp": partial(check_backward, sizes=TWO_BY_TWO, wrap=cases.with_fsdp, **PASSES),
    "cp x tp": partial(check_backward, sizes={"cp": 2, "tp": 2}, wrap=cases.with_tensor_parallelism),
    "dp x tp": partial(
        check_backward, sizes={"dp": 2, "cp": 1, "tp": 2}, wrap=cases.with_tensor_parallelism, **PASSES
    ),
    "sft, dp x cp": partial(check_trainer, kind="sft", sizes=TWO_BY_TWO),
    "trainer, fsdp, dp x cp": partial(
        check_trainer, by_arguments=True, sizes={"dp_shard_size": 2, "cp_size": 2}, **FSDP
    ),
}
RUNS = {
    "ways": (2, OTHER_WAYS),
    "trainers": (2, TRAINERS),
    "two": (2, ON_TWO),
    "more": (2, MORE_ON_TWO),
    "four": (4, ON_FOUR),
}


@pytest.mark.parametrize(
    "run",
    [
        "two",
        *(pytest.param(name, marks=pytest.mark.sharded) for name in ("ways", "more", "trainers", "four")),
    ],
)
def test_every_case_holds_on_every_rank(tmp_path, run):
    ranks, checks = RUNS[run]
    cases.write_data(tmp_path)
    outcomes = run_cases(tmp_path, {name: partial(check, tmp_path) for name, check in checks.items()}, ranks)
    errors = [f"{name}: {error}" for name, each in outcomes.items() for error in {*each.errors} if error]
    assert not errors, "\n".join(errors)
