"""Print what a data worker needs: the dependencies and the named extras, less those that only train."""

import re
import sys
import tomllib
from pathlib import Path

TRAINING_ONLY = {"torch", "tensordict", "webdataset"}

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]
for line in project["dependencies"] + extras:
    if re.split(r"[^\w.-]", line)[0] not in TRAINING_ONLY:
        print(line)
