import hashlib
import itertools
import json
from collections import Counter

import numpy as np
import pytest

from streampack import PackedLoader, load_config, register_packer
from streampack.errors import ConfigError, PackingError
from streampack.formats.manifest import TokenizerInfo
from streampack.plan import stream
from streampack.plan.overlong import OverlongCounts
from streampack.plan.planner import Planner
from tests.plan.support import open_stream, without_course
from tests.support import (
    keys_of,
    make_config,
    make_samples,
    pack_keys,
    random_lengths,
    run_epoch,
    write_dataset,
    write_lengths,
)

IN_ORDER = {"algorithm": "concatenative"}


def read_order(folder, **data):
    return " ".join(
        keys_of(PackedLoader(make_config(folder, data={"shuffle": False} | data, packing=IN_ORDER)))
    )


def packs_of(config):
    return [row for batch in PackedLoader(config) for row in pack_keys(batch)]


def test_max_samples_per_sequence_sets_the_read_order(tmp_path):
    write_dataset(
        tmp_path, [make_samples([3] * count, name) for name, count in (("a", 6), ("b", 2), ("c", 5))]
    )
    assert read_order(tmp_path) == "a0 b0 c0 a1 b1 c1 a2 c2 a3 c3 a4 c4 a5"
    assert read_order(tmp_path, max_samples_per_sequence=1) == read_order(tmp_path)
    assert read_order(tmp_path, max_samples_per_sequence=4) == "a0 a1 a2 a3 b0 b1 c0 c1 c2 c3 a4 a5 c4"
    assert read_order(tmp_path, open_shards=2) == "a0 b0 a1 b1 a2 c0 a3 c1 a4 c2 a5 c3 c4"


