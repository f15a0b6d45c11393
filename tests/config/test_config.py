import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from streampack import Config, MicroBatchSpec, PackedLoader, load_config
from streampack.errors import ConfigError
from tests.support import assert_delivers, make_config, pack_keys, random_lengths, write_lengths

CONFIGS = Path(__file__).parents[2] / "configs"
SMALLEST = "data:\n  sources: é\npacking:\n  max_input_seq_length: 64\n"


def test_only_sources_and_width_are_required():
    config = load_config(make_config("a"))
    assert (config.packing.algorithm, config.packing.overlong, config.loader.tail) == (
        "tight",
        "error",
        "pad",
    )
    assert load_config(config) == config
    with pytest.raises(ConfigError, match=r"packing\.max_input_seq_length is required"):
        load_config({"data": {"sources": "a"}})
    with pytest.raises(ConfigError, match=r"data\.sources is required"):
        load_config({"packing": {"max_input_seq_length": 8}})


def test_the_plan_version_that_the_manual_prescribed_is_accepted():
    assert load_config(make_config("a"), ["data.plan_version=2"]) == load_config(make_config("a"))
    with pytest.raises(ConfigError, match=r"data\.plan_version is 1.*Remove the key"):
        load_config(make_config("a"), ["data.plan_version=1"])


