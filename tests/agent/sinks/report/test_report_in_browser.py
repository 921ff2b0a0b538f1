"""The report in a real browser."""

import hashlib
import re

import numpy as np
import pytest

from helpers.browser import launch_browser, open_page
from helpers.events import MODEL_INFO, build_stream_events, build_summary, write_events
from helpers.support import read_csv_rows, run_agent, run_ffmpeg, write_wav
from snap_agent.sinks.report.html_report import HtmlReport

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_page(browser, r"data:|file:.*\.html$") as page:
        yield page


def test_report_is_sorted_and_names_are_escaped(stub_model_path, calls_directory, page, tmp_path):
    report = tmp_path / "report.html"
    run_agent("--model", stub_model_path, "--input", calls_directory, "--report", report)
    page.goto((tmp_path / "report.html").as_uri())
    verdicts = page.locator("#calls td:nth-child(2)")
    assert verdicts.all_text_contents() == ["Sounds synthetic", "Not detected", "Could not be read"]
    page.get_by_role("button", name="Evidence").click()
    assert verdicts.all_text_contents() == ["Could not be read", "Not detected", "Sounds synthetic"]
    suspicious, clean = page.locator("section").all_text_contents()
    assert "<img src=x onerror=alert(1)>[red]\\x1b" in suspicious
    assert hashlib.sha256((calls_directory / "a.wav").read_bytes()).hexdigest() in clean
    assert ("wideband" in suspicious, "narrowband" in clean) == (True, True)
    assert "does not prove" in clean
    spans = page.locator(".plot .spans").all()
    assert [bool(path.get_attribute("d")) for path in spans] == [True, False]
    assert page.locator("audio, img").count() == 0


def test_click_plays_that_moment(stub_model_path, quiet, page, tmp_path):
    recording = write_wav(tmp_path / "a.wav", quiet)
    outputs = "--report", tmp_path / "report.html", "--report-audio"
    run_agent("--model", stub_model_path, "--input", recording, *outputs)
    page.goto((tmp_path / "report.html").as_uri())
    page.locator(".plot").click()  # in the middle
    page.locator("audio").evaluate("a => a.readyState > 2 || new Promise(go => a.oncanplay = go)")
    duration_s, position_s = page.locator("audio").evaluate("a => [a.duration, a.currentTime]")
    assert duration_s == pytest.approx(len(quiet) / 16_000, abs=0.1)
    assert duration_s / 2 - 0.2 < position_s < duration_s


@pytest.fixture
def report_run(stub_model_path, loud, quiet, tmp_path):
    (directory := tmp_path / "calls").mkdir()
    clone = np.concatenate(
        [quiet[:160_000], np.zeros(8000), loud[-64_000:], np.zeros(8000), quiet[:80_000]]
    )
    write_wav(directory / "stereo.wav", np.stack([quiet[-len(clone) :], clone], 1))
    write_wav(directory / "close.wav", loud[:64_000] / 3)
    write_wav(directory / "a-plain.wav", quiet[:64_000])
    outputs = "--report", tmp_path / "a.html", "--report-audio", "--csv", tmp_path / "a.csv"
    return run_agent("--model", stub_model_path, "--input", directory, *outputs)


def test_one_entry_per_call_with_a_filter(report_run, page, tmp_path):
    page.goto((tmp_path / "a.html").as_uri())

    def get_visible_calls():
        names = [
            page.locator(selector).all_text_contents()
            for selector in ("#calls a:visible", "h2:visible")
        ]
        assert names[0] == names[1]
        return [name.rpartition("/")[2] for name in names[0]]

    assert get_visible_calls() == ["stereo.wav", "close.wav", "a-plain.wav"]
    first, second = page.locator("#call1 h3").all_text_contents()
    assert re.fullmatch(r"Channel 1 sounds synthetic from 0:(08|09|10) to 0:1[4-7]\.", first)
    assert second == "Nothing synthetic was detected in channel 0."
    page.get_by_label("Verdict").select_option("review")
    assert get_visible_calls() == ["close.wav"]
    page.get_by_label("Verdict").select_option("")
    page.get_by_label("Text").fill("PLAIN")
    assert (get_visible_calls(), page.locator("output").text_content()) == (
        ["a-plain.wav"],
        "Showing 1 of 3",
    )
    assert report_run.events[0]["model_sha256"] in page.locator("footer").text_content()
    page.emulate_media(media="print")
    assert page.locator("audio:visible, input:visible").count() == 0


def measure_playback(page, button):
    """Click `button`, and return the audio's position just after, and when it pauses."""
    page.locator("audio").first.evaluate("""audio => {
        audio.defaultPlaybackRate = audio.playbackRate = 4;
        window.positions = Promise.all([
            new Promise(done => window.addEventListener("click", () => done(audio.currentTime))),
            new Promise(done => audio.addEventListener("pause", () => done(audio.currentTime))),
        ]);
    }""")
    button.click()
    return page.evaluate("window.positions")


