"""Runs the manual: each page's Python blocks, and the `streampack` commands of its shell blocks.

A block marked `<!-- file: NAME -->` is saved under that name first.
"""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers
import typer
from PIL import Image

import streampack.integrations
from streampack.cli.main import app, main
from streampack.records.shapes.adapters import CUSTOM_SHAPES
from tests.formats.tokens.writers import write_megatron

ROOT = Path(__file__).parents[1]
README, CHANGELOG = ROOT / "README.md", ROOT / "CHANGELOG.md"
PAGES = [README, CHANGELOG, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE = re.compile(r"^<!-- file: (\S+) -->\n```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)
HISTORY = re.compile(
    r"\bplans?[\s-]+[12]\b|plan_version|\b(both|either|two)\s+plan(ner)?s?\b"
    r"|\b(first|earlier|older|old|previous|last)\s+(release|planner)s?\b|\b0\.1\.0\b",
    re.IGNORECASE,
)
# Folders of the examples' data, and those in which Streampack keeps a user's files.
USERS_FOLDERS = {"DIR", ".staging", "corpus", "pictures", "runs"}


def blocks_of(page):
    """(language, code, first line) of each block that is not marked `<!-- not run: REASON -->`."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        before = text[: match.start()].splitlines()
        if not before[-1].startswith("<!-- not run: "):
            yield match[1], match[2], len(before) + 1


def run_command(arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 0, arguments


@pytest.fixture(scope="module")
def demo_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run_command(["demo", "--out", str(folder), "--steps", "0"])
    return folder


def steps_of(page):
    for language, code, line in blocks_of(page):
        if language == "python":
            yield compile("\n" * line + code, str(page), "exec")
        elif language == "sh":
            commands = (
                shlex.split(text, comments=True)
                for text in code.splitlines()
                if text.startswith("streampack ")
            )
            # `serve` never returns; the data worker's own tests start it. tests/test_wheel.py runs `demo`.
            yield from (
                command[1:] for command in commands if command[1:] != ["demo"] and command[1] != "serve"
            )


def use_tiny_models(page, monkeypatch):
    """Models that the page downloads keep their class and vocabulary, with a few random weights."""
    for name in set(re.findall(r"HuggingFaceTB/[\w-]+", "".join(code for _, code, _ in blocks_of(page)))):
        try:
            transformers.AutoConfig.from_pretrained(name)
        except OSError as error:
            pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")

    load = transformers.AutoModelForCausalLM.from_pretrained.__func__

    def make(cls, name, **options):
        if Path(name).is_dir():  # the page has saved it
            return load(cls, name, **options)
        config = transformers.AutoConfig.from_pretrained(name)
        for part in [getattr(config, key) for key in config.sub_configs] or [config]:
            part.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16})
            part.update({"num_attention_heads": 1, "num_key_value_heads": 1})
        return cls.from_config(config, **options)

    for cls in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        monkeypatch.setattr(cls, "from_pretrained", classmethod(make))


def write_inputs(page, folder):
    """The files that the page shows, and those that the pages take the reader to have."""
    for name, text in FILE.findall(page.read_text()):
        (folder / name).write_text(text)
    for name in ("web", "code"):
        documents = [range(1, 2 + 7 * number) for number in range(40)]
        write_megatron(folder / "corpus", documents, name=f"{name}_text_document")
    (folder / "pictures").mkdir()
    Image.new("RGB", (64, 48), "green").save(folder / "pictures/shelf.png")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, demo_shards, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copytree(demo_shards, tmp_path / "shards/demo")
    write_inputs(page, tmp_path)
    use_tiny_models(page, monkeypatch)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    with mock.patch.dict(CUSTOM_SHAPES):  # a shape that a page registers would apply to later tests
        for step in steps_of(page):
            run_command(step) if isinstance(step, list) else exec(step, namespace)
    namespace.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
    assert page == README or f"({page.relative_to(ROOT)})" in README.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_that_a_page_names_exists(page):
    """Python files and folders, as code or as the module of `python -m`, from the root or the package."""
    text = page.read_text()
    modules = [name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", text)]
    paths = re.findall(r"(?<=[`\s])([\w.]+/(?:[\w.-]+/)*(?:\w+\.py)?)(?=[`\s])", text)
    paths += re.findall(r"(?<=[`\s])((?:\.ci|configs|docker|docs|examples|tests)/[\w./-]*\w)", text)
    if page.name == "architecture.md":  # other pages name other programs' scripts too
        paths += re.findall(r"`(\w+\.py)`", text)

    def exists(path):
        return (ROOT / path).exists() or (ROOT / "streampack" / path).exists()

    missing = [path for path in paths if not exists(path) and path.split("/")[0] not in USERS_FOLDERS]
    assert missing + [name for name in modules if not exists(name) and not exists(f"{name}.py")] == []


@pytest.mark.parametrize(
    "path",
    [
        *(page for page in PAGES if page != CHANGELOG),
        *sorted(ROOT.glob("configs/*")),
        *sorted(ROOT.glob("docker/*.yaml")),
    ],
    ids=lambda path: path.name,
)
def test_only_the_changelog_speaks_of_two_plans_or_of_earlier_releases(path):
    assert [match[0] for match in HISTORY.finditer(path.read_text())] == []


def test_the_changelog_and_the_install_commands_name_this_version():
    assert re.findall(r"^## (.*)", CHANGELOG.read_text(), re.MULTILINE)[0] == streampack.__version__
    text = README.read_text() + (ROOT / "docker/kubernetes.yaml").read_text()
    assert set(re.findall(r"streampack-(?:worker:)?(\d[\d.]*\d)", text)) == {streampack.__version__}


def test_the_page_of_the_public_api_lists_every_export_and_command():
    page = (ROOT / "docs/api.md").read_text()
    names = [*streampack.__all__, *(f"streampack {name}" for name in typer.main.get_command(app).commands)]
    for module in (ROOT / "streampack/integrations").glob("*.py"):  # read, since some need a framework
        names += re.findall(r'"(\w+)"', "".join(re.findall(r"(?m)^__all__ = [^]]*", module.read_text())))
    assert "PackedTrainer" in names and [name for name in names if f"`{name}`" not in page] == []