def test_overrides_are_typed_and_leave_the_original_alone():
    original = make_config([{"path": "a", "weight": 1}], mb_spec={"n_mbs": 2})
    overrides = [
        "data.seed=1",
        "data.sources.0.weight=1e-3",
        "mb_spec.n_mbs=null",
        "storage.cache_size=1.5GiB",
    ]
    config = load_config(original, overrides)
    assert (config.data.seed, config.data.sources[0].weight, config.mb_spec.n_mbs) == (1, 0.001, None)
    assert config.storage.cache_size == 3 << 29
    assert original == make_config([{"path": "a", "weight": 1}], mb_spec={"n_mbs": 2})
    for path in ("{a,b}/x-{0..3}.tar", "2024", "s3://bucket/a=b"):
        assert load_config(config, [f"data.sources={path}"]).data.sources[0].path == path
    assert load_config(make_config("a") | {"mb_spec": MicroBatchSpec(n_mbs=3)}).mb_spec.n_mbs == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "packing.algoritm=tight",
            r"packing\.algoritm is not a setting \(it is 'tight'\)\. Did you mean packing\.algorithm\?",
        ),
        ("data.batch_size=8", r"data\.batch_size .*it is 8.*belongs at loader\.batch_size"),
        ("seed=1", r"belongs at data\.seed"),
        ("packing.buffer_size=8", r"Did you mean packing\.packing_buffer_size"),
        ("loder.tail=pad", "Did you mean loader"),
        ("loader.zzz=1", "The keys here are batch_size, "),
        (
            "packing.max_samples_per_sequence=4",
            r"belongs at data\.max_samples_per_sequence\. Two keys look alike",
        ),
        ("data.max_sequences_per_bin=4", r"belongs at packing\.max_sequences_per_bin\. Two keys look alike"),
        ("packing.max_samples_per_bin=4", "Two keys look alike"),
        ("packing.overlong=truncated", r"packing\.overlong is 'truncated'.*Did you mean 'truncate'"),
        ("packing.max_sequences_per_bin=0", "is 0: it must be greater than or equal to 1"),
        ("packing.max_input_seq_length=true", "is True: it must be a number"),
        ("loader.batch_size=many", r"loader\.batch_size is 'many'"),
        ("data.epoch_tokens=1B", "is '1B': it must be a number without a unit"),
        ("loader=3", "loader is 3: it must hold keys"),
        ("packing.make_sequence_length_divisible_by=24", r"\(24\) must divide .*\(64\)\. A width of 72"),
        ("loader={batch_size: 1, global_batch_size: 2}", "both set"),
        ("data.sources=[{path: a, weight: 1}, b]", r"data\.sources\.1 has no weight"),
        ("data.sources=[{path: a, wieght: 1}]", "Did you mean 'weight'"),
        ("data.fields={ids: a}", r"data\.fields\.ids.*'input_ids'"),
        ("data.seed", "must look like data.seed=1"),
        ("data.sources.x.y=1", "data.sources has no 'x'"),
    ],
)
def test_a_mistake_names_its_path_value_and_fix(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(make_config("a"), [override])


def test_mistakes_show_no_credentials():
    for override in (
        "storage.secret=hunter2",
        "storage.options=hunter2",
        "data.source=s3://me:hunter2@bucket",
    ):
        with pytest.raises(ConfigError) as caught:
            load_config(make_config("a"), [override])
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "a.yaml"
    path.write_bytes(("---\n" + SMALLEST + "\nloader:\n").replace("\n", "  \r\n").encode(encoding))
    assert load_config(path) == load_config(make_config("é"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "data:\n  seed: 1\n", "line 5: data is set twice"),
        (SMALLEST.replace("  max", "\tmax"), "line 4.*not tabs"),
        ("", "must hold keys"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a: &a [*a]", "loop of aliases"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "aliases",
        ),
        ("defaults: a.yaml", "Look for a loop"),
        ("#" * (5 << 20), "over 4 MiB"),
        (None, "No such file"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        load_config(tmp_path / "a.yaml")
    assert "a.yaml" in str(caught.value)


def test_a_file_in_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.yaml").write_bytes(SMALLEST.encode("latin-1"))
    with pytest.raises(ConfigError, match=r"a\.yaml, line 2: .*Save it as UTF-8"):
        load_config(tmp_path / "a.yaml")


def nemo(*overrides):
    return load_config(CONFIGS / "nemo-rl.yaml", ["data.sources=a", *overrides])


def test_the_nemo_rl_layout(tmp_path):
    packing = {
        "packing_buffer_size": 64,
        "algorithm": "balanced_greedy_knapsack",
        "max_sequences_per_bin": 16,
        "make_sequence_length_divisible_by": 8,
    }
    ours = make_config(
        "a",
        4096,
        data={"max_samples_per_sequence": 16},
        packing=packing,
        mb_spec={"max_tokens_per_mb": 8192},
    )
    assert nemo().model_dump() == load_config(ours).model_dump()
    without = nemo("policy.sequence_packing.train_mb_tokens=null", "loader.batch_size=4")
    assert (
        without.packing.max_input_seq_length,
        without.mb_spec.max_tokens_per_mb,
        without.loader.batch_size,
    ) == (4096, None, 4)
    (tmp_path / "recipe.yaml").write_text(
        f"defaults: {CONFIGS}/nemo-rl.yaml\npolicy: {{max_total_sequence_length: 64}}"
    )
    assert load_config(tmp_path / "recipe.yaml", ["data.sources=a"]).mb_spec.max_tokens_per_mb == 128
    assert nemo("policy.make_sequence_length_divisible_by=4", "policy.megatron_cfg.sequence_parallel=false")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "policy.sequence_packing.enabled=false",
            r"sequence_packing\.enabled is False, but data\.energon\.packing_buffer_size",
        ),
        ("policy.sequence_packing.fuse_loss=null", r"policy\.sequence_packing\.fuse_loss is None"),
        ("policy.dynamic_batching.enabled=true", r"policy\.dynamic_batching\.enabled is True"),
        (
            "policy.make_sequence_length_divisible_by=4",
            r"policy\.make_sequence_length_divisible_by is 4: .*multiple of 8",
        ),
        (
            "data.max_input_seq_length=100",
            r"policy\.make_sequence_length_divisible_by \(8\) must divide data\.max_input",
        ),
        ("data.max_input_seq_length=null", r"data\.max_input_seq_length is required"),
        ("data.energon.packing_buffer_size=0", r"data\.energon\.packing_buffer_size is 0"),
        ("policy.sequence_packing.algorithm=best", r"policy\.sequence_packing\.algorithm is 'best'"),
        ("data.max_input_seq_length=${oc.env:WIDTH}", "cannot be worked out"),
        ("data.sorces=b", r"Did you mean data\.sources"),
        ("data.energon.max_sequences_per_bin=4", "Two keys look alike"),
    ],
)
def test_nemo_rl_mistakes_name_the_users_own_key(override, message):
    with pytest.raises(ConfigError, match=message):
        PackedLoader(nemo(override))


def test_a_null_nemo_rl_buffer_puts_one_sample_in_a_row(tmp_path):
    write_lengths(tmp_path, [3] * 5)
    config = nemo(
        f"data.sources={tmp_path}",
        "data.energon.packing_buffer_size=null",
        "policy.sequence_packing.enabled=false",
    )
    assert [len(row) for batch in PackedLoader(config) for row in pack_keys(batch)] == [1] * 5


def test_the_areal_layout():
    config = load_config(CONFIGS / "areal.yaml", ["data.sources=a", "packing.max_input_seq_length=1024"])
    assert MicroBatchSpec(**dict(config.mb_spec)) == MicroBatchSpec(4096, n_mbs=2, packing_algorithm="kk")
    assert config.packing.max_input_seq_length == 1024
    with pytest.raises(ConfigError, match=r"actor\.mb_spec\.packing_algorithm is 'best'"):
        load_config(CONFIGS / "areal.yaml", ["data.sources=a", "actor.mb_spec.packing_algorithm=best"])


