"""A loader of text without a model loads nothing that only models or pictures need."""

import json
import subprocess
import sys

import pytest

from tests.support import make_config, write_lengths

PROGRAM = """
import json, sys
from streampack import PackedDataset, PackedLoader, pack_batch, pack_stream

for batch in PackedLoader(json.loads(sys.argv[1])):
    print([len(micro.model_inputs()["input_ids"]) for micro in batch.micro_batches()])
print(sorted({"torch._dynamo", "transformers", "PIL"} & sys.modules.keys()))
"""


@pytest.mark.slow
def test_iterating_loads_no_compiler_transformers_or_pillow(tmp_path):
    write_lengths(tmp_path, [5, 6])
    command = [sys.executable, "-c", PROGRAM, json.dumps(make_config(tmp_path))]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "[1]\n[]\n"
