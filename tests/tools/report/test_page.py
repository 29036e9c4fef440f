"""The report's page, in a real browser."""

import json

import numpy as np
import pytest

from binpool.tools.report import render_page, summarise
from binpool.tools.traces import Capture, Op, Timeline, model, read
from support.browser import Browser, find_chromium
from support.recordings import MIB, failed_job, stats_dump, write_csv, write_trace


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        pytest.skip("needs Chromium on PATH")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def open_page(capture, **window):
        (tmp_path / "page.html").write_text(render_page(capture, summarise(capture)), encoding="utf-8")
        browser.open(tmp_path / "page.html", **window)
        return browser

    yield open_page
    assert not browser.errors()
    assert len(browser.seen("Network.requestWillBeSent")) == 1, "the page loads nothing but itself"


def share_painted(browser, canvas, colour):
    """The share of a canvas's pixels that have one of the page's colours."""
    return browser.evaluate(f"""(() => {{
        const canvas = document.querySelectorAll('canvas')[{canvas}], pen = canvas.getContext('2d');
        const pixels = new Uint32Array(pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
        const wanted = parseInt('ff' + paint('{colour}').match(/\\w\\w/g).reverse().join(''), 16);
        return pixels.filter(pixel => pixel === wanted).length / pixels.length;
    }})()""")


def test_a_failed_job_opens_on_its_failure_and_draws_it_to_scale(show, tmp_path):
    page = show(read(failed_job(tmp_path / "s")))
    for expected in (
        "300.00 MiB requested",
        "Cause: idle",
        "Live at the failure",
        "largest gap is 96.00 MiB",
    ):
        assert expected in page.text()
    rows = 14 / 16  # the rest is the space between them
    assert share_painted(page, 1, "idle") == pytest.approx(0.75 * rows, abs=0.01)
    assert share_painted(page, 0, "c0") > 0.1
    page.click("peak")
    assert "Live at the peak, by source line" in page.text()
    assert share_painted(page, 1, "c0") == pytest.approx(672 / 1024 * rows, abs=0.01)


def test_the_mouse_reads_and_zooms_the_charts(show, tmp_path):
    page = show(read(failed_job(tmp_path / "s")))
    page.mouse("Moved", 1, 0.1, 0.05)
    assert "model.py:20 forward\n32.00 MiB" in page.text("#tip")
    page.mouse("Moved", 1, 0.6, 0.05)
    assert "Not live\n96.00 MiB" in page.text("#tip")
    page.mouse("Moved", 0, 0.99)
    assert "Held\n1.00 GiB\nLive\n256.00 MiB" in page.text("#tip")
    for action, across in (("Pressed", 0.02), ("Released", 0.14), ("Moved", 0.99)):
        page.mouse(action, 0, across)
    assert "Event 4\nHeld\n128.00 MiB" in page.text("#tip")
    page.click("Show all")
    page.mouse("Moved", 0, 0.98)
    assert "Held\n1.00 GiB" in page.text("#tip")


def test_names_stay_text(show, tmp_path):
    name = "</script><img src=x onerror=alert(1)><!-- $data &amp;"
    oom = {"request_bytes": 1, "live_bytes": 1, "cause": name, "message": name}
    dump = stats_dump(name=name, last_oom=oom)
    dump.update(options={name: name}, sections={"plans": [dict.fromkeys(("layer", "plan", "reason"), name)]})
    records = [
        ["start"],
        ["frame", 1, 0, f"/site-packages/{name}", 1, name, name],
        ["map", 0, 0, MIB, MIB],
        ["alloc", 0, 0, MIB, MIB, 0, 1],
        ["oom", 0, 0, 0, 1, 0, 1],
    ]
    page = show(read(write_trace(tmp_path / "<img src=x>", records, dump)))
    page.mouse("Moved", 1, 0.5)
    assert name in page.text("#tip") and page.text().count(name) >= 10
    assert page.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_a_dump_has_devices_bins_that_sort_and_plans_that_filter(show, tmp_path):
    dump = stats_dump(bins=[{"bin_bytes": 512, "hits": 70}, {"bin_bytes": 10 * MIB, "hits": 8}])
    dump["devices"].append({**dump["devices"][0], "device": 1, "peak_live_bytes": 77 * MIB})
    dump["sections"] = {"plans": [{"layer": "stem", "workspace_bytes": 5 * MIB}, {"layer": "head"}]}
    (tmp_path / "d").write_text(json.dumps(dump))
    page = show(read(tmp_path / "d"))
    assert page.text("td") == "10 MiB"
    page.click("Hits")
    assert page.text("td") == "512 B"
    page.evaluate("document.querySelector('input').focus()")
    page.send("Input.insertText", text="ste")
    assert "5.00 MiB" in page.text() and "head" not in page.text()
    page.click("Device 1")
    assert "77.00 MiB" in page.text()


def test_files_with_little_in_them_open_on_a_phone(show, tmp_path):
    page = show(read(write_csv(tmp_path / "c", [("alloc", 1, 0, 0)])), width=380)
    assert "Memory over time" in page.text() and not page.errors()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert "no use of any device" in show(read(write_trace(tmp_path / "t", []))).text()


@pytest.mark.parametrize("devices", [1, 16])
def test_a_million_events_make_a_page_under_5_mb_that_keeps_the_peak(show, tmp_path, devices):
    capture, blocks = Capture("trace"), 1_000_000 // 3 // devices + 1
    for line in range(5000):
        capture.stacks.add(
            line - line % 20 and line, f"/site-packages/{'long/' * 12}model.py", line, "f", f"Net.{line}"
        )
    draw = np.random.default_rng(0)
    events = np.zeros(3 * blocks, model.EVENT)
    events["op"] = np.repeat([Op.MAP, Op.ALLOC, Op.FREE], blocks)
    events["block"] = np.tile(np.arange(blocks), 3)
    events["bytes"] = np.tile(draw.integers(1, 1 << 22, blocks), 3)
    events["address"] = (1 << 46) + (events["block"].astype(np.uint64) << 23)
    events["frame"] = draw.integers(1, 5000, len(events))
    events["time_us"] = np.arange(len(events)) * 1001
    capture.timelines = [Timeline(device, events) for device in range(devices)]
    page = show(capture)
    assert (tmp_path / "page.html").stat().st_size < 5_000_000
    assert page.evaluate("Math.max(...report.devices[0].chart.live)") == events["bytes"][:blocks].sum()
    assert share_painted(page, 0, "other") > 0.05
