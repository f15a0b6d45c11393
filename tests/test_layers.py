"""Imports point one way, the light entry points stay light, and the public names are those of the docs."""

import ast
import graphlib
import re
import subprocess
import sys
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
LAYERS = ["errors", *reversed(re.findall(r"^\| `(\w+)/` \|", ARCHITECTURE, re.MULTILINE)), "__main__"]
WITHOUT_TORCH = [
    *LAYERS[: LAYERS.index("plan") + 1],
    "batch.micro",
    "loader.feed",
    "loader.client",
    "service",
    "report",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_modules(path):
    """The package's own modules that a file imports anywhere: in functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"


# The package's own file imports nothing until a name is asked for.
IMPORTS = {name: set(imported_modules(path)) - {"streampack"} for name, path in MODULES.items()}
del IMPORTS["streampack"]


def test_imports_point_down():
    upward = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if LAYERS.index(imported.split(".")[1]) > LAYERS.index(module.split(".")[1])
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_only_the_package_of_media_knows_its_kinds():
    outside = {
        module: imports for module, imports in IMPORTS.items() if not module.startswith("streampack.media.")
    }
    seam = {name for imports in outside.values() for name in imports if name.startswith("streampack.media.")}
    assert seam == {f"streampack.media.{name}" for name in ("kind", "kinds", "processed", "processor")}


def test_the_planner_reaches_nothing_that_opens_or_writes_data():
    reached = {module for module in IMPORTS if module.startswith("streampack.plan.")}
    while more := {name for module in reached for name in IMPORTS[module]} - reached:
        reached |= more
    assert "streampack.catalog.opening" in MODULES and "streampack.catalog.catalog" in reached
    forbidden = ("streampack.write.", "streampack.records.", "streampack.catalog.opening")
    assert [module for module in reached if module.startswith(forbidden)] == []


@pytest.mark.slow
def test_no_module_of_the_packages_that_serve_loads_torch():
    packages = tuple(f"streampack.{package}." for package in WITHOUT_TORCH)
    modules = [name for name in MODULES if name.startswith(packages)]
    assert {"streampack.service.routes", "streampack.loader.feed.fetch"} < set(modules)
    code = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_tests_mirror_the_packages():
    def packages(root):
        return {str(path.parent.relative_to(root)) for path in root.rglob("__init__.py")}

    assert packages(ROOT / "tests") - {"cuda", "examples", "stored"} == packages(PACKAGE)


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
