"""Augmentation presets: named channel conditions for evaluation, random views for training.

No effect depends on the clip's label.
"""

from functools import partial

from numpy.random import Generator

from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.data.augmentation import acoustics, recorded, suppressors, time_stretch
from snap_exporter.data.augmentation.codecs import (
    PHONE_RATE,
    apply_g729,
    apply_gsm,
    create_amr_effect,
    create_codec_effect,
)
from snap_exporter.data.augmentation.effect import Effect
from snap_exporter.data.augmentation.recorded import AcousticLibrary


def _apply_identity(samples: Float32Array, rng: Generator) -> Float32Array:
    return samples


def _chain_effects(*effects: Effect) -> Effect:
    def apply(samples: Float32Array, rng: Generator) -> Float32Array:
        for effect in effects:
            samples = effect(samples, rng)
        return samples

    return apply


def _choose_effect(*effects: Effect) -> Effect:
    return lambda samples, rng: effects[rng.integers(len(effects))](samples, rng)


def _apply_with_probability(probability: float, effect: Effect) -> Effect:
    return lambda samples, rng: effect(samples, rng) if rng.random() < probability else samples


_G711 = create_codec_effect("wav", "pcm_mulaw", PHONE_RATE)
_G722 = create_codec_effect("wav", "g722", SAMPLE_RATE)
_PCM_8KHZ = create_codec_effect("wav", "pcm_s16le", PHONE_RATE)
_ALAW = create_codec_effect("wav", "pcm_alaw", PHONE_RATE)
_NOISE = partial(acoustics.add_stationary_noise, snr_db=(15, 25))

# g723, g729 and webrtc are in no training view, so they measure unseen codecs and suppressors.
CHANNEL_CONDITIONS: dict[str, Effect | None] = {
    "clean": None,
    "g711": _G711,
    "g722": _G722,
    "opus": create_codec_effect("ogg", "libopus", SAMPLE_RATE, 16_000),
    "opus8": create_codec_effect("ogg", "libopus", SAMPLE_RATE, 8_000),
    "mp3": create_codec_effect("mp3", "libmp3lame", SAMPLE_RATE, 32_000),
    "mp3_8khz": create_codec_effect("mp3", "libmp3lame", PHONE_RATE, 16_000),
    "gsm": apply_gsm,
    "amr": create_amr_effect(4),
    "g723": create_codec_effect("wav", "g723_1", PHONE_RATE, 6300),
    "g729": apply_g729,
    "pcm8": create_codec_effect("wav", "pcm_u8", SAMPLE_RATE),
    "loss": acoustics.simulate_packet_loss,
    "noise": _NOISE,
    "room": acoustics.add_reverb,
    "agc": acoustics.apply_agc,
    "rnnoise": _chain_effects(_NOISE, suppressors.apply_rnnoise),
    "webrtc": _chain_effects(_NOISE, suppressors.apply_webrtc_suppressor),
    "stretch": time_stretch.change_tempo_or_pitch,
}


def create_recorded_conditions(library: AcousticLibrary) -> dict[str, Effect]:
    """Return the channel conditions that need `library`. Each ends in sampling at 8 kHz."""
    environments = {
        "recorded_noise": partial(
            recorded.add_recording, recordings=library.noise, snr_db=(12, 12)
        ),
        "music": partial(recorded.add_recording, recordings=library.music, snr_db=(12, 12)),
        "measured_room": partial(
            recorded.apply_room_response, responses=library.room, direct_db=(6, 6)
        ),
        "loudspeaker": partial(recorded.apply_loudspeaker, responses=library.device),
    }
    return {name: _chain_effects(effect, _PCM_8KHZ) for name, effect in environments.items()}


_ROOM = _choose_effect(acoustics.add_reverb, acoustics.add_damped_reverb)
_SUPPRESSOR = _choose_effect(
    suppressors.apply_spectral_suppressor,
    suppressors.apply_spectral_suppressor,
    suppressors.apply_rnnoise,
)
_NARROW_CODEC = _choose_effect(
    _G711,
    _G711,
    _ALAW,
    create_codec_effect("wav", "g726", PHONE_RATE, 16_000, 24_000, 32_000),
    create_codec_effect("ogg", "libopus", PHONE_RATE, 6_000, 8_000, 12_000, compression_level="3"),
    create_codec_effect("ogg", "libopus", SAMPLE_RATE, 6_000, 8_000, compression_level="5"),
    create_codec_effect("mp3", "libmp3lame", PHONE_RATE, 8_000, 16_000, 16_000),
    create_codec_effect("mp3", "libmp3lame", PHONE_RATE, 8_000, 16_000, 32_000),
)
_LOW_RATE_CODEC = _choose_effect(
    apply_gsm,
    create_amr_effect(3, 4, 5, 7),
    create_amr_effect(3, 4, 5, 7),
    create_codec_effect("ogg", "libopus", SAMPLE_RATE, 8_000, 9_000, compression_level="5"),
    create_codec_effect("ogg", "libopus", PHONE_RATE, 8_000, 12_000, compression_level="5"),
)
_WIDE_CODEC = _choose_effect(
    _apply_identity,
    _apply_identity,
    _choose_effect(_G722, _G722, create_codec_effect("wav", "pcm_u8", SAMPLE_RATE)),
    create_codec_effect("mp3", "libmp3lame", SAMPLE_RATE, 16_000, 24_000, 32_000, 64_000),
    create_codec_effect(
        "ogg", "libopus", SAMPLE_RATE, 10_000, 12_000, 16_000, 24_000, compression_level="5"
    ),
)
# Channels and microphones may invert polarity, so the model must not depend on it.
_POLARITY = _apply_with_probability(0.5, lambda samples, rng: -samples)


