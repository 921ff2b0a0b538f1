"""Chromium's load time for the report of a 2-hour call, and of 1,000 files.

The events of one scored clip are repeated, to avoid scoring hours of audio.
"""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from harness import SAMPLE_RATE, concatenate_speech, create_parser
from snap_agent import Detector, Origin
from snap_agent.history.model_info import ModelInfo
from snap_agent.sinks.report.html_report import HtmlReport

CLIP_S = 20
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]

detector = Detector()
speech = concatenate_speech(create_parser(__doc__).parse_args().manifest, CLIP_S)
stream = detector.stream(SAMPLE_RATE)
start, *middle, summary = stream.push(speech) + stream.close()


def write_report(file, stream_count, repeat_count):
    report = HtmlReport(file, ModelInfo(detector.ready, detector.model.contract))
    for stream_index in range(stream_count):
        origin = Origin(f"call-{stream_index}.wav", str(stream_index))
        report.write(replace(start, origin=origin))
        for offset_s in range(0, repeat_count * CLIP_S, CLIP_S):
            report.on_audio(origin, offset_s * SAMPLE_RATE, speech)
            for event in middle:
                span = {"start_s": offset_s + event.start_s, "end_s": offset_s + event.end_s}
                report.write(replace(event, origin=origin, **span))
        report.write(replace(summary, origin=origin))
    report.close()


with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
    )
    for title, stream_count, repeat_count in (
        ("2 hours", 1, 7200 // CLIP_S),
        ("1,000 files", 1000, 1),
    ):
        file, page = Path(directory, f"{stream_count}.html"), browser.new_page()
        write_report(file, stream_count, repeat_count)
        started = time.perf_counter()
        page.goto(file.as_uri())
        page.screenshot()
        opened_s = time.perf_counter() - started
        print(f"{title}: {file.stat().st_size / 1e6:.2f} MB, drawn after {opened_s:.2f} s")
