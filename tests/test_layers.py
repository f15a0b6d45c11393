"""Imports point one way, the light entry points stay light, and the public names are those of the docs."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest

import streampack
from streampack import Config

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md"))
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = ROOT / "streampack"
# From the bottom up, as docs/architecture.md lists them from the top down.
LAYERS = [
    "errors",
    "process",
    "jit",
    "config",
    *reversed(re.findall(r"^\| `(\w+)/` \|", ARCHITECTURE, re.MULTILINE)),
    "__main__",
]
WITHOUT_TORCH = [*LAYERS[: LAYERS.index("feed") + 1], "client", "service", "report"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("streampack."))


def test_imports_point_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
        assert set(imported_layers(path)) <= allowed, path


@pytest.mark.slow
def test_no_module_of_the_packages_that_serve_loads_torch():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] in WITHOUT_TORCH and path.parent.name != "tensors"
    ]
    assert {"streampack.service.routes", "streampack.loader.feed.fetch"} < set(modules)
    code = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_two_classes_have_one_name():
    names = Counter(
        node.name.lstrip("_")
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_the_tests_mirror_the_packages():
    def packages(root):
        return {str(path.parent.relative_to(root)) for path in root.rglob("__init__.py")}

    assert packages(ROOT / "tests") - {"examples", "stored"} == packages(PACKAGE)


def test_the_package_and_its_help_load_neither_torch_nor_numba():
    command = [sys.executable, "-X", "importtime", "-m", "streampack", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "streampack.cli.write" in loaded and not loaded & {"torch", "numba"}
    for name in re.findall(r"^  (\w+)  ", result.stdout.partition("Commands:")[2], re.MULTILINE) or [None]:
        assert f"streampack {name}" in MANUAL


def test_every_public_name_exists_and_is_in_the_manual():
    for name in streampack.__all__:
        assert getattr(streampack, name).__name__ == name
        assert re.search(rf"\b{name}\b", MANUAL), name


def test_every_config_key_is_in_the_manual():
    for section in Config.model_fields.values():
        kind, *_ = get_args(section.annotation) or [section.annotation]
        for key in kind.model_fields:
            assert f"| `{key}` |" in MANUAL, key