def test_click_on_a_span_plays_only_that_span(report_run, page, tmp_path):
    page.goto((tmp_path / "a.html").as_uri())
    [[start_s, end_s]] = report_run.events[-1]["spans"]
    played_s = measure_playback(page, page.locator("button.span").first)
    assert played_s[0] == pytest.approx(start_s, abs=0.1)
    assert end_s <= played_s[1] < end_s + 3


def test_csv_keeps_its_first_columns_and_identifies_the_model(
    report_run, stub_model_path, tmp_path
):
    *_, close, _, clone = read_csv_rows(tmp_path / "a.csv")
    assert " ".join(list(clone)[:12]) == (
        "input stream call_id channel track verdict p_synthetic audio_s speech_s alerts message "
        "scored_s"
    )
    digests = [
        hashlib.sha256(file.read_bytes()).hexdigest()
        for file in (tmp_path / "calls/stereo.wav", stub_model_path)
    ]
    assert [clone[column] for column in ("sha256", "model_sha256", "threshold")] == [
        *digests,
        "0.9",
    ]
    assert 10 < float(clone["first_alert_s"]) < 13.5
    assert (clone["review"], close["review"], " to " in clone["spans"]) == ("false", "true", True)


def test_report_survives_a_jump_in_timestamps(stub_model_path, genuine_wav, page, tmp_path):
    jump = r"-t 80020 -af asetpts=PTS+gte(T\,9)*80000/TB -c:a flac"
    file = run_ffmpeg(genuine_wav, tmp_path / "a.mka", jump)
    run_agent(
        "--model",
        stub_model_path,
        "--input",
        file,
        "--report",
        tmp_path / "a.html",
        "--report-audio",
    )
    page.goto((tmp_path / "a.html").as_uri())
    assert float(page.locator(".plot").get_attribute("data-seconds")) > 80_000
    assert (tmp_path / "a.html").stat().st_size < 300_000


def write_report(file, samples, *summaries):
    report = HtmlReport(file, MODEL_INFO, embed_audio=True)
    for summary in summaries:
        report.on_audio(summary.origin, 0, samples[:384_000].astype(np.float32))
    write_events(report, [event for summary in summaries for event in build_stream_events(summary)])
    return file.as_uri()


def get_lane_extents(page):
    """Return the first and last second of each lane's speech, in a call of 24 s."""
    boxes = page.locator(".lane .speech").evaluate_all(
        "paths => paths.map(path => path.getBBox()).map(box => [box.x, box.x + box.width])"
    )
    return np.rint(np.array(boxes) * 24 / 1000).tolist()


@pytest.mark.parametrize("is_from_history", [False, True])
def test_each_speaker_has_a_lane_and_a_sentence(quiet, page, tmp_path, is_from_history):
    file, summary = tmp_path / "a.html", build_summary(0.1, 0.99, 0.2)
    if is_from_history:
        report = HtmlReport(file, None)
        report.write_stored_summary(summary, MODEL_INFO, "2027-01-31T12:00:00.000Z")
        report.close()
    else:
        write_report(file, quiet, summary)
    page.goto(file.as_uri())
    assert page.locator(".lane .finding").all_text_contents() == [
        "Nothing synthetic was detected in speaker 1 of 3.",
        "Speaker 2 of 3 sounds synthetic.",
        "Nothing synthetic was detected in speaker 3 of 3.",
    ]
    assert get_lane_extents(page) == [[0, 16], [4, 20], [8, 24]]
    heights = page.locator(".lane .scores").evaluate_all("paths => paths.map(p => p.getBBox().y)")
    assert heights == ([] if is_from_history else [90, 1, 80])


def test_single_speaker_has_no_lane_and_low_recall_is_stated(quiet, page, tmp_path):
    page.goto(write_report(tmp_path / "a.html", quiet, build_summary(0.1, expected_recall=0.3)))
    assert "too rough to judge: only about 30 %" in page.locator("section h3").text_content()
    assert "speaker" not in page.locator("body").inner_text().lower()


def test_review_plays_where_to_listen(quiet, page, tmp_path):
    summary = build_summary(0.1, 0.7, review=True, review_span=(16, 20))
    page.goto(write_report(tmp_path / "a.html", quiet, summary))
    assert page.locator("[data-outcome=review] .finding").text_content().startswith("Speaker 2 ")
    start_s, end_s = measure_playback(page, page.get_by_role("button", name="0:16 to 0:20"))
    assert (start_s, end_s >= 20) == (16, True)
