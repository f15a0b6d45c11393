import pickle
from importlib.metadata import version

import numpy as np
import pytest
import torch
from tensordict import MetaData, NonTensorData, TensorDict, lazy_stack, tensorclass
from torch.overrides import TorchFunctionMode

from streampack import partition_tensor_dict
from streampack.batch.tensors import constructors, partition
from streampack.errors import InputError, PackingError
from streampack.packing.bins import Bins
from tests.batch.micro.support import as_rows, every_kind, jagged

LENGTHS = [4, 0, 7, 1, 3]


class HostReads(TorchFunctionMode):
    """Records each call that brings a tensor's contents into Python."""

    NAMES = frozenset(
        {"tolist", "item", "numpy", "cpu", "__array__", "__int__", "__index__", "__bool__", "unbind"}
    )

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.NAMES:
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def assert_like_lists(batch, partitions):
    rows, parts = as_rows(batch), partition_tensor_dict(batch, partitions)
    assert [as_rows(part) for part in parts] == [[rows[row] for row in chosen] for chosen in partitions]
    assert all(list(part.keys()) == list(batch.keys()) for part in parts)
    return parts


@pytest.mark.parametrize(
    "partitions",
    [
        [[3, 0], [1], [4, 2]],
        [[], [2, 2, -1], []],
        [
            torch.tensor([4, -5], dtype=torch.int32),
            [1, 2],
            np.array([3], np.uint8),
            range(2),
            torch.tensor([]),
        ],
        Bins.from_lists([[1, 4], [], [0]]),
        [[0, 1, 2, 3, 4]],
        [[4, 1, 2]],
        [torch.tensor([2, -1, 0])],
        [[1]],
        [[]],
        [],
    ],
)
def test_every_kind_of_field_is_cut_as_lists_would_be(partitions):
    assert_like_lists(every_kind(LENGTHS), partitions)


@pytest.mark.parametrize("lengths", [[10, 20], [4, 4], [1], [3, 3], [2, 2]])
def test_chunks_slices_and_selections_of_look_alike_shapes(lengths):
    rows = list(range(len(lengths)))
    for partitions in ([[row] for row in rows], [rows[1:]], [rows[::-1]], [rows, rows]):
        assert_like_lists(every_kind(lengths), partitions)


def test_random_partitions():
    random = np.random.default_rng(0)
    for _ in range(15):
        lengths = random.integers(6, size=random.integers(1, 8)).tolist()
        partitions = [
            random.integers(len(lengths), size=random.integers(5)) for _ in range(random.integers(1, 4))
        ]
        assert_like_lists(every_kind(lengths), partitions)


@pytest.mark.parametrize("lengths", [[5, 7], [5, 5], [3, 3]])
def test_the_ragged_dimension_survives_transport(lengths):
    batch = TensorDict(position_ids=jagged(lengths, before=[3]), batch_size=[2])
    (part, _) = assert_like_lists(pickle.loads(pickle.dumps(batch.consolidate())), [[1, 0], [0]])
    (from_worker,) = torch.utils.data.DataLoader(
        [part], batch_size=None, num_workers=1, collate_fn=lambda part: part
    )
    for copy in (part.consolidate(), pickle.loads(pickle.dumps(part)), from_worker):
        assert isinstance(copy["position_ids"].shape[2], torch.SymInt)
        assert as_rows(copy) == as_rows(batch)[::-1]


@pytest.mark.parametrize("partitions", [[[2, 0], [], [0]], [[2, 0, 0]]])
@pytest.mark.parametrize("ragged_dim", [1, 2])
def test_gradients_reach_the_source(partitions, ragged_dim):
    values, dense = torch.ones(6, 6, requires_grad=True), torch.ones(3, requires_grad=True)
    field = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 3, 6]), jagged_dim=ragged_dim)
    parts = partition_tensor_dict(TensorDict(field=field, dense=dense, batch_size=[3]), partitions)
    sum(part["field"].values().sum() + part["dense"].sum() for part in parts).backward()
    assert values.grad.select(2 - ragged_dim, 0).tolist() == [2, 0, 0, 1, 1, 1]
    assert dense.grad.tolist() == [2, 0, 1]


def test_spans_are_computed_once_for_all_fields_that_lie_alike(monkeypatch):
    calls, original = [], partition._list_positions
    monkeypatch.setattr(partition, "_list_positions", lambda *arrays: calls.append(original(*arrays)))
    first, _, _ = partition_tensor_dict(every_kind(LENGTHS), [[0, 2], [1], [3, 4]])
    assert len(calls) == 3  # the sample's tokens, the responses, and the rows with holes
    assert first["input_ids"].offsets() is first["position_ids"].offsets()
    assert (first["input_ids"] + first["inner", "z"]).values().tolist() == [2 * n for n in range(11)]


