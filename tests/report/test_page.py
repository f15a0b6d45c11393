import json
import re
import shutil

import pytest

from streampack import PackedLoader, ShardWriter
from streampack.cli.main import main
from tests.plan.support import config_of
from tests.report.support import run_on
from tests.support import make_config, pack_keys

QUESTION = '</pre><script>document.title = "run"</script><img src=x onerror="alert(1)"> &amp; \x1b[31m\u202e'
ANSWER = "</mark><b>bold</b><!--"
FOLDER = 'a<i onclick="x">\'b'
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", *QUIET])


def visit(browser, path, *arguments):
    """The page that `inspect` writes, and what it requested or logged."""
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", *map(str, arguments), "--html", str(path)])
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    return page, events


def each(page, selector, expression):
    return page.eval_on_selector_all(selector, f"nodes => nodes.map(node => {expression})")


@pytest.mark.slow
def test_markup_in_samples_keys_and_names_stays_text(browser, tmp_path):
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    for name in (FOLDER, "plain"):
        with ShardWriter(tmp_path / name, "bytes") as writer:
            writer.write({"__key__": "<u>key", "messages": turns})
    target, path = tmp_path / f"{{{FOLDER},plain}}", tmp_path / "report.html"
    page, events = visit(browser, path, target, "--width", 512, "--step", 0, "--show", 1)
    spelt = QUESTION.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert page.inner_text("pre") == f"<|user|>{spelt}<|end|><|assistant|>{ANSWER}<|end|>"
    assert each(page, "mark", "node.textContent") == [f"{ANSWER}<|end|>"]
    assert page.title() == f"Streampack: {target}" and page.inner_text("h1") == str(target)
    assert page.inner_text("h3").startswith("<u>key") and "<u>key" in each(page, "td", "node.textContent")
    assert any(f"{FOLDER}/shard-000000.tar" in name for name in each(page, ".legend li", "node.textContent"))
    assert page.locator("script, img, u, pre b, [onclick]").count() == 0
    assert events == [path.as_uri()]


def test_the_drawn_packs_and_read_order_are_the_loaders(browser, tmp_path):
    lengths = {f"k{number}": 10 + 3 * number for number in range(12)}
    with ShardWriter(tmp_path / "data", max_shard_samples=4) as writer:
        writer.write_all({"__key__": key, "input_ids": [1] * size} for key, size in lengths.items())
    data = {"shuffle": False, "max_samples_per_sequence": 2}
    settings = [f"data.{key}={value}" for key, value in data.items()]
    page, _ = visit(browser, tmp_path / "report.html", tmp_path / "data", "--width", 64, *settings)
    packs = [pack_keys(batch)[0] for batch in PackedLoader(make_config(tmp_path / "data", data=data))]
    blocks = "[...node.querySelectorAll('rect')].map(r => [r.getBBox().width, getComputedStyle(r).fill])"
    colours = {}
    for keys, ((room, _), *drawn) in zip(packs, each(page, ".pack", blocks), strict=True):
        assert [round(64 * width / room) for width, _ in drawn] == [lengths[key] for key in keys]
        for key, (_, colour) in zip(keys, drawn, strict=True):
            assert colours.setdefault(int(key[1:]) // 4, colour) == colour
    assert len(set(colours.values())) == 3
    assert each(page, ".read", "getComputedStyle(node).fill") == [colours[n] for n in [0, 0, 1, 1, 2, 2] * 2]
    assert max(each(page, ".bar", "node.getBoundingClientRect().height")) > 100
    assert f"{len(packs)}\nsteps an epoch" in page.inner_text(".headlines")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


@pytest.mark.slow
def test_the_shares_of_many_sources_are_stacked_by_phase_with_the_smallest_together(
    browser, corpus, tmp_path
):
    names = [FOLDER, "<script>x</script>", *(f"s{number}" for number in range(28))]
    sources = {name: (corpus[0]["math"], {"weight": 0 if name == FOLDER else 1}) for name in names}
    phases = [{"tokens": 3 * 10**9}, {"tokens": 10**9, "weights": {FOLDER: 1}}]
    (tmp_path / "run.json").write_text(json.dumps(config_of(sources, phases=phases)))
    page, _ = visit(browser, tmp_path / "report.html", tmp_path / "run.json")
    tips = each(page, ".band", "node.textContent")
    assert tips[:2] == [f"{FOLDER} 25.0%", "<script>x</script> 2.6%"]
    assert len(tips) == 8 and tips[-1] == "23 smaller sources 59.5%"
    start, change = each(page, "line.phase", "node.x1.baseVal.value")
    assert (change - start) / (960 - start) == pytest.approx(0.75)
    inside = f"[{change} - 5, {change} + 5].map(x => node.isPointInFill(new DOMPoint(x, 30)))"
    assert each(page, ".band", inside) == [[False, True], *[[False, False]] * 6, [True, False]]
    assert page.locator("script, [onclick]").count() == 0


def test_the_page_names_raw_sources_and_leaves_out_plots_of_nothing(tmp_path, capsys):
    for name in ("news", "tales"):
        (tmp_path / f"{name}.txt").write_text(f"{name:>9}\n" * 20)
    sources = [{"path": str(tmp_path / f"{name}.txt"), "weight": 1} for name in ("news", "tales")]
    for count, plots in [(1, ["What", "Packs"]), (2, ["The sources", "What", "Packs"])]:
        config = make_config(sources[:count], prepare={"tokenizer": "bytes"})
        run_on(config, tmp_path, capsys, "--html", tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        assert re.findall(r'aria-label="((?:The )?\w+)', page) == plots
        assert "</i>news.txt" in page and not re.search(r"[0-9a-f]{16}", page)
