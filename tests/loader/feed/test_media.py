"""Pictures together with groups, transforms and filler."""

import pytest
from PIL import Image

from streampack import PackedLoader, ShardWriter
from streampack.errors import InputError
from tests.media.pictures.models import token_id, write_samples
from tests.support import make_config


def test_a_group_is_skipped_whole_if_one_answer_has_a_stray_placeholder(tmp_path):
    write_samples(tmp_path / "pictures", "llava", [0])
    with ShardWriter(tmp_path / "pairs") as writer:
        for key, last in {"good": 8, "bad": token_id("<image>")}.items():
            writer.write({"__key__": key, "sequences": [{"input_ids": [5, 6, end]} for end in (7, last)]})
    sources = [str(tmp_path / name) for name in ("pictures", "pairs")]
    loader = PackedLoader(make_config(sources, loader={"on_error": "skip"}))
    with pytest.warns(UserWarning, match="Sample 'bad'.*placeholder") as warned:
        (batch,) = loader
    assert sorted(batch.keys) == ["0", "good", "good"] and len(warned) == 1


def test_a_transform_may_not_move_tiles_to_other_rows_and_columns(tmp_path):
    """The picture has one row of two tiles, and the tokens before each tile say so."""
    config = make_config(write_samples(tmp_path, "idefics3", [6]))

    def load(change):
        return PackedLoader(
            config, transform=lambda given: given | {"pictures": [change(*given["pictures"])]}
        ).peek()

    assert load(lambda image: image.reduce(2)).num_pictures == 1
    with pytest.raises(InputError, match=r"is 12 by 40.*other tokens.*keep its size"):
        load(lambda image: image.transpose(Image.Transpose.ROTATE_90))


def test_a_rank_with_only_filler_does_not_miss_a_field_that_a_transform_adds(tmp_path):
    config = make_config(write_samples(tmp_path, "llava", [0]))
    (real,), (filler,) = (
        PackedLoader(config, rank=rank, world_size=2, transform=lambda given: given | {"weight": 2.0})
        for rank in range(2)
    )
    assert real.model_inputs(["weight"])["weight"].tolist() == [2]
    assert not filler.keys and "weight" not in filler.model_inputs(["weight"])
