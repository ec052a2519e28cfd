"""Uses the built site in Chromium. `make test-browser` runs this; `make test` does not."""

import functools
import http.server
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from typer.main import get_command

from graphattn.cli.app import build_app
from graphattn.patterns.gallery import GALLERY, disc
from graphattn.patterns.loading import load_pattern

SITE = Path(__file__).parents[2] / "site"
PATIENCE = 100  # seconds
SCHEMES = {"light": "default", "dark": "slate"}

# Whatever holds something wider than itself: [its kind, whether a sign shows, how it starts].
CUT_OFF = """
const found = [];
for (const box of document.querySelectorAll("article.md-content__inner *")) {
  if (getComputedStyle(box).overflowX === "visible" || !box.checkVisibility()) continue;
  if (box.scrollWidth <= box.clientWidth + 1) continue;
  const sign = (box.closest(".highlight") ?? box).previousElementSibling;
  const kind = box.querySelector("table") ? "table" : box.localName;
  const shown = Boolean(sign?.matches(".scrolls") && sign.offsetHeight);
  found.push([kind, shown, [...box.innerText.trim()].slice(0, 50).join("")]);
}
const page = document.documentElement;
if (page.scrollWidth > page.clientWidth) found.push(["page", false, ""]);
return found;
"""
# How each block starts whose copy button lies over text when it is scrolled to its end.
COVERED = """
const covered = [];
for (const button of document.querySelectorAll("pre > .md-code__nav")) {
  const code = button.parentElement.querySelector("code");
  code.scrollLeft = code.scrollWidth;
  const box = button.getBoundingClientRect(), range = document.createRange();
  const texts = document.createTreeWalker(code, NodeFilter.SHOW_TEXT), lines = [];
  while (texts.nextNode()) {
    range.selectNode(texts.currentNode);
    lines.push(...range.getClientRects());
  }
  if (lines.some(line => line.width && line.top < box.bottom && line.right > box.left)) {
    covered.push(code.innerText.slice(0, 50));
  }
}
return covered;
"""
# The contrast of the copy button against its block, with no mouse over either.
CONTRAST = """
const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
const paint = colour => {
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(value => (value / 255) ** 2.2);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const button = document.querySelector("[data-md-type=copy]");
const ground = paint(getComputedStyle(document.querySelector("pre > code")).backgroundColor);
const ink = paint(getComputedStyle(button).color);
return Math.max(ground / ink, ink / ground);
"""


