"""Print what a data worker needs: the dependencies and the named extras, less those that only train."""

import re
import sys
import tomllib
from pathlib import Path

TRAINING_ONLY = {"torch", "tensordict", "webdataset"}

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]


def needs_of(extras):
    """An extra may name others as `streampack[...]`, which pip would look for in the index."""
    for line in (line for name in extras for line in project["optional-dependencies"][name]):
        own = re.fullmatch(r"streampack\[(.*)\]", line)
        yield from needs_of(own[1].split(",")) if own else [line]


for line in [*project["dependencies"], *needs_of(sys.argv[1:])]:
    if re.split(r"[^\w.-]", line)[0] not in TRAINING_ONLY:
        print(line)
