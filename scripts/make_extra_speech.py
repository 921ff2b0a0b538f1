"""Generates the starter's supplementary training speech, and a held-out set.

    python scripts/make_extra_speech.py OUT --kokoro-voices node_modules/kokoro-js/voices

Needs `pip install piper-tts`, `npm install kokoro-js`, and Debian's espeak-ng, flite,
asterisk-core-sounds-{en,fr,it,ru}-g722, pocketsphinx-testdata and codec2-examples.

OUT/train.tsv is Opus at 32 kb/s like the corpus, so that the codec does not predict the class.
OUT/heldout.tsv is plain WAV, in voices that are not in OUT/train.tsv.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
import wave
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from snap_agent.audio.reader import read_mono
from snap_agent.units import SAMPLE_RATE
from snap_exporter.backbones.download import limit_hub_timeouts
from snap_exporter.data.augmentation.codecs import encode_audio

OPENINGS = [
    "Good morning,", "Sorry to bother you, but", "As I said yesterday,", "Believe it or not,",
    "Before the weather turns,", "If nobody objects,", "Listen,", "According to the letter,",
    "Well,", "By the end of June,", "Just so you know,", "After a long pause,",
]  # fmt: skip
SUBJECTS = [
    "my brother", "the branch manager", "our youngest neighbour", "a courier", "the whole choir",
    "your accountant", "that judge from Leeds", "the night nurse", "an old fisherman", "Joyce",
]  # fmt: skip
ACTIONS = [
    "will move four thousand pounds", "forgot the yellow umbrella", "should check the vouchers",
    "has measured every window", "wants to change the password", "brought fresh bread and cheese",
    "is painting the garage", "never signed the form", "found a huge wooden chest",
]  # fmt: skip
ENDINGS = [
    "before the office closes.", "on the way to the station.", "although it was raining hard.",
    "so please call me back.", "for the third time this month.", "without asking anyone, right?",
    "near the village church.", "and that was the end of it.",
]  # fmt: skip
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def synthesize_espeak(voice, text, wav, rng):
    prosody_flags = ["-s", str(rng.randint(140, 190)), "-p", str(rng.randint(35, 65))]
    subprocess.run(["espeak-ng", "-v", voice, *prosody_flags, "-w", wav, text], check=True)


def synthesize_flite(voice, text, wav, rng):
    subprocess.run(["flite", "-voice", voice, "-t", text, "-o", wav], check=True)


@cache
def load_piper_voice(voice):
    name = f"en/{'/'.join(voice.split('-'))}/{voice}.onnx"
    config = hf_hub_download("rhasspy/piper-voices", f"{name}.json")
    return PiperVoice.load(hf_hub_download("rhasspy/piper-voices", name), config)


def synthesize_piper(voice, text, wav, rng):
    with wave.open(str(wav), "wb") as file:
        load_piper_voice(voice).synthesize_wav(text, file)


@cache
def load_kokoro_model():
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    session = onnxruntime.InferenceSession(hf_hub_download(KOKORO, "onnx/model.onnx"))
    return session, tokenizer["model"]["vocab"]


def synthesize_kokoro(voices, voice, text, wav, rng):
    session, vocabulary = load_kokoro_model()
    sentences = load_piper_voice("en_US-john-medium").phonemize(text)
    tokens = [
        vocabulary[phoneme]
        for sentence in sentences
        for phoneme in sentence
        if phoneme in vocabulary
    ]
    style = np.fromfile(voices / f"{voice}.bin", np.float32).reshape(-1, 1, 256)[len(tokens)]
    inputs = {"input_ids": [[0, *tokens, 0]], "style": style, "speed": np.ones(1, np.float32)}
    with wave.open(str(wav), "wb") as file:
        file.setparams((1, 2, 24_000, 0, "NONE", ""))
        file.writeframes((session.run(None, inputs)[0].clip(-1, 1) * 32767).astype("<i2"))


def generate_synthetic_clips(kokoro_voices, rng):
    """Yields (split, label, voice, generator, samples)."""
    synthesize_with_voices = partial(synthesize_kokoro, kokoro_voices)
    plan = [  # split, generator, synthesis function, clips per voice, voices
        (
            "train",
            "espeak-ng",
            synthesize_espeak,
            5,
            "en-gb en-gb+f2 en-029+m3 en-us+f4 en-us+klatt de+m1",
        ),
        ("train", "flite", synthesize_flite, 20, "kal16 awb"),
        ("train", "piper", synthesize_piper, 40, "en_US-ljspeech-medium en_US-john-medium"),
        (
            "train",
            "kokoro",
            synthesize_with_voices,
            5,
            "af_bella af_sky am_adam am_puck bf_emma bm_lewis",
        ),
        ("heldout", "espeak-ng", synthesize_espeak, 10, "en-us en-gb-scotland+f3 en-gb-x-rp+m7"),
        ("heldout", "flite", synthesize_flite, 15, "slt rms"),
        ("heldout", "piper", synthesize_piper, 30, "en_GB-cori-high"),
        ("heldout", "kokoro", synthesize_with_voices, 5, "af_heart am_michael bf_alice bm_george"),
    ]
    with tempfile.TemporaryDirectory() as directory:
        wav = Path(directory, "clip.wav")
        for split, generator, synthesize, count, voices in plan:
            for voice in voices.split() * count:
                text = " ".join(map(rng.choice, (OPENINGS, SUBJECTS, ACTIONS, ENDINGS)))
                synthesize(voice, text, wav, rng)
                yield split, "spoof", voice, generator, read_mono(wav)


def load_genuine_clips(rng):
    prompts = Path("/usr/share/asterisk/sounds")
    for split, voice in [
        ("train", "fr_CA_f_June"),
        ("train", "it_IT_m_Carlo"),
        ("train", "ru_RU_f_IvrvoiceRU"),
        ("heldout", "en_US_f_Allison"),
    ]:
        files = sorted((prompts / voice).glob("*.g722"))
        three_to_ten_s = [file for file in files if 24_000 < file.stat().st_size < 80_000]
        for file in rng.sample(three_to_ten_s, 30):
            yield split, "bonafide", voice, "", read_mono(file)
    for file in sorted(Path("/usr/share/pocketsphinx/test/data").glob("[cl]*/*.wav")):
        yield "heldout", "bonafide", f"pocketsphinx-{file.parent.name}", "", read_mono(file)
    codec2 = Path("/usr/share/codec2")
    # The other files there are modem signals, or have been through a vocoder.
    names = "big_dog cross forig hts1a hts2a mmt1 morig vk5qi ve9qrp"
    for file in [
        *(codec2 / f"wav/{name}.wav" for name in names.split()),
        *codec2.glob("raw/*.wav"),
    ]:
        yield "heldout", "bonafide", "codec2", "", read_mono(file)[: 10 * SAMPLE_RATE]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--kokoro-voices", type=Path, required=True)
    arguments = parser.parse_args()
    limit_hub_timeouts()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    rows = {"train": [], "heldout": []}
    clips = [*load_genuine_clips(rng), *generate_synthetic_clips(arguments.kokoro_voices, rng)]
    for clip_index, (split, label, voice, generator, samples) in enumerate(clips):
        if split == "train":
            name = f"{clip_index}.opus"
            content = encode_audio(
                samples[: 6 * SAMPLE_RATE], "ogg", "libopus", SAMPLE_RATE, 32_000
            )
        else:
            name, content = (
                f"{clip_index}.wav",
                encode_audio(samples, "wav", "pcm_s16le", SAMPLE_RATE),
            )
        (arguments.output_directory / name).write_bytes(content)
        rows[split].append([name, label, voice, generator, f"{generator or 'debian'}-{voice}"])
    for split, table in rows.items():
        with (arguments.output_directory / f"{split}.tsv").open("w", newline="") as file:
            header = ["path", "label", "speaker", "generator", "source"]
            csv.writer(file, delimiter="\t").writerows([header, *table])


if __name__ == "__main__":
    main()
