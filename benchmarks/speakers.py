"""Detection and speaker tracking on 8 kHz mono calls with several voices, through the command.

CALLS is a manifest of genuine calls, whose two sides are `ID-agent.*` and `ID-caller.*`. The other
manifests supply the synthetic voices.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scipy.optimize import linear_sum_assignment

from harness import SAMPLE_RATE, format_percent, load_shuffled_clips, normalize_level, run_agent
from snap_agent.audio.reader import read_mono
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory

CLONE_S, TAKEOVER_LEAD_S, TURN_RANGE_S, PAUSE_RANGE_S = 14, 16, (1.5, 3.5), (0.2, 0.6)
OVERLAP_FRACTION, MEETING_S, FRAME_SAMPLES = 0.1, 3600, 160
MIXED_SCENARIOS = {  # the count of genuine callers, and how one turn follows another
    "alone": (0, "pause"),
    "beside one caller": (1, "pause"),
    "beside three callers": (3, "pause"),
    "beside one, no pauses": (1, "no pause"),
    "beside one, 10 % overlap": (1, "overlap"),
}
SCENARIOS = [*MIXED_SCENARIOS, "takeover", "takeover by imitation", "genuine calls", "meeting"]


def find_speech_runs(samples):
    gate = SegmenterFactory(FRAME_SAMPLES * 25).create_gate()
    return [run for block in gate.push(samples) for run in block.runs]


def mark_speech(samples):
    is_speech = np.zeros(len(samples), bool)
    for start, end in find_speech_runs(samples):
        is_speech[start:end] = True
    return is_speech


def read_speech(paths):
    """Return the clips' speech without its pauses, joined and at a telephone's level."""
    clips = [samples[mark_speech(samples)] for samples in map(read_mono, paths)]
    return np.concatenate([normalize_level(speech) for speech in clips if speech.size] or [[]])


def load_voices(manifests, voice_count):
    """Return the speech of clones, and (genuine, clone) pairs that share a speaker id."""
    clone_paths, genuine_paths = defaultdict(list), defaultdict(list)
    for clip in load_shuffled_clips(*manifests):
        source, speaker, generator = map(clip.get_tag, ("source", "speaker", "generator"))
        if speaker and clip.is_synthetic:
            clone_paths[speaker, generator, source].append(clip.path)
        elif speaker:
            genuine_paths[speaker].append(clip.path)
    clones, imitations = [], []
    for (speaker, *_), paths in clone_paths.items():
        speech = read_speech(paths[:6])[: CLONE_S * SAMPLE_RATE]
        if len(speech) == CLONE_S * SAMPLE_RATE:
            clones.append(speech)
        if len(speech) >= 6 * SAMPLE_RATE and len(imitations) < voice_count:
            original = read_speech(genuine_paths[speaker][:4])[: TAKEOVER_LEAD_S * SAMPLE_RATE]
            if len(original) >= 6 * SAMPLE_RATE:
                imitations.append((original, speech))
    return clones[:voice_count], imitations


def join_turns(clone, callers, transition, rng):
    """Return a call in which the callers and then the clone take turns, and the clone's mask."""
    voices, offsets, turns, position = [*callers, clone], [0] * (len(callers) + 1), [], 0
    gains = 10 ** (rng.uniform(-3, 3, len(voices)) / 20)
    while offsets[-1] < len(clone):
        for index, voice in enumerate(voices):
            length = round(rng.uniform(*TURN_RANGE_S) * SAMPLE_RATE)
            length = min(length, len(clone) - offsets[-1]) if voice is clone else length
            turn = voice.take(offsets[index] + np.arange(length), mode="wrap")
            turns.append((position, gains[index] * turn, voice is clone))
            pause = round(rng.uniform(*PAUSE_RANGE_S) * SAMPLE_RATE)
            gaps = {"pause": pause, "no pause": 0, "overlap": -round(OVERLAP_FRACTION * length)}
            offsets[index] += length
            position += length + gaps[transition]
    call = np.zeros(max(start + len(turn) for start, turn, _ in turns))
    is_clone = np.zeros(len(call), bool)
    for start, turn, flag in turns:
        call[start : start + len(turn)] += turn
        is_clone[start : start + len(turn)] |= flag
    return call, is_clone


