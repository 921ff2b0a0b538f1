# The default model. docs/accuracy.md has the trials behind these choices.
format_version: 2
encoders:
  - backbone: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
    layers: [2]
    neurons: [1, 2, 3]
  - backbone: openai/whisper-base
    revision: e37978b90ca9030d5170a5c07aadb050351a65bb
    layers: [3]
    neurons: [1, 2]
  - backbone: openai/whisper-base
    revision: e37978b90ca9030d5170a5c07aadb050351a65bb
    spectrogram: harmonics
    neurons: [1, 2]
# Above this, what is left of the signal says more about the last resampler than about the voice.
lowpass_hz: 7200
views: [clean, narrowband, wideband, revoiced]
skip:
  # Real clips put through a vocoder are not what a fraudster plays, and they blur the classes.
  kind: [vocoder]
  # Held out, two thirds of its "genuine" windows score among the top 3 % of all genuine ones,
  # against a few of any other source's. Its labels are probably wrong.
  source: [uniaudio]
regularisation: [0.001, 0.003]