def _build_microphone_effect(room: float, background: float, suppression: float) -> Effect:
    """Return the effects that precede the first codec. Each argument is a probability."""
    return _chain_effects(
        _POLARITY,
        _apply_with_probability(0.2, acoustics.perturb_speed),
        _apply_with_probability(room, _ROOM),
        _apply_with_probability(background, partial(acoustics.add_background, snr_db=(10, 35))),
        _apply_with_probability(0.07, acoustics.apply_clipping),
        acoustics.randomize_level,
        _apply_with_probability(suppression, _SUPPRESSOR),
        _apply_with_probability(0.12, acoustics.apply_agc),
    )


_HANDSET = _apply_with_probability(0.3, acoustics.apply_handset_filter)
_LOSS = _apply_with_probability(0.1, acoustics.simulate_packet_loss)
# 16-bit quantization noise fills the band above a narrowband codec's cutoff.
_RECORDER = _apply_with_probability(0.35, create_codec_effect("wav", "pcm_s16le", SAMPLE_RATE))
_TELEPHONE = _chain_effects(_HANDSET, _choose_effect(_G711, _G711, _ALAW, _PCM_8KHZ), _RECORDER)
_ANY_BAND = _chain_effects(acoustics.randomize_level, _apply_with_probability(0.5, _TELEPHONE))
_NEW_VOICE = _chain_effects(_POLARITY, _apply_with_probability(0.4, acoustics.perturb_speed))

_SIMULATED_VIEWS: dict[str, Effect | None] = {
    "clean": None,
    "telephone": _chain_effects(_NEW_VOICE, acoustics.randomize_level, _TELEPHONE),
    "compressed": _chain_effects(
        _NEW_VOICE, acoustics.randomize_level, _HANDSET, _LOW_RATE_CODEC, _RECORDER
    ),
    "stretched": _chain_effects(_POLARITY, time_stretch.change_tempo_or_pitch, _ANY_BAND),
    "narrowband": _chain_effects(
        _build_microphone_effect(room=0.15, background=0.3, suppression=0.1),
        _apply_with_probability(0.15, _WIDE_CODEC),
        _HANDSET,
        _NARROW_CODEC,
        _LOSS,
        _RECORDER,
    ),
    "wideband": _chain_effects(
        _build_microphone_effect(room=0.45, background=0.5, suppression=0), _WIDE_CODEC, _LOSS
    ),
    "mobile": _chain_effects(
        _build_microphone_effect(room=0.1, background=0.2, suppression=0.1),
        _HANDSET,
        _choose_effect(apply_gsm, create_amr_effect(0, 2, 4, 5, 7, 7)),
        _apply_with_probability(0.3, _NARROW_CODEC),
        _RECORDER,
    ),
    "suppressed": _chain_effects(
        _apply_with_probability(0.2, _ROOM),
        _apply_with_probability(0.85, partial(acoustics.add_background, snr_db=(5, 28))),
        acoustics.randomize_level,
        _SUPPRESSOR,
        _choose_effect(_apply_identity, _WIDE_CODEC, _WIDE_CODEC, _G711),
    ),
    "revoiced": _chain_effects(acoustics.perturb_speed, _choose_effect(_apply_identity, _G711)),
}
RECORDED_VIEWS = ("noisy", "reverberant")  # those that depend on an acoustic library


def create_background_effect(library: AcousticLibrary | None) -> Effect:
    """Return an effect that adds noise or music: mostly from `library`, else simulated."""
    snr_db = 5, 24
    simulated = partial(acoustics.add_background, snr_db=snr_db)
    if library is None:
        return simulated
    noise, music = (
        partial(recorded.add_recording, recordings=recordings, snr_db=snr_db, max_stretch=1.5)
        for recordings in (library.noise, library.music)
    )
    return _choose_effect(noise, noise, noise, music, simulated, simulated)


def create_room_effect(library: AcousticLibrary | None) -> Effect:
    """Return an effect that adds a room or a loudspeaker: mostly from `library`, else simulated."""
    if library is None:
        return _ROOM
    room = partial(
        recorded.apply_room_response, responses=library.room, direct_db=(0, 14), max_stretch=1.5
    )
    loudspeaker = partial(recorded.apply_loudspeaker, responses=library.device)
    speakerphone = _chain_effects(loudspeaker, _apply_with_probability(0.5, room))
    return _choose_effect(room, room, room, _ROOM, speakerphone)


def create_views(library: AcousticLibrary | None = None) -> dict[str, Effect | None]:
    """Return the augmentation of each training view, by name."""
    background, room = create_background_effect(library), create_room_effect(library)
    environments = (
        _chain_effects(_apply_with_probability(0.1, room), background),
        _chain_effects(room, _apply_with_probability(0.15, _NOISE)),
    )
    return _SIMULATED_VIEWS | {
        view: _chain_effects(_NEW_VOICE, environment, _ANY_BAND)
        for view, environment in zip(RECORDED_VIEWS, environments, strict=True)
    }


# For `snap-model adapt`, which must run without the train extra.
ADAPTATION_AUGMENTATIONS = [
    _chain_effects(_HANDSET, _NARROW_CODEC),
    _chain_effects(
        _apply_with_probability(0.5, _ROOM), _apply_with_probability(0.5, _NOISE), _WIDE_CODEC
    ),
]