def join_takeover(genuine, clone):
    call = np.concatenate([genuine, np.zeros(SAMPLE_RATE // 4), clone])
    return call, np.arange(len(call)) >= len(call) - len(clone)


def score_calls(calls, model):
    with tempfile.TemporaryDirectory() as directory:
        for index, samples in enumerate(calls):
            narrowband = soxr.resample(samples, SAMPLE_RATE, 8000).clip(-1, 1)
            soundfile.write(Path(directory, f"{index:05}.wav"), narrowband, 8000, "PCM_16")
        summaries = run_agent("--model", model, "--input", directory).summaries
    return sorted(summaries, key=lambda summary: summary["input"])


def report_detection(scenario, calls, model):
    """An alert counts only if it comes after the clone has begun."""
    summaries, delays_s = score_calls([call for call, _ in calls], model), []
    for (_, is_clone), summary in zip(calls, summaries, strict=True):
        if clone_samples := is_clone[: round((summary["first_alert_s"] or 0) * SAMPLE_RATE)].sum():
            delays_s.append(clone_samples / SAMPLE_RATE)
    print(
        f"{scenario}: {format_percent(len(delays_s), len(calls))} caught, after a median of "
        f"{np.median(delays_s):.1f} s of the clone's speech",
        flush=True,
    )


def measure_confusion(sides, summary):
    """Return the frames given to the wrong speaker, and all frames, where one side speaks alone."""
    is_speech = np.array([mark_speech(side)[::FRAME_SAMPLES] for side in sides])
    is_alone = is_speech & (is_speech.sum(axis=0) == 1)
    counts = np.zeros((len(summary["speakers"]), len(sides)))
    for row, speaker in zip(counts, summary["speakers"], strict=True):
        for start, end in np.rint(np.array(speaker["spans"]) * SAMPLE_RATE / FRAME_SAMPLES):
            row += is_alone[:, int(start) : int(end)].sum(axis=1)
    return counts.sum() - counts[linear_sum_assignment(-counts)].sum(), counts.sum()


def report_genuine_calls(calls, model):
    summaries = score_calls([sum(sides) for sides in calls], model)
    wrong_count, frame_count = np.sum(list(map(measure_confusion, calls, summaries)), axis=0)
    counts = np.bincount([len(summary["speakers"]) for summary in summaries], minlength=3)
    print(
        f"genuine calls: {sum(summary['alerts'] for summary in summaries)} alerts, "
        f"{sum(summary['review'] for summary in summaries)} for review, two speakers in "
        f"{format_percent(counts[2], len(calls))} (calls by speaker count: {counts.tolist()}), "
        f"{100 * wrong_count / frame_count:.1f} % of speech given to the wrong speaker",
        flush=True,
    )


def report_meeting(calls, model):
    meeting = np.concatenate([sum(sides) for sides in calls])[: MEETING_S * SAMPLE_RATE]
    [summary] = score_calls([meeting], model)
    print(
        f"meeting of {summary['audio_s'] / 60:.0f} min: {summary['alerts']} alerts, "
        f"{len(summary['speakers'])} speakers"
    )


def load_genuine_calls(clips):
    """Return both sides of each call that has two, padded to one length."""
    paths = defaultdict(list)
    for clip in clips:
        paths[clip.path.stem.rpartition("-")[0]].append(clip.path)
    calls = [list(map(read_mono, sides)) for sides in paths.values() if len(sides) == 2]
    return [
        [np.pad(side, (0, max(map(len, sides)) - len(side))) for side in sides] for sides in calls
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=Path)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--voices", type=int, default=40)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS)
    arguments = parser.parse_args()
    clones, imitations = load_voices(arguments.manifests, arguments.voices)
    sides, caller_paths = load_shuffled_clips(arguments.calls), defaultdict(list)
    for clip in sides:
        if clip.path.stem.endswith("-caller"):
            caller_paths[clip.get_tag("speaker")].append(clip.path)

    def draw_callers(count, rng):
        speakers = rng.choice(list(caller_paths), count, replace=False)
        return [read_speech([rng.choice(caller_paths[speaker])]) for speaker in speakers]

    for scenario in arguments.scenario or SCENARIOS:
        rng = np.random.default_rng(0)
        if scenario in MIXED_SCENARIOS:
            count, transition = MIXED_SCENARIOS[scenario]
            calls = [
                join_turns(clone, draw_callers(count, rng), transition, rng) for clone in clones
            ]
        elif scenario == "takeover":
            lead_samples = TAKEOVER_LEAD_S * SAMPLE_RATE
            leads = (np.resize(*draw_callers(1, rng), lead_samples) for _ in clones)
            calls = list(map(join_takeover, leads, clones))
        elif scenario == "takeover by imitation":
            calls = [join_takeover(*pair) for pair in imitations]
        else:
            report = report_meeting if scenario == "meeting" else report_genuine_calls
            report(load_genuine_calls(sides), arguments.model)
            continue
        report_detection(scenario, calls, arguments.model)


if __name__ == "__main__":
    main()
