import json

import pytest
import torch

from streampack import PackedLoader
from tests.support import make_config


@pytest.mark.slow
def test_a_trainer_with_max_steps_trains_and_resumes_on_a_lazy_source(make_trainer, tmp_path):
    lines = (json.dumps({"input_ids": list(range(at, 2 * at + 5))}) for at in range(20))
    (path := tmp_path / "ids.jsonl").write_text("\n".join(lines))

    def trainer(**settings):
        loader = PackedLoader(make_config(path, prepare={"lazy": True}, loader={"batch_size": 2}))
        return make_trainer(options={"train_dataset": loader}, **settings)

    with pytest.raises(ValueError, match="max_steps"):
        trainer().train()
    whole, resumed = trainer(max_steps=4, save_strategy="steps", save_steps=2), trainer(max_steps=4)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert whole.state.global_step == 4 and whole.train_dataset.epoch > 0
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