@pytest.mark.parametrize("partitions", [[[0, 3]], [[0, 3], [2]]])
def test_a_part_pads_to_its_own_longest_row(partitions):
    part = partition_tensor_dict(every_kind(LENGTHS), partitions)[0]
    assert part["input_ids"].to_padded_tensor(-1).tolist() == [[0, 1, 2, 3], [11, -1, -1, -1]]


def test_dense_fields_are_cut_on_a_device_that_cannot_be_read():
    batch = TensorDict(a=torch.zeros(5, 3), inner={"b": torch.zeros(5)}, batch_size=[5], device="meta")
    batch["note"] = NonTensorData("x", batch_size=[5])
    parts = partition_tensor_dict(batch, [torch.tensor([4, 0], device="meta"), [1], torch.tensor([2, 3, 3])])
    assert [(part["a"].shape, part["inner", "b"].is_meta) for part in parts] == [
        ((n, 3), True) for n in (2, 1, 3)
    ]


def test_dense_only_and_single_partition_calls_convert_nothing():
    batch = every_kind(LENGTHS).exclude("uid")
    dense, index = batch.select("scores", "temperature"), torch.tensor([3, 0])
    partition_tensor_dict(batch, [index])  # the constructors test themselves on first use
    with HostReads() as reads:
        partition_tensor_dict(dense, [index, [1], index])
        partition_tensor_dict(batch, [index])
        partition_tensor_dict(batch, [[3, 0]])
        assert reads.calls == []
        partition_tensor_dict(batch, [index, index])
        assert "numpy" in reads.calls


@tensorclass
class Extras:
    tokens: torch.Tensor
    label: str


def test_other_containers_and_dimensions_are_kept():
    batch = TensorDict(
        grid=torch.arange(6).view(3, 2), batch_size=[3, 2], names=["row", "turn"], device="cpu"
    )
    part, empty = partition_tensor_dict(batch, [[2, 0], []])
    assert (part.batch_size, empty.batch_size, part.names) == ((2, 2), (0, 2), ["row", "turn"])
    assert (part["grid"].tolist(), part.device) == ([[4, 5], [0, 1]], batch.device)

    batch = TensorDict(batch_size=[3])
    batch["meta"] = MetaData("run", batch_size=[3])
    batch["extras"] = Extras(jagged([1, 2, 3]), "name", batch_size=[3])
    batch["lazy"] = lazy_stack([TensorDict(n=torch.tensor(n)) for n in range(3)])
    part, _ = partition_tensor_dict(batch, [[2, 0], []])
    assert isinstance(part.get("meta"), MetaData)
    assert (part["meta"], part["extras"].label, part["lazy", "n"].tolist()) == ("run", "name", [2, 0])
    assert part["extras"].tokens.values().tolist() == [3, 4, 5, 0]


def test_the_quick_constructors_work_with_the_installed_libraries():
    assert constructors._quick_jagged_works()
    assert constructors._quick_tensor_dict_works()


def test_the_public_constructors_take_over_when_the_quick_ones_break(monkeypatch):
    for name in ("_quick_jagged", "_quick_tensor_dict"):
        monkeypatch.setattr(constructors, name, None)
        monkeypatch.setattr(constructors, f"{name}_works", getattr(constructors, f"{name}_works").__wrapped__)
    # The public constructor of tensordict 0.14 takes no empty stack. Its quick one works.
    empty = [] if version("tensordict").startswith("0.14.") else [[]]
    assert_like_lists(every_kind(LENGTHS), [[3, 0], *empty, [4, 2, 1]])


@pytest.mark.parametrize(
    ("partitions", "message"),
    [
        ([[0], [5]], "row 5, but the batch has only 5 rows"),
        ([torch.tensor([-6])], "row -6"),
        ([0, 1], "Partition 0 must be a flat list"),
        ([[0], [0.5]], "Partition 1 must be"),
        ([torch.ones(5, dtype=torch.bool)], "torch.bool"),
    ],
)
def test_wrong_partitions_are_named(partitions, message):
    with pytest.raises(PackingError, match=message):
        partition_tensor_dict(every_kind(LENGTHS), partitions)


def test_wrong_batches_are_named():
    with pytest.raises(InputError, match="must be a TensorDict"):
        partition_tensor_dict({"a": torch.zeros(2)}, [[0]])
    with pytest.raises(InputError, match="no batch dimension"):
        partition_tensor_dict(TensorDict(a=torch.zeros(2)), [[0]])
    broken = torch.nested.nested_tensor_from_jagged(torch.zeros(3), torch.tensor([0, 2, 9]))
    with pytest.raises(InputError, match=r"jagged field 'inner\.a' do not fit the 3 values"):
        partition_tensor_dict(TensorDict(inner={"a": broken}, batch_size=[2]), [[0], [1]])
