"""Run every benchmark, or the named ones, each in a fresh process: python -m benchmarks [NAME]..."""

import subprocess
import sys

NAMES = ["loader", "scale", "storage", "writing", "packing", "fill", "microbatch", "pack_dataset", "service"]
NAMES += ["mixing", "pretraining", "training", "groups", "grpo", "models", "pictures", "sizes", "first_use"]
NAMES += ["nodes", "loss", "raw_text", "even_steps", "cluster", "token_files", "video"]
NAMES += ["find"]

if __name__ == "__main__":
    failed = [
        name
        for name in sys.argv[1:] or NAMES
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])
    ]
    sys.exit(f"These benchmarks failed: {', '.join(failed)}" if failed else 0)
