"""Labels five false alarms from one simulated line in the console, learns, and measures the effect.

The console is driven in a browser, against a running agent. Needs ffmpeg with libcodec2, chromium
and the dev extra. The manifest's embeddings are cached, so only the first run is slow.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import create_parser, format_percent, load_shuffled_clips, run_agent
from snap_agent.audio.reader import read_mono
from snap_agent.history.model_selection import get_models_directory
from snap_agent.history.records import RecordFilter, open_records
from snap_agent.model.catalog import find_model_directory
from snap_exporter.adaptation.channels import EmbeddedChannel, is_alerting
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.embeddings import Embedder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.browser import launch_browser
from helpers.console import run_console
from helpers.support import Daemon, find_free_port, send_audiosocket_call

LABEL_COUNT = 5
CODEC2 = "-ar 8000 -c:a libcodec2 -mode 3200 -f codec2"


def write_line_calls(clips, directory):
    """Write one genuine clip of each speaker through the line."""
    genuine = {
        clip.get_tag("speaker") or clip.path: clip for clip in clips if not clip.is_synthetic
    }
    directory.mkdir()
    for index, clip in enumerate(list(genuine.values())[: arguments.speakers]):
        encode = ["ffmpeg", "-v", "error", "-i", clip.path, *arguments.line.split(), "-"]
        decode = ["ffmpeg", "-v", "error", "-i", "-", directory / f"{index:03}.wav"]
        subprocess.run(decode, input=subprocess.check_output(encode), check=True)


def list_false_alarms(*options):
    summaries = run_agent("--model", arguments.model, "--history", history, *options).summaries
    return [summary["input"] for summary in summaries if summary["alerts"]], summaries


def score_probe(agent, port, samples):
    """Send `samples` to the running agent as a call, and return its model and scores."""
    score_count, summary_count = len(agent.wait_for("score", 0)), len(agent.wait_for("summary", 0))
    send_audiosocket_call(port, samples)
    summary = agent.wait_for("summary", summary_count + 1)[-1]
    return summary["model"], [
        score["p_synthetic"] for score in agent.wait_for("score")[score_count:]
    ]


def learn_in_console(page, url, labelled_names):
    with open_records(history) as records:
        rows = records.list_records(RecordFilter(), 10_000)
    for row in rows:
        if row.summary.origin.input in labelled_names:
            page.goto(f"{url}calls/{row.id}")
            page.keyboard.press("g")
            page.wait_for_selector("[data-label=genuine][aria-pressed=true]")
    page.goto(f"{url}learn")
    start_time = time.perf_counter()
    page.click("#start")
    page.wait_for_selector("#learn :is(.comparison, .notice)", timeout=1_800_000)
    print(f"Learning took {time.perf_counter() - start_time:.0f} s. The console shows:")
    print(page.locator("#learn").inner_text(), flush=True)


def measure_catches(clips, original, adapted):
    """Both models have one encoder, so each clip is embedded once. Early exits are not used."""
    graph = original.open_encoder().build_quantized_graph(original.metadata.float_parts)
    clones = [clip for clip in clips if clip.is_synthetic]
    examples = Embedder(graph, original.recipe.block_samples).embed_clips(clones)
    channels = [EmbeddedChannel(e.clip, e.load_pooled()) for e in examples if e.block_count]
    for name, model in ("before", original), ("after", adapted):
        caught_count = sum(is_alerting(model, channel) for channel in channels)
        print(f"Clones caught as recorded, {name}: {format_percent(caught_count, len(clones))}")


parser = create_parser(__doc__)
parser.add_argument("--model", default="starter", metavar="NAME|DIRECTORY")
parser.add_argument("--line", default=CODEC2, help="ffmpeg's output options for the line's codec")
parser.add_argument("--speakers", type=int, default=100, help="calls on the line, one per speaker")
parser.add_argument("--screenshot", type=Path, metavar="FILE.png", help="of the Learn page")
arguments = parser.parse_args()
clips = load_shuffled_clips(arguments.manifest)
with tempfile.TemporaryDirectory() as name:
    calls, history, port = Path(name, "calls"), Path(name, "h.db"), find_free_port()
    write_line_calls(clips, calls)
    alarms, summaries = list_false_alarms("--input", calls, "--keep-audio")
    if len(alarms) < 2 * LABEL_COUNT:
        sys.exit(f"Only {len(alarms)} false alarms. Give more --speakers, or a rougher --line.")
    labelled = alarms[:LABEL_COUNT]
    others = [summary["input"] for summary in summaries if summary["input"] not in labelled]
    probe = read_mono(Path(alarms[-1]))
    flags = "--model", arguments.model, "--history", history, "--input", f"audiosocket://:{port}"
    with Daemon(*flags) as agent, run_console(history) as url, launch_browser() as browser:
        page, before = browser.new_page(), score_probe(agent, port, probe)
        learn_in_console(page, url, labelled)
        page.get_by_role("button", name="Use this model").click()
        agent.wait_for("ready", 2)
        after = score_probe(agent, port, probe)
        if arguments.screenshot:
            page.screenshot(path=arguments.screenshot, full_page=True)
        remaining_alarms, _ = list_false_alarms("--input", *others)
        page.get_by_role("button", name="Switch back").click()
        agent.wait_for("ready", 3)
        restored = score_probe(agent, port, probe)
    for title, count in ("before", len(alarms) - LABEL_COUNT), ("after", len(remaining_alarms)):
        print(f"Other speakers flagged, {title}: {format_percent(count, len(others))}")
    print(f"One live call: {before}, then {after}, then {restored}")
    print(f"Switching back restores the scores exactly: {restored == before}", flush=True)
    directories = find_model_directory(arguments.model), get_models_directory(history) / after[0]
    measure_catches(clips, *map(FittedModel.load, directories))
