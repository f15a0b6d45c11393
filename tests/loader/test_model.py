"""A model's form changes micro-batches, and nothing else."""

import pickle

import pytest
import torch

from streampack import MicroBatchSpec, PackedLoader, load_config
from streampack.errors import ConfigError, InputError
from tests.formats.tokens.writers import write_megatron
from tests.models import toys
from tests.plan.support import without_course
from tests.service.workers import remote
from tests.support import assert_delivers, make_config, random_lengths, snapshot, write_lengths

pytestmark = pytest.mark.filterwarnings("ignore:This model has no loss")


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "workers"), [(48, 0), (None, 0), (48, 1)])
def test_padding_counts_in_the_cap_and_all_ranks_have_equal_counts(tmp_path, cap, workers):
    samples = write_lengths(tmp_path, random_lengths(90, longest=40))
    config = make_config(
        tmp_path,
        packing={"make_sequence_length_divisible_by": 4},
        loader={"batch_size": 2, "num_workers": workers},
        mb_spec={"max_tokens_per_mb": cap},
    )
    micros = []
    for rank in range(3):
        with PackedLoader(config, rank=rank, world_size=3, model=toys.Convolution()) as loader:
            plain, own = (
                PackedLoader(load_config(config, ["loader.num_workers=0"]), rank=rank, world_size=3),
                [],
            )
            for batch, same in zip(loader, plain, strict=True):
                assert snapshot(batch)[:2] == snapshot(same)[:2]
                assert without_course(loader.state_dict()) == without_course(plain.state_dict())
                own.append(batch.micro_batches())
                assert len(own[-1]) == batch.micro_batch_count
            micros.append(own)
    assert len({tuple(map(len, own)) for own in micros}) == 1
    flat = [micro for own in micros for step in own for micro in step]
    assert_delivers(flat, samples)
    assert max(len(micro.keys) for micro in flat) > 2
    for micro in flat:
        assert micro.input_ids.numel() <= (cap or 128) and len(micro.input_ids) == max(len(micro.keys), 1)


def test_padded_rows_hold_each_samples_fields_and_a_mask(blend_config):
    class Masked(toys.Convolution):
        def forward(self, input_ids, attention_mask=None, labels=None):
            return self.logits(input_ids)

    batch = next(iter(PackedLoader(blend_config, model=Masked())))
    for part in [batch, *batch.micro_batches(MicroBatchSpec(128))]:
        inputs = part.model_inputs(["advantage", "reward"])
        real = inputs["attention_mask"].bool()
        assert set(inputs) == {"input_ids", "attention_mask", "labels", "advantage", "reward"}
        assert torch.equal(inputs["input_ids"][real], part.samples()["input_ids"].values())
        assert (inputs["input_ids"][~real] == 255).all() and (inputs["labels"][~real] == -100).all()
        torch.testing.assert_close(inputs["advantage"], (inputs["input_ids"] / 7).where(real, 0))
        assert inputs["reward"].tolist() == [int(key[1:]) / 4 for key in part.keys]
        assert torch.equal(part.by_sample(inputs["advantage"]).values(), part.samples()["advantage"].values())


def test_a_model_may_be_set_in_the_middle_of_an_epoch(plain_config):
    loader, plain = PackedLoader(plain_config), PackedLoader(plain_config)
    first = next(iter(loader))
    loader.set_model(toys.Convolution())
    rest = list(pickle.loads(pickle.dumps(loader)))
    assert [batch.keys for batch in [first, *rest]] == [batch.keys for batch in plain]
    assert rest[0].input_form.is_padded and not first.input_form.is_padded


def test_data_workers_count_padding_and_say_what_the_data_demands(blend_config, blend_workers):
    config = blend_config | {"mb_spec": {"max_tokens_per_mb": 100}}
    place = {"rank": 1, "world_size": 2}
    with PackedLoader(remote(config, *blend_workers), model=toys.Convolution(), **place) as loader:
        actual = [snapshot(batch) for batch in pickle.loads(pickle.dumps(loader))]
        assert actual == [
            snapshot(batch) for batch in PackedLoader(config, model=toys.Convolution(), **place)
        ]
        assert actual != [snapshot(batch) for batch in PackedLoader(config, **place)]
        small = toys.Convolution()
        small.embed = torch.nn.Embedding(100, 16)
        with pytest.raises(ConfigError, match="The data has the token id 249"):
            loader.set_model(small)


@pytest.mark.parametrize("packing", [{}, {"algorithm": "wrapped", "document_masking": False}])
def test_ids_that_no_source_vouches_for_are_compared_with_the_model_as_they_are_read(tmp_path, packing):
    model = toys.Convolution()
    size = model.embed.num_embeddings
    fits = write_megatron(tmp_path, [[5, 6], [7, size - 1, 8]], name="fits")
    (batch,) = PackedLoader(make_config([fits], packing=packing), model=model)
    assert batch.input_ids.max() == size - 1
    beyond = write_megatron(tmp_path, [[5, 6], [size, 8], [9, 9]], name="beyond")
    with pytest.raises(InputError, match=rf"Sample 'beyond\W0*1' has the token id {size:,}, but the model"):
        list(PackedLoader(make_config([beyond], packing=packing), model=model))