@pytest.mark.parametrize("name", ["sft", "nemo-rl", "areal"])
def test_the_example_configs_load_data(tmp_path, name):
    samples = write_lengths(tmp_path, random_lengths(60, 500))
    with PackedLoader(load_config(CONFIGS / f"{name}.yaml", [f"data.sources={tmp_path}"])) as loader:
        assert_delivers([micro for batch in loader for micro in batch.micro_batches()], samples)


def test_the_example_blend_loads_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("web", "code"):
        write_lengths(tmp_path / "shards" / name, random_lengths(100, 9000), 50)
    with PackedLoader(CONFIGS / "pretrain-blend.yaml", rank=0, world_size=8) as loader:
        assert next(iter(loader)).input_ids.shape == (8, 4096)


def test_the_published_schema_is_current_and_judges_files_as_we_do():
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads((CONFIGS / "schema.json").read_text())
    for name, section in Config.model_json_schema()["$defs"].items():
        assert schema["$defs"][name]["properties"].keys() == section["properties"].keys()
        for key, setting in section["properties"].items():
            assert schema["$defs"][name]["properties"][key]["description"] == setting["description"]
    for name in ("sft", "pretrain-blend", "remote"):
        jsonschema.validate(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()), schema)
    for wrong in ({"loader": {"seed": 1}}, {"loader": {"batch_size": 0}}, {"loader": {"tail": "cut"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(make_config("a") | wrong, schema)


def test_a_nemo_rl_file_that_enables_packing_without_a_buffer_is_warned():
    with pytest.warns(UserWarning, match=r"unpacked.*data\.energon\.packing_buffer_size"):
        nemo("data.energon.packing_buffer_size=null")


def test_a_nemo_rl_section_may_replace_the_one_that_it_inherits(tmp_path):
    (tmp_path / "base.yaml").write_text(SMALLEST + "loader: {batch_size: 4, num_workers: 2}")
    (tmp_path / "own.yaml").write_text("defaults: base.yaml\nloader: {_override_: true, num_workers: 1}")
    loader = load_config(tmp_path / "own.yaml").loader
    assert (loader.batch_size, loader.num_workers) == (None, 1)


def test_users_text_and_numbers_keep_their_meaning(tmp_path):
    template = "costs ${{ price }} ${x} \\???"
    text = f"""
        data:
          sources: ${{blend}}
          epoch_tokens: 1e9
          max_input_seq_length: ${{policy.widths.1}}
        blend: [{{path: a, name: 1e3, where: "s == '${{'", weight: 1e-3, passes: null}}]
        prepare: {{chat_template: '{template}'}}
        policy: {{widths: [8, '${{add:${{.0}}, 56}}'], unused: '${{other:1}}', day: 2024-01-01}}
    """
    (tmp_path / "a.yaml").write_text(text)
    config = load_config(tmp_path / "a.yaml", ["blend.0.path=2024"])
    source = config.data.sources[0]
    assert (source.path, source.name, source.where, source.weight) == ("2024", "1e3", "s == '${'", 0.001)
    assert (config.data.epoch_tokens, config.prepare.chat_template) == (10**9, template)
    assert config.packing.max_input_seq_length == 64


@pytest.mark.parametrize(
    "reference",
    [
        "${policy.absent}",
        "${policy.nothing}",
        "${data.max_input_seq_length}",
        "${mul:${storage.options.secret}, 2}",
        "${oc.env:SECRET}",
        "s3://me:hunter2@bucket/${absent}",
    ],
)
def test_a_reference_that_fails_names_its_key_and_no_secret(reference, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(ConfigError, match=r"data\.max_input_seq_length is .*cannot be worked out") as caught:
        nemo("storage.options.secret=hunter2", "policy.nothing=", f"data.max_input_seq_length={reference}")
    assert "hunter2" not in str(caught.value) and caught.value.__context__.__context__ is None


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_a_host_programs_resolvers_are_neither_used_nor_changed():
    assert nemo().mb_spec.max_tokens_per_mb == 8192 and not OmegaConf.has_resolver("mul")
    OmegaConf.clear_resolvers()
    OmegaConf.register_new_resolver("mul", lambda *_: 7)
    try:
        assert nemo().mb_spec.max_tokens_per_mb == 8192
        assert OmegaConf.create({"a": "${mul:2, 3}"}).a == 7
    finally:
        OmegaConf.clear_resolver("mul")


@pytest.mark.slow
def test_a_config_without_references_or_where_loads_neither_omegaconf_nor_lark():
    code = f"""
import sys, streampack, streampack.catalog.where
streampack.load_config({str(CONFIGS / "sft.yaml")!r}, ["data.seed=1"])
assert not {{"omegaconf", "lark"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
