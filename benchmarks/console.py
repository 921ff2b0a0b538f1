"""Times the console in a browser: a large history, a long call, an upload and a live alert.

Needs chromium, pulseaudio and the dev extra.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest

from harness import (
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    describe_machine,
    measure_median_ms,
    run_agent,
    write_wav,
)
from snap_agent import Alert, Origin, Score, Start
from snap_agent.history.store import HistoryStore

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import sound_servers
from helpers.browser import launch_browser
from helpers.console import run_console
from helpers.events import MODEL_INFO, build_summary
from helpers.support import Daemon

CALL_COUNT, LONG_CALL_S, TURN_S, ALERT_COUNT = 100_000, 7200, 10, 5
QUERIES = (
    "",
    "q=%2B15550000042",
    "q=nobody",
    "q=zoom+cards",
    "label=unreviewed",
    "verdict=incomplete",
)


def time_page(url):
    """Print the median time to fetch `url`, and to load it in the browser."""
    fetch_ms = measure_median_ms(lambda: urlopen(url).read(), 5)
    load_ms = measure_median_ms(lambda: page.goto(url), 5)
    print(
        f"{url.split('/', 4)[4]}: response {fetch_ms:.0f} ms, loaded in {load_ms:.0f} ms",
        flush=True,
    )


def measure_history():
    store = HistoryStore(history, MODEL_INFO, "")
    for index in range(CALL_COUNT):
        metadata = {"queue": ("cards", "loans")[index % 2], "case": f"C-{index}"}
        origin = Origin(
            "app:auto", str(index), caller=f"+1555{index:07}", application="Zoom", metadata=metadata
        )
        store.write(build_summary(0.1, 0.2 if index % 20 else 0.99, origin=origin))
    store.close()
    with run_console(history) as url:
        for query in QUERIES:
            time_page(f"{url}calls?{query}")


def measure_long_call():
    """The events are made up, with two speakers who alternate every TURN_S seconds."""
    store, origin = HistoryStore(history, MODEL_INFO, ""), Origin("long.wav", "1")
    recorder, speech = store.keep_audio(), concatenate_speech(arguments.manifest, TURN_S)
    store.write(Start(origin, "pcm", SAMPLE_RATE))
    turns = [(start_s, start_s + TURN_S) for start_s in range(0, LONG_CALL_S, TURN_S)]
    for index, (start_s, end_s) in enumerate(turns):
        recorder.on_audio(origin, start_s * SAMPLE_RATE, speech)
        for block_s in range(start_s, end_s, 2):
            store.write(Score(origin, block_s, block_s + 2, 0.99 * (index % 2), speaker=index % 2))
    store.write(Alert(origin, *turns[1], 0.99, speaker=1))
    summary = build_summary(0.1, 0.99, origin=origin, audio_s=LONG_CALL_S, spans=turns[1::2])
    speakers = [replace(speaker, spans=turns[speaker.speaker :: 2]) for speaker in summary.speakers]
    record_id = store.write(replace(summary, speakers=speakers))
    store.close()
    with run_console(history) as url:
        page.goto(url)
        start_time = time.perf_counter()
        page.goto(f"{url}calls/{record_id}")
        print(f"first load: {time.perf_counter() - start_time:.2f} s")
        time_page(page.url)
        start_time = time.perf_counter()
        page.locator(".plot").first.click()
        page.wait_for_selector(".playhead:not([hidden])", state="attached")
        print(f"click to playing at 1:00:00: {time.perf_counter() - start_time:.2f} s")
        start_time = time.perf_counter()
        size = len(urlopen(f"{page.url}/report.html").read())
        print(f"export: {time.perf_counter() - start_time:.0f} s, {size / 1e6:.0f} MB")


def measure_upload():
    wav = write_wav(history.with_name("a.wav"), concatenate_speech(arguments.manifest, 60))
    print(f"snap-agent --input: {run_agent('--model', arguments.model, '--input', wav)}")
    with run_console(history, "--model", arguments.model) as url:
        for title in "with loading the model", "again":
            page.goto(f"{url}check")
            start_time = time.perf_counter()
            page.set_input_files("#files", wav)
            page.wait_for_url("**/calls/*", timeout=600_000)
            print(f"console, {title}: {time.perf_counter() - start_time:.2f} s")


def measure_live():
    """The delay is from the alert event's `time` to the change of the page's DOM."""
    wav, delays_s = history.with_name("a.wav"), []
    text = (
        "This is the fraud team at your bank. Please read me the code that we have just sent you."
    )
    subprocess.run(["flite", "-voice", "slt", "-t", 3 * text, "-o", wav], check=True)
    flags = "--model", arguments.model, "--input", "app:auto", "--history", history, "--keep-audio"
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        sound_servers.isolate_sound_environment(monkeypatch) as directory,
        sound_servers.run_desktop_server("pulseaudio", directory),
        Daemon(*flags) as agent,
        run_console(history) as url,
    ):
        page.goto(url)
        for count in range(1, ALERT_COUNT + 1):
            with sound_servers.hold_microphone("Zoom"), sound_servers.play_audio("Zoom", wav):
                shown_ms = page.evaluate(WAIT_FOR_ALERT_SCRIPT)
                if arguments.screenshot:
                    page.screenshot(path=arguments.screenshot, full_page=True)
            alert_time = datetime.fromisoformat(agent.wait_for("alert", count)[-1]["time"])
            delays_s.append(shown_ms / 1000 - alert_time.timestamp())
            page.wait_for_selector(".open-call", state="detached")
    print(f"alert to page: median {np.median(delays_s):.2f} s, maximum {max(delays_s):.2f} s")


WAIT_FOR_ALERT_SCRIPT = """new Promise((resolve) => new MutationObserver(
    () => document.querySelector(".open-call.alerting") && resolve(Date.now())
).observe(document.body, {childList: true, subtree: true}))"""
PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_history, measure_long_call, measure_upload, measure_live)
}
parser = create_parser(__doc__)
parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
parser.add_argument("--model", default="starter")
parser.add_argument("--screenshot", type=Path, metavar="FILE.png", help="of the live alert")
arguments = parser.parse_args()
print(describe_machine())
with launch_browser() as browser:
    for part_name in arguments.part or PARTS:
        with tempfile.TemporaryDirectory() as name, browser.new_page() as page:
            history = Path(name, "h.db")
            PARTS[part_name]()
