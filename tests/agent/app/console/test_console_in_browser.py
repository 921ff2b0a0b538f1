"""The console in a real browser."""

from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect

from helpers.browser import launch_browser, open_page
from helpers.console import run_console
from helpers.events import MODEL_INFO, build_summary
from helpers.in_process import InProcessAgent
from helpers.sound_servers import (
    hold_microphone,
    isolate_sound_environment,
    play_audio,
    run_desktop_server,
)
from helpers.support import TIMEOUT_S, Daemon, write_wav
from snap_agent import Origin
from snap_agent.history.records import open_records
from snap_agent.history.store import HistoryStore

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>\"'{{7*7}}"
LOCAL_REQUEST = r"(blob:)?http://127\.0\.0\.1:|data:|file:.*\.html$|Delete this call"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    options = {"viewport": {"width": 800, "height": 700}, "color_scheme": "dark"}
    with open_page(browser, LOCAL_REQUEST, **options) as page:
        yield page


def wait_for_playback(page):
    """Return the audio's position once it has advanced."""
    return page.locator("audio").first.evaluate("""audio => new Promise((resolve) => {
        const start = audio.currentTime;
        audio.addEventListener("timeupdate", () => audio.currentTime > start && resolve(start));
    })""")


def export_report(page, file):
    with page.expect_download() as download:
        page.keyboard.press("e")
    download.value.save_as(file)
    return file.as_uri()


def test_live_call_is_shown_played_labelled_and_exported(
    page, stub_model_path, loud, tmp_path, monkeypatch
):
    history, wav = tmp_path / "h.db", write_wav(tmp_path / "a.wav", np.tile(loud, 3))
    flags = "--model", stub_model_path, "--input", "app:auto", "--history", history, "--keep-audio"
    with (
        isolate_sound_environment(monkeypatch) as directory,
        run_desktop_server("pulseaudio", directory),
        Daemon(*flags) as agent,
        run_console(history) as url,
    ):
        page.goto(url)
        with hold_microphone("Zoom"), play_audio("Zoom", wav):
            expect(page.locator(".open-call.alerting")).to_contain_text("Zoom")
            expect(page.locator(".evidence")).to_contain_text("Sounds synthetic")
        agent.wait_for("summary")
        for button, event in ("Pause", "paused"), ("Resume", "resumed"):
            page.get_by_role("button", name=button).click()
            agent.wait_for(event)
        page.keyboard.press("r")
        page.wait_for_url("**/calls/1")
        page.keyboard.press("Space")
        wait_for_playback(page)
        page.keyboard.press("s")
        expect(page.locator("#saved")).to_have_text("Saved")
        page.keyboard.press("n")
        page.keyboard.type("asked for a code")
        page.keyboard.press("Escape")
        report_url = export_report(page, tmp_path / "a.html")
        page.goto(report_url)
    with run_console(history) as url:
        page.goto(f"{url}calls/1")
        expect(page.get_by_role("button", name="Synthetic", pressed=True)).to_be_visible()
        page.context.set_offline(True)
        page.goto(report_url)
    expect(page.locator(".party").first).to_contain_text("asked for a code")
    page.locator(".plot").click()
    assert wait_for_playback(page) > 0.5


def test_names_and_notes_stay_text_and_fit_800_px(console, page, stub_model_path, loud, tmp_path):
    names = dict.fromkeys(["call_id", "caller", "callee", "application", "device", "party"], MARKUP)
    origin = Origin("\udcff\u202e" + 9 * MARKUP, "1", **names, metadata={MARKUP: MARKUP})
    note = f"\n</textarea></script>{MARKUP}"
    with closing(HistoryStore(console.history, MODEL_INFO, "")) as store:
        store.write(build_summary(0.1, 0.99, origin=origin))
    console.send_request("calls/1/note", "PUT", note)
    (directory := tmp_path / MARKUP).mkdir()
    with InProcessAgent(stub_model_path, directory, follow=True, history=console.history):
        wav = write_wav(directory / f"{MARKUP}.wav", loud[:80_000])
        page.goto(f"{console.url}check")
        page.set_input_files("#files", wav)
        page.wait_for_url("**/calls/*")
        page.locator(".plot").click()
        wait_for_playback(page)
        for path in "", "check", "calls", f"calls?q={MARKUP}", "calls/1":
            page.goto(console.url + path)
            assert MARKUP in page.locator("main").inner_text(), path
            assert page.locator("img").count() == 0
            overflow = "elements => elements.some(e => e.scrollWidth > e.clientWidth)"
            assert not page.locator("html, .scroll").evaluate_all(overflow), path
        assert page.locator("#note").input_value() == note
        page.goto(export_report(page, tmp_path / "a.html"))
    assert (page.locator("img").count(), page.locator(".note").text_content()) == (0, note)


def test_queue_is_reviewed_from_the_keyboard(console, page):
    with closing(HistoryStore(console.history, MODEL_INFO, "")) as store:
        for index, caller in enumerate(["Ann", "Bob", "Cy"]):
            store.write(build_summary(0.99, origin=Origin("loopback", str(index), caller=caller)))
    page.goto(f"{console.url}calls")
    page.keyboard.type("/bob")
    expect(page.locator(".row-link")).to_have_count(1)
    for key in "Escape", "j", "Enter":
        page.keyboard.press(key)
    for record_id, keys in (2, "gj"), (1, "guj"), (3, ["Delete"]):
        page.wait_for_url(f"**/calls/{record_id}")
        for key in keys:
            page.keyboard.press(key)
    page.wait_for_url("**/calls")
    with open_records(console.history) as records:
        assert [records.find_record(index).label for index in (1, 2)] == [None, "genuine"]
        assert records.find_record(3) is None
    page.goto("about:blank")
