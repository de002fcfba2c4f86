import base64
import contextlib
import csv
import re
import shutil

import numpy as np
import pytest

import ncd

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
LAYER = "wav2vec2.encoder.layers.{}.feed_forward.intermediate_dense"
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


def test_the_panel_shows_a_neuron_that_is_in_view(page):
    page.click("#list tbody tr >> nth=2")
    for control in ("#next", "#list th >> text=Score"):
        page.click(control)
        assert page.text_content("#detail h3") in [
            f"Layer {a}, unit {b}" for a, b, _ in listed(page)
        ]


@pytest.mark.parametrize("control", ["#sign", "#search"])
def test_after_back_the_filters_agree_with_the_rows(page, found, control):
    page.locator(control).press_sequentially("absence")  # only what a user typed is restored
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(100)  # a browser restores a form after the page has loaded
    signs = [-1] if page.input_value(control) else [1, -1]
    assert page.inner_text("#count").endswith(f" of {found.detectors['sign'].isin(signs).sum()}")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """24 layers with long names, and 40 concepts. One of 20 speakers has lost all of them."""
    made = ncd.testing.simulate(samples=2400, units=80, planted=80, classes=24, concepts=40)
    values, labels = made.acts["layer0"].values, made.acts.codes
    speakers = np.arange(2400) // 120

    def recorded(values, **options):
        layers = {LAYER.format(k): np.roll(values, 20 * k, axis=1)[:, :20] for k in range(24)}
        return ncd.from_arrays(layers, labels, classes=made.acts.classes, **options)

    acts = recorded(values)
    others = recorded(values * (speakers != 7)[:, None], groups={"speaker": speakers})
    found = ncd.dissect(acts, made.concepts, permutations=199, null="units", min_count=1)
    compared = ncd.compare(found, others, "speaker", reference=acts, draws=39)
    path = tmp_path_factory.mktemp("large") / "report.html"
    found.report(path, comparison=compared)
    return found, path.as_uri()


def labels_of(page, figure):
    source = page.get_attribute(f"#figure-{figure} img", "src")
    return re.findall(r">([^<>]+)</text>", base64.b64decode(source.split(",")[1]).decode())


def test_a_deep_model_with_many_concepts_has_everything_named(browser, large):
    found, address = large
    sides = {f"{'−+'[s > 0]} {c}" for c, s in found.detectors[["concept", "sign"]].values}
    assert len(sides) > 50
    with opened(browser, address) as page:
        assert page.locator("#answers tbody tr").count() == 40
        assert LAYER.format("*") in page.inner_text("#answers")
        assert {layer for layer, *_ in listed(page)} <= set(map(str, range(24)))
        for figure in ("detectors", "dice"):
            assert set(map(str, range(24))) <= set(labels_of(page, figure))
        for figure in ("medians", "anps"):
            assert sides <= {label.partition(" (")[0] for label in labels_of(page, figure)}
        lost = page.locator("#group-table td:nth-child(2)").all_text_contents()
        assert set(lost.pop(7).replace("\xa0", " ").split(", ")) == {
            f"{side} (0.00)" for side in sides
        }
        assert set(lost) == {"no evidence"}


@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (690, "print"), (1300, "screen")])
def test_no_column_is_hidden_and_plots_can_be_read(browser, large, width, media):
    with opened(browser, large[1]) as page:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        ends = "all => all.map(each => each.getBoundingClientRect().right)"
        assert max(page.eval_on_selector_all("td, th", ends)) <= width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert max(page.eval_on_selector_all(".plot img", ends)) <= width
        for plot in page.locator(".plot").all() if width == 360 else ():
            plot.click(position={"x": 300, "y": 20})
            assert plot.evaluate("plot => plot.scrollLeft") > 200  # the tapped place stays in view
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        scales = "all => all.map(i => i.getBoundingClientRect().width / i.getAttribute('width'))"
        # The smallest labels are 11 pixels tall at full size.
        assert min(page.eval_on_selector_all(".plot img", scales)) > (
            0.6 if media == "print" else 0.75
        )
        if media == "print":
            cut = "all => all.some(each => each.scrollHeight > each.clientHeight + 1)"
            assert not page.eval_on_selector_all(".scroll", cut)
        if width == 360:
            plot.press("Enter")
            assert plot.locator("img").bounding_box()["width"] <= width


def test_the_pdf_has_every_row_and_plot(browser, large):
    with opened(browser, large[1]) as page:
        page.emulate_media(media="print")
        rows = page.locator("tr:visible").count()
        plots = page.locator(".plot img").count()
        pdf = page.pdf(format="A4", tagged=True).decode("latin-1")
    # A tagged PDF lists the structure of what was drawn on its pages.
    assert len(re.findall(r"/S /TR\b", pdf)) == rows > 150
    assert len(re.findall(r"/S /Figure\b[^>]*/Alt", pdf)) == plots == 6
    assert 5 < len(re.findall(r"/Type /Page\b", pdf)) < 30


def test_terms_are_explained_before_they_are_used(page):
    before = """(term, main) => {
        const range = new Range();
        range.setStart(main, 0);
        range.setEndBefore(term);
        return range.toString().toLowerCase();
    }"""
    terms = {each.text_content().lower(): each for each in page.locator("dfn").all()}
    measures = {"contrast", "anps", "dice"}
    assert set(terms) == {"detector", "chance", "probe", "ablation", "healthy band", *measures}
    for name, term in terms.items():
        assert name not in term.evaluate(before, page.query_selector("main"))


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
