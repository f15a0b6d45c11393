import json
import os
import subprocess
import sys

from streampack import PackedLoader
from tests.servers import s3_bucket
from tests.support import make_config, run_epoch


def test_the_command_writes_to_s3_and_a_trainer_without_credentials_gets_those_batches(tmp_path, start):
    bucket, options = s3_bucket()
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"text": f"Document {number}"}) + "\n" for number in range(300)))
    environment = os.environ | {"FSSPEC_S3": json.dumps(options)}
    for out in (f"{bucket}/data", tmp_path / "local"):
        flags = ["--out", out, "--tokenizer", "bytes", "--max-shard-samples", "100", "--processes", "1"]
        subprocess.run(
            [sys.executable, "-m", "streampack", "write", source, *flags], env=environment, check=True
        )
    worker = start(make_config(f"{bucket}/data", storage={"options": options})).ready()
    with PackedLoader(make_config([], service={"urls": worker.url})) as remote:
        assert run_epoch(remote) == run_epoch(PackedLoader(make_config(tmp_path / "local")))
    assert options["secret"] not in worker.log
