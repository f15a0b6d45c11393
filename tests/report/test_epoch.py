import pytest
import yaml

from streampack import PackedLoader, load_config, register_packer
from streampack.plan import source as source_module
from streampack.report.report import make_report
from streampack.report.subject import open_subject
from tests.support import make_config, pack_keys, random_lengths, write_lengths


def save(tmp_path, config):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return str(path)


def describe(path, epoch=0, world_size=1):
    return make_report(open_subject(path, world_size=world_size), epoch=epoch).epoch


def deliver(path, overrides=(), epoch=0, world_size=1):
    """The stats of each rank's loader after one epoch."""
    stats = []
    for rank in range(world_size):
        loader = PackedLoader(load_config(path, overrides), rank=rank, world_size=world_size)
        loader.set_epoch(epoch)
        list(loader)
        stats.append(loader.stats)
    return stats


@pytest.mark.parametrize(("epoch", "world_size"), [(0, 1), (3, 3)])
def test_the_figures_of_a_blend_are_what_all_ranks_receive(tmp_path, monkeypatch, epoch, world_size):
    monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (64, 64))
    write_lengths(tmp_path / "a", random_lengths(200, 90))
    write_lengths(tmp_path / "b", [20] * 30)
    sources = [{"path": str(tmp_path / "a"), "weight": 3}, {"path": str(tmp_path / "b"), "weight": 1}]
    packing = {"overlong": "split", "make_sequence_length_divisible_by": 4}
    path = save(tmp_path, make_config(sources, packing=packing, loader={"batch_size": 7}))
    found, ranks = describe(path, epoch, world_size), deliver(path, (), epoch, world_size)
    assert found.segments > 1 and not found.estimated and found.steps == ranks[0].batches
    for name in ("samples", "tokens", "loss_tokens", "filler_packs"):
        assert getattr(found, name) == sum(getattr(stats, name) for stats in ranks)
    assert found.fill == found.tokens / (sum(stats.slots for stats in ranks) - 64 * found.filler_packs)
    assert found.sources[1].passes == pytest.approx(found.tokens / 4 / 600, rel=0.02)


def test_a_dropped_tail_and_padding_to_the_multiple_are_counted(tmp_path):
    write_lengths(tmp_path / "a", [29] * 22)
    sections = {
        "packing": {"make_sequence_length_divisible_by": 8},
        "loader": {"batch_size": 4, "tail": "drop"},
    }
    path = save(tmp_path, make_config(tmp_path / "a", **sections))
    found, (stats,) = describe(path), deliver(path)
    assert (found.steps, found.dropped_packs) == (stats.batches, stats.dropped_packs) == (2, 3)
    assert (found.filler_packs, found.alignment_slots) == (0, 22 * 3)


def test_every_alternative_and_lifted_limit_is_what_a_loader_with_those_settings_gives(tmp_path):
    write_lengths(tmp_path / "a", random_lengths(400, 50), per_shard=100)
    packing = {
        "algorithm": "balanced_greedy_knapsack",
        "balanced_knapsack_delta": 0,
        "packing_buffer_size": 8,
        "max_sequences_per_bin": 4,
        "make_sequence_length_divisible_by": 2,
    }
    path = save(tmp_path, make_config(tmp_path / "a", packing=packing))
    found, plain = describe(path, epoch=1), "packing.balanced_knapsack_delta=null"
    assert len(found.alternatives) == 8 * 6 and len({other.steps for other in found.alternatives}) > 5
    for other in found.alternatives:
        changes = [f"packing.algorithm={other.algorithm}", f"packing.packing_buffer_size={other.buffer_size}"]
        (stats,) = deliver(path, [plain, *changes], epoch=1)
        assert (other.steps, other.fill) == (stats.batches, stats.fill)
        assert other.steps_saved == found.steps - stats.batches
    assert {limit.name for limit in found.limits} == {"width", "cap", "multiple", "buffer", "algorithm"}
    for limit in found.limits:
        changes = [f"{key}={value or 'null'}" for key, value in limit.changes.items()]
        assert limit.fill == deliver(path, [plain, *changes], epoch=1)[0].fill


@pytest.mark.parametrize(
    ("lengths", "packing", "verdict"),
    [
        ([8] * 200, {}, None),
        ([5, 6], {}, None),
        ([40] * 200, {}, "width"),
        ([60] * 200, {}, "width"),
        ([38] * 200 + [26] * 20, {"make_sequence_length_divisible_by": 4}, "width"),
        ([4] * 200, {"max_sequences_per_bin": 4}, "cap"),
        ([9] * 200, {"make_sequence_length_divisible_by": 16}, "multiple"),
        (random_lengths(200), {"packing_buffer_size": 3}, "buffer"),
        (random_lengths(200), {"packing_buffer_size": None}, "buffer"),
        (random_lengths(200, 60), {"algorithm": "concatenative"}, "algorithm"),
        ([4] * 200, {"max_sequences_per_bin": 4, "packing_buffer_size": 4}, "cap and buffer"),
    ],
)
def test_the_limit_that_binds_is_named(tmp_path, lengths, packing, verdict):
    write_lengths(tmp_path / "a", lengths, per_shard=300)
    assert describe(save(tmp_path, make_config(tmp_path / "a", packing=packing))).limited_by == verdict


def test_a_plug_in_with_options_is_compared_with_the_built_in_packers(tmp_path):
    @register_packer("in_groups")
    def in_groups(lengths, capacity, size):
        return [range(at, min(at + size, len(lengths))) for at in range(0, len(lengths), size)]

    write_lengths(tmp_path / "a", [8] * 64)
    config = make_config(tmp_path / "a", packing={"algorithm": "in_groups", "options": {"size": 2}})
    own, tight, *_ = describe(save(tmp_path, config)).alternatives
    assert own.steps == sum(len(pack_keys(batch)) for batch in PackedLoader(config)) == 32
    assert (tight.algorithm, tight.steps_saved) == ("tight", 24)
