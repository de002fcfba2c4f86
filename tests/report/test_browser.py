import contextlib
import csv
import shutil

import numpy as np
import pytest

import ncd

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def show(item, position):
    return f"<em>text {item}</em>" if item % 2 else np.eye(8)


@pytest.fixture(scope="module")
def stability(found, acts):
    return ncd.stability(found, acts, resamples=3)


@pytest.fixture(scope="module")
def address(found, acts, stability, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    compared = ncd.compare(found, acts, by="speaker")
    found.report(
        path, title="<h5>Mine</h5>", acts=acts, show=show, comparison=compared, stability=stability
    )
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextlib.contextmanager
def opened(browser, address):
    """An open report. Whatever a test does there must log nothing and request nothing."""
    page, trouble = browser.new_page(offline=True), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda event: trouble.append(event))
    page.on("request", lambda r: r.url.startswith(("data:", address)) or trouble.append(r.url))
    page.goto(address)
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def page(browser, address):
    with opened(browser, address) as page:
        yield page


def listed(page):
    rows = page.eval_on_selector_all(
        "#list tbody tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [(layer, int(unit), concept) for layer, unit, concept, *_ in rows]


def keys(table):
    return list(table[["layer", "unit", "concept"]].itertuples(index=False, name=None))


def by_strength(table):
    return table.sort_values("score", key=abs, ascending=False)


def test_sort_page_and_filter(page, found):
    ranked = by_strength(found.detectors)
    assert listed(page) == keys(ranked)[:15]
    page.click("#next")
    assert listed(page) == keys(ranked)[15:30]
    page.click("#list th >> text=Score")
    assert listed(page) == keys(ranked)[::-1][:15]
    page.click("#list th >> text=Unit")
    assert [unit for _, unit, _ in listed(page)] == sorted(ranked["unit"])[:15]
    page.select_option("#layer", label="=1+1")
    page.select_option("#sign", label="Absence")
    page.fill("#search", "<U>")
    expected = ranked.query("layer == '=1+1' and sign == -1 and concept == '<u>low</u>'")
    assert len(expected) > 1
    assert listed(page) == keys(expected.sort_values("unit"))
    page.fill("#search", "nothing")
    assert page.inner_text("#count") == "No detector matches"
    assert page.is_hidden("#detail")


def test_a_click_shows_that_neuron(page, found, acts):
    page.select_option("#concept", label="f:middle")
    page.click("#list tbody tr >> nth=3")
    page.keyboard.press("ArrowDown")
    layer, unit, _ = listed(page)[4]
    assert page.text_content("#detail h3") == f"Layer {layer}, unit {unit}"
    raw, labels = acts[layer].values[:, unit], acts.samples["label"]
    names = page.locator("#detail .name").all_text_contents()
    values = page.locator("#detail .bar .number").all_text_contents()
    assert names[:4] == page.locator("#detail .present .name").all_text_contents()
    assert set(names[:4]) == set(acts.classes[3:7])
    assert values == [f"{np.median(raw[labels == name]) / raw.max():.2f}" for name in names]
    top = np.argsort(-raw)[:8]
    captions = page.locator("#detail figcaption").all_text_contents()
    assert captions == [f"{labels[item]} · item {item}" for item in top]
    texts = page.locator("#detail blockquote").all_text_contents()
    assert texts == [show(item, -1) for item in top if item % 2]
    assert page.locator("#detail img").count() == 8 - len(texts)


def test_names_stay_text_and_every_picture_loads(page):
    assert page.title() == page.inner_text("h1") == "<h5>Mine</h5>"
    assert page.locator("#stray, h5, u, s, em, i").count() == 0
    assert page.locator("script").count() == 2
    assert "</script>" in page.inner_text("#concepts")
    assert page.locator("figure[id] img").count() == 6
    assert page.evaluate("Promise.all([...document.images].map(i => i.decode())).then(() => true)")


def test_the_export_has_the_filtered_rows_and_no_formula(page, stability):
    page.select_option("#layer", label="=1+1")
    with page.expect_download() as download:
        page.click("#export")
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = by_strength(stability.query("layer == '=1+1'"))
    assert {row["layer"] for row in rows} == {"'=1+1"}
    assert [row["concept"] for row in rows] == [c.replace("@", "'@") for c in expected["concept"]]
    for name in ("unit", "sign", "score", "stability"):
        np.testing.assert_allclose([float(row[name]) for row in rows], expected[name], atol=5e-4)


@pytest.mark.parametrize("width", [360, 1400])
def test_the_page_fits_its_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.click("#list tbody tr >> nth=1")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#detail").bounding_box()["y"] < 800


@pytest.fixture
def showing(browser, scenes, tmp_path, undrawn):
    def written(show):
        found = ncd.dissect(scenes, ["sky"], method=ncd.Iou(0.1), threshold=0.2, permutations=0)
        found.report(tmp_path / "r.html", acts=scenes, show=show)
        return opened(browser, (tmp_path / "r.html").as_uri())

    return written


def test_the_veil_is_clear_where_the_neuron_fires_and_on_the_mask(showing, scenes):
    raw = scenes["x"].values[:, 0]
    cells = scenes.column("item") == raw.argmax() // 12
    clear = """veils => veils.slice(0, 2).map(veil => [...Array(12).keys()].map(cell => {
        const [x, y] = [cell % 4 + 0.5, (cell >> 2) + 0.5].map(at => at * veil.width / 4);
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        copy.drawImage(veil, -x, -y);
        return copy.getImageData(0, 0, 1, 1).data[3] === 0;
    }))"""
    with showing(lambda *_: np.eye(6, 8)) as page:
        lit, mask = page.eval_on_selector_all("#detail canvas", clear)
        assert "sky = yes" in page.inner_text("#detail figcaption >> nth=0")
        assert page.is_hidden("#sign")
    assert lit == list(raw[cells] > np.quantile(raw, 0.9))
    assert mask == list(scenes.column("sky")[cells])


def test_the_top_token_is_marked_and_stays_text(showing, scenes):
    words = [f"<em>{index}" for index in range(12)]
    with showing(lambda *_: words) as page:
        assert page.text_content("#detail blockquote") == " ".join(words)
        assert page.text_content("#detail mark") == words[scenes["x"].values[:, 0].argmax() % 12]


def test_audio_plays_offline(showing):
    with showing(lambda *_: ncd.report.Audio(np.ones(40_000), 8000, (2, 2.5))) as page:
        page.click("#detail h3")  # browsers play only after a gesture
        played = "audio => audio.play().then(() => audio.duration)"
        assert page.eval_on_selector("#detail audio", played) == pytest.approx(1.5)
