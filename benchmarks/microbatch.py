"""Cutting a TensorDict into micro-batches, beside the `unbind` methods that verl uses."""

import heapq
from itertools import accumulate

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from benchmarks.timing import race, standard_lengths, table
from streampack import partition_tensor_dict, rearrange_micro_batches
from streampack.packing.karmarkar_karp import balanced_partitions

JAGGED_FIELDS = {
    "input_ids": torch.int64,
    "position_ids": torch.int64,
    "loss_mask": torch.int64,
    "old_log_probs": torch.float32,
    "ref_log_probs": torch.float32,
    "advantages": torch.float32,
}


def jagged_batch(lengths):
    """Each field has an offsets tensor of its own, as when it is built from a list of rows."""
    fields = {
        name: torch.nested.as_nested_tensor(
            [(torch.rand(length) * 1000).to(dtype) for length in lengths], layout=torch.jagged
        )
        for name, dtype in JAGGED_FIELDS.items()
    }
    return TensorDict(fields, batch_size=[len(lengths)])


def mask_of(lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def from_rows(rows):
    offsets = torch.tensor([0, *accumulate(row.shape[0] for row in rows)])
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows), offsets)


def select(batch, rows, unbound):
    index, fields = torch.tensor(rows), {}
    for name, field in batch.items():
        if isinstance(field, NonTensorData):
            fields[name] = NonTensorData(field.data, batch_size=[len(rows)])
        elif isinstance(field, NonTensorStack):
            fields[name] = field[rows]
        elif field.is_nested:
            every_row = unbound.get(name) or field.unbind()
            fields[name] = from_rows([every_row[row] for row in rows])
        else:
            fields[name] = field.index_select(0, index)
    return TensorDict(fields, batch_size=[len(rows)])


def partition_by_cached_unbind(batch, partitions):
    unbound = {name: field.unbind() for name, field in batch.items()}
    return [select(batch, rows, unbound) for rows in partitions]


def differencing_in_python(values, count):
    """A set is (sum, size, indices); its numbers are negated, so that the heaviest sorts first."""
    heap = [
        (-value, [(-value, -1, [-index])] + [(0, 0, [])] * (count - 1)) for index, value in enumerate(values)
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, first), (_, second) = heapq.heappop(heap), heapq.heappop(heap)
        sets = sorted(
            (a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in zip(first, second[::-1], strict=True)
        )
        heapq.heappush(heap, (sets[0][0] - sets[-1][0], sets))
    return [sorted(-index for index in indices) for _, _, indices in heap[0][1]]


def rearrange_by_unbind(batch, max_token_len):
    ids = batch["input_ids"]
    lengths = (ids.offsets().diff() if ids.is_nested else batch["attention_mask"].sum(dim=1)).tolist()
    workloads = [24576 * length + length**2 for length in lengths]
    partitions = differencing_in_python(workloads, -(-sum(lengths) // max_token_len))
    partitions.sort(key=lambda rows: (sum(workloads[row] for row in rows), rows[0]), reverse=True)
    partitions = partitions[::2][::-1] + partitions[1::2]
    return [select(batch, rows, {}) for rows in partitions], partitions


def contents(field):
    if not isinstance(field, torch.Tensor):
        return field.tolist()
    return (field.values().tolist(), field.offsets().tolist()) if field.is_nested else field.numpy().tobytes()


def check_equal(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert list(one.keys()) == list(other.keys())
        assert all(contents(field) == contents(other.get(name)) for name, field in one.items())


def compare(label, ours, theirs, rounds):
    seconds = race({"ours": ours, "peer": theirs}, rounds)
    times = [f"{1000 * seconds[name]:.2f}" for name in ("ours", "peer")]
    return [label, *times, f"{seconds['peer'] / seconds['ours']:.1f}x"]


def partition_row(rows, parts):
    lengths = standard_lengths(rows)
    batch, partitions = jagged_batch(lengths.tolist()), balanced_partitions(lengths, parts).tolist()
    check_equal(partition_tensor_dict(batch, partitions), partition_by_cached_unbind(batch, partitions))
    return compare(
        f"{rows} rows in {parts} parts",
        lambda: partition_tensor_dict(batch, partitions),
        lambda: partition_by_cached_unbind(batch, partitions),
        rounds=31,
    )


def rearrange_row(label, batch, limit):
    (ours, our_rows), (theirs, their_rows) = (
        cut(batch, limit) for cut in (rearrange_micro_batches, rearrange_by_unbind)
    )
    assert our_rows == their_rows
    check_equal(ours, theirs)
    return compare(
        f"{label}, {len(batch)} rows in {len(ours)} parts",
        lambda: rearrange_micro_batches(batch, limit),
        lambda: rearrange_by_unbind(batch, limit),
        rounds=15,
    )


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    header = ["work", "Streampack (ms)", "peer (ms)", "ratio"]
    rows = [partition_row(*case) for case in ((128, 9), (256, 17), (512, 17))]
    table("partition_tensor_dict, 6 jagged fields, against one cached unbind per field", header, rows)

    lengths = standard_lengths(512).tolist()
    limit = int(np.ceil(sum(lengths) / 16.3))  # 17 parts, with room to spare: the peer ignores the limit
    mixed, mask = jagged_batch(lengths), mask_of(lengths)
    mixed["attention_mask"] = mask
    mixed["uid"] = NonTensorStack(*[NonTensorData(f"sample {row}") for row in range(len(lengths))])
    mixed["temperature"] = NonTensorData(1.0, batch_size=[len(lengths)])
    dense = TensorDict(
        input_ids=torch.randint(1000, mask.shape), attention_mask=mask, batch_size=[len(lengths)]
    )
    rows = [
        rearrange_row("jagged, mask and non-tensor", mixed, limit),
        rearrange_row("dense only", dense, limit),
    ]
    table("rearrange_micro_batches against an unbind per field and part, with KK in Python", header, rows)


if __name__ == "__main__":
    main()