@pytest.fixture(scope="module")
def served():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=SITE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium, "install chromium"
    assert driver, "install chromedriver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    switches = "headless disable-gpu disable-quic no-first-run disable-sync"
    switches += " disable-background-networking disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        switches += " no-sandbox"  # or it does not start
    for switch in switches.split():
        options.add_argument(f"--{switch}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.set_script_timeout(PATIENCE)
        yield chrome


def look(browser, width=1280, scheme="light"):
    """Shows the open page at a width and in a colour scheme, once its transitions have ended."""
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_async_script(
        """document.querySelector(`input[data-md-color-scheme=${arguments[0]}]`).click();
        const frame = () => new Promise(requestAnimationFrame), frames = () => frame().then(frame);
        const moving = () => document.getAnimations().filter(own => own instanceof CSSTransition);
        const still = () => Promise.allSettled(moving().map(own => own.finished));
        frames().then(still).then(frames).then(arguments[1]);""",
        SCHEMES[scheme],
    )
    body = browser.find_element(By.TAG_NAME, "body")
    assert body.get_attribute("data-md-color-scheme") == SCHEMES[scheme]


def first_result(browser, query):
    """Types `query`, and gives the page and anchor of the best match."""
    look(browser)
    wait = WebDriverWait(browser, PATIENCE, poll_frequency=0.1)
    meta = browser.find_element(By.CLASS_NAME, "md-search-result__meta")
    box = browser.find_element(By.CLASS_NAME, "md-search__input")
    box.click()
    wait.until(lambda _: "Initializing" not in meta.get_attribute("textContent"))
    browser.execute_script("arguments[0].value = arguments[1]", box, query[:-1])  # one search only
    box.send_keys(query[-1])
    best = """const links = [...document.querySelectorAll(".md-search-result__item:first-child a")];
        const score = link => +link.firstElementChild.dataset.mdScore;
        return links.sort((a, b) => score(b) - score(a))[0]?.href;"""
    wait.until(lambda _: "No matching" in meta.text or browser.execute_script(best))
    page, _, anchor = (browser.execute_script(best) or "").rpartition("/")[2].partition("#")
    return f"{page.partition('?')[0]}#{anchor}"


@pytest.mark.parametrize(
    ("query", "entries"),
    [
        ("--batch-size", "commands.html#train--batch-size"),
        ("--resume", "commands.html#train--resume commands.html#compare--resume"),
        ("--seed", "commands.html#train--seed"),
        ("graphattn explain --patch", "commands.html#explain--patch"),
        ("ga.TopK", "api.html#graphattn.TopK"),
        ("TopK", "api.html#graphattn.TopK"),
        ("ga.attention", "api.html#graphattn.attention"),
        ("ga.Graph", "api.html#graphattn.Graph"),
        ("graphattn.convert(model)", "api.html#graphattn.convert"),
        ("Graph.from_edge_index", "api.html#graphattn.Graph.from_edge_index"),
        ("ga.Graph.full", "api.html#graphattn.Graph.full"),
        ("from_edge_index", "api.html#graphattn.Graph.from_edge_index"),
        ("neighborhood", "gallery.html#neighbourhood api.html#graphattn.patterns.neighbourhood"),
        ("NeighborhoodAttention2D", "api.html#graphattnnatten api.html#graphattnnattenlegacy"),
        ("Top-k", "glossary.html#top-k"),
        ("top k", "glossary.html#top-k"),
        ("sensor", "glossary.html#sensor"),
    ],
)
def test_a_search_leads_to_the_entry(browser, served, query, entries):
    browser.get(f"{served}/glossary.html")
    found = first_result(browser, query)
    assert found in entries.split()
    page, anchor = found.split("#")
    assert f'id="{anchor}"' in (SITE / page).read_text(encoding="utf-8")


def test_a_preview_can_be_pasted(browser, served):
    browser.get(f"{served}/glossary.html")
    first_result(browser, "--batch-size")
    shown = browser.find_element(By.CLASS_NAME, "md-search-result__list").text
    assert "--batch-size" in shown
    assert "\u2011" not in shown


def test_each_command_has_an_example_and_an_option_leads_on(browser, served):
    lines = "\n".join(copied(browser, served, "commands.html")).splitlines()
    assert {line.split()[1] for line in lines if line} == set(get_command(build_app()).commands)
    row = browser.find_element(By.CSS_SELECTOR, "tr:has(#train--resume)")
    assert "graphattn train --resume " in row.text
    assert "training.html#" in row.find_element(By.TAG_NAME, "a").get_attribute("href")


def test_a_notebooks_cell_can_be_copied(browser, served):
    assert [text for text in copied(browser, served, "index.html") if text.startswith("%pip")]


def test_the_search_works_from_disk(browser):
    browser.get((SITE / "glossary.html").as_uri())
    assert first_result(browser, "--batch-size") == "commands.html#train--batch-size"


@pytest.mark.parametrize("page", sorted({p.name for p in SITE.glob("*.html")} - {"404.html"}))
def test_nothing_is_cut_off_without_a_sign_or_covered_by_a_button(browser, served, page):
    browser.get(f"{served}/{page}")
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    for width, scheme in itertools.product((1280, 375), SCHEMES):
        look(browser, width, scheme)
        cut_off = browser.execute_script(CUT_OFF)
        assert [start for _, sign, start in cut_off if not sign] == [], (width, scheme)
        assert browser.execute_script(COVERED) == [], width
        if width == 1280:
            assert [start for kind, _, start in cut_off if kind == "table"] == []


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_copy_button_can_be_seen(browser, served, scheme):
    browser.get(f"{served}/index.html")
    look(browser, scheme=scheme)
    WebDriverWait(browser, 10).until(lambda _: browser.execute_script(CONTRAST) >= 3)


def copied(browser, served, page):
    """What each copy button of a page hands to the clipboard, for blocks that state no needs."""
    browser.get(f"{served}/{page}")
    return browser.execute_script(
        """const texts = [];
        document.execCommand = () => texts.push(document.querySelector("body > textarea").value);
        const buttons = ".highlight:not(:has(+ .needs)) [data-md-type=copy]";
        document.querySelectorAll(buttons).forEach(button => button.click());
        return texts;"""
    )


def test_copied_examples_of_the_api_run_alone(browser, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = copied(browser, served, "api.html")
    assert len(texts) > 40
    for text in texts:
        exec(text, {"__name__": "__main__"})


def test_a_copied_source_of_the_gallery_is_a_pattern_file(browser, served, tmp_path):
    sources = [text for text in copied(browser, served, "gallery.html") if "\ndef " in text]
    for source, (name, make) in zip(sources, GALLERY.items(), strict=True):
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
        assert load_pattern(f"{tmp_path / name}.py") == make()
    assert load_pattern(f"{tmp_path}/disc.py:disc(border='wrap')") == disc(border="wrap")


def test_a_copied_transcript_is_its_command(browser, served):
    texts = copied(browser, served, "kernels.html")
    commands = [text for text in texts if text.startswith(("graphattn pattern", "$"))]
    assert commands
    assert all(line.startswith("graphattn ") for text in commands for line in text.splitlines())