def test_shuffled_runs_keep_their_length(tmp_path):
    write_dataset(tmp_path, [make_samples([3] * 12, name) for name in "abc"])
    keys = keys_of(
        PackedLoader(make_config(tmp_path, data={"max_samples_per_sequence": 4}, packing=IN_ORDER))
    )
    assert [len({key[0] for key in keys[at : at + 4]}) for at in range(0, 36, 4)] == [1] * 9
    assert keys != sorted(keys, key=lambda key: (int(key[1:]) // 4, key[0]))


@pytest.mark.parametrize(
    "algorithm", ["concatenative", "first_fit_decreasing", "balanced_greedy_knapsack", "tight"]
)
@pytest.mark.parametrize(
    ("lengths", "width", "packing", "count"),
    [
        ([2] * 5, 64, {"max_sequences_per_bin": 2}, 3),
        ([4096] * 4, 8192, {}, 2),
        ([4096] * 4, 8193, {}, 2),
        ([3, 3, 2], 8, {"make_sequence_length_divisible_by": 4}, 2),
        ([2] * 5, 64, {"packing_buffer_size": None}, 5),
    ],
)
def test_pack_counts(tmp_path, algorithm, lengths, width, packing, count):
    write_lengths(tmp_path, lengths)
    assert len(packs_of(make_config(tmp_path, width, packing={"algorithm": algorithm} | packing))) == count


@pytest.mark.parametrize("algorithm", ["tight", "first_fit_decreasing", "balanced_greedy_knapsack"])
def test_no_more_samples_wait_than_the_buffer_holds(tmp_path, algorithm):
    write_lengths(tmp_path, random_lengths(500), 500)
    packing = {"algorithm": algorithm, "packing_buffer_size": 7}
    emitted = 0
    for pack in packs_of(make_config(tmp_path, data={"shuffle": False}, packing=packing)):
        assert max(int(key[1:]) for key in pack) < emitted + 7
        emitted += len(pack)
    assert emitted == 500


@pytest.mark.parametrize(
    ("policy", "lengths", "counts"),
    [
        ("drop", [1, 2, 3], OverlongCounts(samples=1, dropped=1, lost_tokens=5)),
        ("truncate", [1, 2, 3, 4], OverlongCounts(samples=1, truncated=1, lost_tokens=1)),
        ("split", [1, 1, 2, 3, 4], OverlongCounts(samples=1, split=1, no_loss=1, lost_targets=1)),
    ],
)
def test_each_overlong_policy_accounts_for_every_token(tmp_path, policy, lengths, counts):
    write_lengths(tmp_path, [5, 2, 3, 1])
    loader = PackedLoader(make_config(tmp_path, 4, packing={"overlong": policy}))
    assert sorted(length for batch in loader for length in batch.cu_seqlens.diff().tolist()) == lengths
    assert loader.stats.overlong == counts
    assert loader.stats.tokens + counts.lost_tokens == 11


def test_overlong_samples_are_refused_at_start_up_with_count_and_choices(tmp_path):
    write_lengths(tmp_path, [5, 2, 9, 1], 2)
    with pytest.raises(
        ConfigError, match=r"2 of 4 samples .*000001\.tar, with 9 tokens.*'truncate'.*'split'.*'drop'"
    ):
        PackedLoader(make_config(tmp_path, 4))


@pytest.mark.parametrize("sequences", [1, 2])
def test_the_refusal_names_the_record_of_the_longest_sample_that_is_selected(tmp_path, sequences):
    records = [{"input_ids": [1] * (length // sequences)} for length in (4, 40, 10, 12, 6)]
    lines = [json.dumps({"sequences": [own, own]} if sequences > 1 else own) for own in records]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match=r"3 of 5 samples .*chats\.jsonl, record 4\), with 12 tokens"):
        PackedLoader(make_config([{"path": str(path), "where": "length < 20"}], 4, prepare={}))


def test_truncation_that_leaves_no_answer_drops_the_sample_and_counts_it(tmp_path, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    long = {"input_ids": list(range(25)), "loss_mask": [0] * 20 + [1] * 5}
    write_dataset(tmp_path, [[long]])
    with pytest.raises(ConfigError, match=r"no samples to read.*packing\.overlong"):
        PackedLoader(make_config(tmp_path, 16, packing={"overlong": "truncate"}))
    write_dataset(other, [[long, {"__key__": "short", "input_ids": [1, 2], "loss_mask": [0, 1]}]])
    loader = PackedLoader(make_config(other, 16, packing={"overlong": "truncate"}))
    assert keys_of(loader) == ["short"]
    assert loader.stats.overlong == OverlongCounts(samples=1, dropped=1, no_loss=1, lost_tokens=25)
    (batch,) = PackedLoader(make_config(tmp_path, 22, packing={"overlong": "truncate"}))
    assert (batch.global_loss_tokens, batch.labels[0, -3:].tolist()) == (2, [-100, 20, 21])


def test_packers_are_checked_by_name_and_by_result(tmp_path):
    write_lengths(tmp_path, [5] * 4)
    with pytest.raises(
        ConfigError, match=r"packing\.algorithm is 'first_fit_decresing'.*first_fit_decreasing"
    ):
        PackedLoader(make_config(tmp_path, packing={"algorithm": "first_fit_decresing"}))
    with pytest.raises(ConfigError, match="balanced_knapsack_delta"):
        PackedLoader(make_config(tmp_path, packing={"balanced_knapsack_delta": 2}))
    register_packer("loses_samples")(lambda lengths, capacity, **_: [[0]])
    for workers in (0, 1):
        config = make_config(
            tmp_path, packing={"algorithm": "loses_samples"}, loader={"num_workers": workers}
        )
        with pytest.raises(PackingError, match="loses_samples"):
            run_epoch(PackedLoader(config))


def test_a_stored_table_saves_planning_and_a_damaged_one_is_made_again(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(stream, "_WORTH_A_TABLE", 0)
    write_lengths(tmp_path, random_lengths(400), 100)
    config = load_config(make_config(tmp_path))
    count = open_stream(config).count_packs(0)
    with monkeypatch.context() as patched:
        patched.setattr(Planner, "advance", None)
        assert open_stream(config).count_packs(0) == count
    (table,) = cache_dir.glob("plans/*")
    table.write_bytes(table.read_bytes()[:-8] + bytes(8))
    assert open_stream(config).count_packs(0) == count


@pytest.fixture
def sources(tmp_path):
    lengths = {"a": random_lengths(600, 60), "b": random_lengths(900, 8), "c": [10, 20]}
    for name, own in lengths.items():
        samples = make_samples(own, name)
        write_dataset(tmp_path / name, [samples[at : at + 250] for at in range(0, len(samples), 250)])
    return lambda **weights: [{"path": tmp_path / name, "weight": weight} for name, weight in weights.items()]


def tokens_by_source(loader):
    tokens = Counter()
    for batch in loader:
        for key, length in zip(batch.keys, batch.cu_seqlens.diff().tolist(), strict=False):
            tokens[key[0]] += length
    return tokens


def test_a_blend_keeps_its_token_shares_to_within_one_pack_and_never_drifts(sources):
    loader = PackedLoader(make_config(sources(a=0.5, b=0.3, c=0.2), data={"epoch_tokens": "1e4"}))
    total = Counter()
    for epoch in range(1, 5):
        total += tokens_by_source(loader)
        assert 0 <= total.total() - epoch * 10_000 < epoch * 64
        for name, share in (("a", 0.5), ("b", 0.3), ("c", 0.2)):
            assert abs(total[name] - share * total.total()) <= 64
    sizes = sum(random_lengths(600, 60)), sum(random_lengths(900, 8)), 30
    expected = [(share, share / size) for share, size in zip((5000, 3000, 2000), sizes, strict=True)]
    assert [(source.tokens, source.passes) for source in loader.stats.sources] == expected


def test_a_blend_finishes_a_pass_before_it_repeats_a_sample(sources):
    loader = PackedLoader(make_config(sources(a=1, b=1), data={"epoch_tokens": 5000}))
    seen = Counter(key for _ in range(5) for key in keys_of(loader))
    assert {count for key, count in seen.items() if key[0] == "a"} == {1}
    assert {seen[f"b{number}"] for number in range(900)} == {3, 4}


def test_an_epoch_defaults_to_the_sum_of_the_sources_and_a_tiny_weight_is_not_zero(sources):
    loader = PackedLoader(make_config(sources(a=1, b=1e-3)))
    epochs = [tokens_by_source(loader) for _ in range(4)]
    size = sum(random_lengths(600, 60)) + sum(random_lengths(900, 8))
    assert all(abs(tokens.total() - size) < 64 for tokens in epochs)
    assert 0 < sum(tokens["b"] for tokens in epochs) < 4 * size / 1000 + 64


def test_sources_without_weights_give_each_sample_once(tmp_path, sources):
    keys = keys_of(PackedLoader(make_config([tmp_path / "a", tmp_path / "c"])))
    assert len(set(keys)) == len(keys) == 602


def test_sources_with_different_tokenizers_are_refused(tmp_path):
    for name in "ab":
        write_dataset(
            tmp_path / name, [make_samples([3])], tokenizer=TokenizerInfo(f"model-{name}", name * 8, 300)
        )
    with pytest.raises(ConfigError, match=r"different tokenizers.*model-a.*model-b"):
        PackedLoader(make_config([tmp_path / "a", tmp_path / "b"]))


# The digests of the packs, and of the state after them. They must be the same on every machine. If a change
# moves them, `tests/stored` shows whether saved states still resume.
GOLDEN = {
    "tight": ("e192004ec45b6e20", "6f078daae7d9e2df"),
    "best_fit_decreasing": ("422088b72873b5f8", "ad86b526824a3782"),
    "first_fit_decreasing": ("f5905f5cd9f7e292", "8a694d0d45e335aa"),
    "first_fit_shuffle": ("af54d4d06984e880", "9f3dd8d093cfa2ac"),
    "modified_first_fit_decreasing": ("f5905f5cd9f7e292", "f2323fcfe55de9c5"),
    "greedy_knapsack": ("c6d3a8d2323a94b0", "d8cbcd6a01a0d89b"),
    "balanced_greedy_knapsack": ("c3030487199b8ab4", "3750a6b423c64b22"),
    "concatenative": ("1f1341abee954ec0", "5d6c74e3bc83d24d"),
    "defaults": ("00927b77a7ea5af5", "7d3a25cca9414476"),
    "blend": ("11e6c9eedea797bd", "769f3fd1073b463d"),
}


def digest_of(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def golden_digests(folder, name):
    lengths = (1 + np.arange(1500) ** 2 * 7919 % 90).tolist()
    for source, own in enumerate((lengths[:1200], lengths[1200:])):
        samples = [{"__key__": f"{source}-{n}", "input_ids": [n] * length} for n, length in enumerate(own)]
        write_dataset(folder / str(source), [samples[at : at + 290] for at in range(0, len(samples), 290)])
    packing = {"packing_buffer_size": 24, "max_sequences_per_bin": 5, "make_sequence_length_divisible_by": 2}
    data = {"seed": 7, "max_samples_per_sequence": 4, "open_shards": 3}
    config = make_config(
        folder / "0", 128, data=data, packing=packing | {"algorithm": name}, loader={"batch_size": 16}
    )
    if name == "defaults":
        config = make_config(folder / "0", 128)
    elif name == "blend":
        config = make_config(
            [{"path": folder / "0", "weight": 0.3}, {"path": folder / "1", "weight": 0.7}],
            64,
            data={"lanes": 3, "epoch_tokens": 6_000_000},
            packing={"overlong": "split"},
            loader={"batch_size": 64},
        )
    loader = PackedLoader(config)
    packs = [pack_keys(batch) for _ in range(2) for batch in itertools.islice(loader, 600)]
    return digest_of(packs), digest_of(without_course(loader.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("name", GOLDEN)
def test_the_packs_and_the_state_are_pinned(tmp_path, name):
    packs, state = golden_digests(tmp_path, name)
    assert packs == GOLDEN[name][0], "the order or the packs have changed"
    assert state == GOLDEN[name][1], "the packs are the same, but the state has changed"
