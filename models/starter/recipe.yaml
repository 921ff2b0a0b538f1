# The default model. docs/accuracy.md has the reasons for these choices.
format_version: 8
encoders:
  - backbone: facebook/w2v-bert-2.0
    revision: da985ba0987f70aaeb84a80f2851cfac8c697a7b
    sha256: c9833b4b2f4dad7ad334ddf18df4bb750ce625a20ec658dfd5244a89ea0d1ccb
    # Two to a block: from the second of block 3 to the first of block 5.
    neurons: [6, 7, 8, 9]
pooling: [root_rms]
block_s: 2
window_blocks: 2
exits: [5, 6, 7]
views:
  [clean, compressed, noisy, narrowband, stretched, telephone, wideband, reverberant, mobile, suppressed]
# These limit embedding to about 4 core-hours. Larger fractions would lower the errors.
view_fractions:
  compressed: 0.3
  noisy: 0.37
  narrowband: 0.25
  stretched: 0.17
  telephone: 0.29
  wideband: 0.11
  reverberant: 0.33
  mobile: 0.2
  suppressed: 0.19
skip:
  # Real clips put through a vocoder are not what a fraudster plays, and they blur the classes.
  kind: [vocoder]
  # Held out, many of their "genuine" clips score as clearly synthetic, so are probably mislabelled.
  source: [uniaudio, asr-guided-tts]
# These calls all reached one answering bot.
same_source: ["pgai-*"]
# People heard through a neural denoiser are the commonest false alarm, and there are few to learn from.
emphasis: {line: {denoised: 24}}
nulled: [1]
regularisation: [0.001]
# Half of the 1 % aim, since calls are longer than training clips, and have more chances to stray.
false_alarm_rate: 0.005
memory: 0.2
opening_logit: -2
long_call_margin: 1
long_term_offset: 1
# 0 keeps the shipped speaker network, which was trained with 6000.
speaker_steps: 0
