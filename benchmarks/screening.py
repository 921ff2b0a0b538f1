"""Known prompts, recurring audio, echo and spans, on calls made from labelled clips."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from harness import (
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    format_percent,
    load_shuffled_clips,
    normalize_level,
    run_agent,
    write_wav,
)
from snap_agent import Detector, Skipped
from snap_agent.audio.reader import read_mono
from snap_exporter.data.augmentation.presets import CHANNEL_CONDITIONS
from snap_exporter.parallel import map_clips

PROMPTS = {
    "en-us": "Thank you for calling. Your call may be recorded.",
    "slt": "All of our agents are busy. Please stay on the line.",
    "rms": "Welcome to the bank. For your balance, press one.",
    "awb": "Please have your card number ready before we begin.",
    "en-gb+f3": "We will never ask you for your full password.",
}
SENTENCE = (
    "thank you for your patience please call us back the bank will never close this account all of "
    "our cards may be blocked press two to stay safe we have a number ready before we record it"
)
CODECS = ("g711", "gsm", "opus")


def synthesize_speech(voice, text):
    wav = directory / "said.wav"
    speaker = (
        ["espeak-ng", "-v", voice, "-w", wav]
        if "en" in voice
        else ["flite", "-voice", voice, "-o", wav, "-t"]
    )
    subprocess.run([*speaker, text], check=True)
    return normalize_level(read_mono(wav))


def synthesize_random_words(index, count):
    words = np.random.default_rng(index).choice(SENTENCE.split(), count)
    return synthesize_speech(list(PROMPTS)[index % len(PROMPTS)], " ".join(words))


def simulate_call(index, has_prompt):
    rng, speech = np.random.default_rng(index), normalize_level(read_mono(clips[index].path))
    prompt = prompts[index % len(prompts)] * np.float32(rng.uniform(0.5, 1.5))
    speech = np.insert(speech, rng.integers(len(speech)), prompt if has_prompt else [])
    return CHANNEL_CONDITIONS[CODECS[index % len(CODECS)]](speech, rng)


def score_samples(detector, samples):
    stream = detector.stream(SAMPLE_RATE, 1 if samples.ndim == 1 else 2)
    return stream.push(samples) + stream.close()


def measure_known_prompts():
    with_prompts = Detector(threads=1, ignore=directory / "prompts")
    is_clone = np.array([clip.is_synthetic for clip in clips[:100]])
    alerted = {}
    for title, has_prompt in ("without the prompts", False), ("with them, ignored", True):
        results = map_clips(
            lambda n, has_effect=has_prompt: score_samples(
                with_prompts, simulate_call(n, has_effect)
            )[-1],
            range(100),
            title,
        )
        summaries = list(results)
        alerted[has_prompt] = flagged = np.array([bool(summary.alerts) for summary in summaries])
        genuine, clones = (
            format_percent(flagged[mask].sum(), mask.sum()) for mask in (~is_clone, is_clone)
        )
        print(f"{title}: genuine flagged {genuine}, clones caught {clones}")
    print(
        "genuine calls flagged only with a prompt:",
        (alerted[True] & ~alerted[False] & ~is_clone).sum(),
    )
    prompt_voice_speech = np.concatenate([synthesize_random_words(n, 60) for n in range(30)])
    speech, factory = (
        np.append(concatenate_speech(arguments.manifest, 3600), prompt_voice_speech),
        with_prompts.factory,
    )
    segmenter = factory.create_segmenter(factory.create_origin(""), "pcm")
    items = [
        item
        for chunk in np.array_split(speech, 4000)
        for item in segmenter.push_samples(chunk[:, None], SAMPLE_RATE)
    ]
    skipped = [item for item in items if isinstance(item, Skipped)]
    minutes = len(speech) / SAMPLE_RATE / 60, len(prompt_voice_speech) / SAMPLE_RATE / 60
    print("{:.0f} min of other speech, {:.0f} in the prompts' voices:".format(*minutes), skipped)


def measure_many_prompts():
    (prompt_directory := directory / "many").mkdir()
    for index in range(200):
        write_wav(prompt_directory / f"{index}.wav", synthesize_random_words(index, 14))
    wav = write_wav(directory / "a.wav", concatenate_speech(arguments.manifest, arguments.seconds))
    run_agent("--input", wav, "--end", 3)
    plain, with_prompts = (
        run_agent("--input", wav),
        run_agent("--input", wav, "--ignore", prompt_directory),
    )
    print(f"plain: {plain}")
    print(f"200 prompts: {with_prompts}; {with_prompts.total_s / plain.total_s - 1:.0%} slower")


def measure_recurring():
    (calls := directory / "calls").mkdir()
    for count in 100, 1000:
        for index in range(len(list(calls.iterdir())), count):
            write_wav(calls / f"{index}.wav", simulate_call(index, has_prompt=True))
        started, output_directory = time.perf_counter(), directory / f"found{count}"
        subprocess.run(
            [
                Path(sys.executable).with_name("snap-model"),
                "prompts",
                calls,
                "--out",
                output_directory,
            ],
            check=True,
        )
        print(f"{count} calls: {time.perf_counter() - started:.1f} s")
        finder = Detector(ignore=directory / "prompts")
        matched = [
            {Path(e.prompt).name for e in finder.scan(f) if isinstance(e, Skipped)}
            for f in output_directory.iterdir()
        ]
        print("they are:", sorted(map(sorted, matched)), flush=True)


def measure_echo():
    detector = Detector(threads=1)
    clones, genuine_clips = (
        [c for c in clips if c.is_synthetic == is_synthetic][:40] for is_synthetic in (True, False)
    )

    def detect_alerts(index, has_echo):
        """Return whether each channel alerts. The genuine speaker overlaps the end of the clone."""
        rng = np.random.default_rng(index)
        far, near = (
            normalize_level(read_mono(pool[index].path)) for pool in (clones, genuine_clips)
        )
        near_start = int(len(far) * rng.uniform(0.5, 1))
        stereo = np.zeros((max(len(far), near_start + len(near)) + SAMPLE_RATE, 2), np.float32)
        stereo[: len(far), 0], stereo[near_start : near_start + len(near), 1] = far, near
        delay = round(SAMPLE_RATE * np.geomspace(0.001, 0.4, len(clones))[index])
        echoes = lfilter([0.5, 0.3, -0.2], [1, -0.4], np.pad(stereo, ((delay, 0), (0, 0))), axis=0)
        echoes = (
            echoes[: len(stereo)]
            * stereo.std(axis=0)
            / echoes.std(axis=0)
            * 10 ** (rng.uniform(-30, -10) / 20)
        )
        summaries = score_samples(detector, stereo + has_echo * echoes[:, ::-1])
        return [bool(summary.alerts) for summary in summaries if hasattr(summary, "verdict")]

    for has_echo in False, True:
        results = map_clips(
            lambda n, has_effect=has_echo: detect_alerts(n, has_effect), range(len(clones)), "echo"
        )
        true_positive_count, false_positive_count = np.sum(list(results), axis=0)
        print(
            f"echo {has_echo}: of {len(genuine_clips)}, {true_positive_count} clones and "
            f"{false_positive_count} people flagged"
        )


def measure_spans():
    detector, voices = Detector(threads=1), defaultdict(list)
    for clip in clips:
        voices[clip.is_synthetic and clip.get_tag("generator")].append(clip)
    genuine_clips = voices.pop(False)
    generator_pools = [
        generator_clips for generator_clips in voices.values() if len(generator_clips) >= 4
    ][:30]

    def compute_span_iou(index):
        rng, turns = np.random.default_rng(index), []
        for turn in range(6):
            is_clone = (turn + index) % 2
            pool = generator_pools[index] if is_clone else genuine_clips[20 * index :]
            speech = np.concatenate(
                [normalize_level(read_mono(c.path)) for c in pool[turn // 2 :][:2]]
            )
            turns.append((speech[: rng.integers(3 * SAMPLE_RATE, 8 * SAMPLE_RATE)], is_clone))
        truth = np.concatenate([np.full(len(speech), is_clone, bool) for speech, is_clone in turns])
        predicted = np.zeros_like(truth)
        for start_s, end_s in score_samples(
            detector, np.concatenate([samples for samples, _ in turns])
        )[-1].spans:
            predicted[round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)] = True
        return (predicted & truth).sum() / (predicted | truth).sum() if predicted.any() else None

    overlaps = [
        iou
        for iou in map_clips(compute_span_iou, range(len(generator_pools)), "spans")
        if iou is not None
    ]
    quartiles = np.quantile(overlaps, [0.25, 0.5, 0.75]).round(2)
    print(f"{len(overlaps)} of {len(generator_pools)} calls alerted; quartiles of IoU: {quartiles}")


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (
        measure_known_prompts,
        measure_many_prompts,
        measure_recurring,
        measure_echo,
        measure_spans,
    )
}
parser = create_parser(__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--seconds", type=int, default=600, help="of speech, for timing many prompts")
arguments = parser.parse_args()
clips = load_shuffled_clips(arguments.manifest)
with tempfile.TemporaryDirectory() as name:
    (directory := Path(name)).joinpath("prompts").mkdir()
    prompts = [synthesize_speech(*item) for item in PROMPTS.items()]
    for voice, prompt in zip(PROMPTS, prompts, strict=True):
        write_wav(directory / "prompts" / f"{voice}.wav", prompt)
    for part in arguments.parts:
        PARTS[part]()
        sys.stdout.flush()
