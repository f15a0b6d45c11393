"""An evaluation question has leaked into the training data. Find it, see which steps had it, and exclude it.

python examples/find_leak.py --out runs/leak
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import streampack

QUESTION = "A ferry leaves Oban at noon with 212 passengers. How many seats stay empty if it has 350?"
WORDS = ["tide", "harbour", "rope", "gull", "anchor", "mast", "wind", "keel", "deck", "chart", "buoy", "sail"]


def write_files(out):
    rng = random.Random(0)
    questions = [" ".join(rng.choices(WORDS, k=rng.randint(5, 20))) + "?" for _ in range(200)]
    questions[137] = f"Help me, please. {QUESTION.lower()}"
    chats = (
        [{"role": "user", "content": each}, {"role": "assistant", "content": "138."}] for each in questions
    )
    (out / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    (out / "eval.jsonl").write_text(json.dumps({"question": QUESTION, "answer": "138"}) + "\n")


def config_of(out, width, batch_size, exclude=()):
    return {
        "prepare": {"tokenizer": "bytes"},
        "data": {"sources": out / "chats.jsonl", "exclude": exclude},
        "packing": {"max_input_seq_length": width},
        "loader": {"batch_size": batch_size, "endless": True},
        "storage": {"course_dir": str(out / "course")},
    }


def train(config, state, steps):
    """Go on from the saved state, and say when the question comes. A model would take the batches here."""
    with streampack.PackedLoader(config) as loader:
        if state.exists():
            loader.load_state_dict(json.loads(state.read_text()), allow_changes=True)
        for batch in itertools.islice(loader, steps):
            if b"ferry leaves oban" in bytes(token % 256 for token in batch.input_ids.flatten().tolist()):
                print(f"the loop met it in step {loader.next_step - 1}")
        state.write_text(json.dumps(loader.state_dict()))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the data and the state")
    out = parser.parse_args(argv).out
    out.mkdir(parents=True, exist_ok=True)
    write_files(out)
    state, leaked = out / "state.json", out / "leaked.txt"
    train(config_of(out, 256, 4), state, 25)
    train(changed := config_of(out, 512, 3), state, 20)

    # As a command: streampack find CONFIG --against eval.jsonl --state state.json --out leaked.txt
    findings = streampack.find(changed, against=out / "eval.jsonl", state=state, out=leaked)
    print(findings)

    print("From here on it is excluded.")
    train(config_of(out, 512, 3, [str(leaked)]), state, 40)
    return findings


if __name__ == "__main__":
    main()
