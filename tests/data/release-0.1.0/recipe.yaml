format_version: 1
encoders:
- backbone: backbone
  layers:
  - 1
  - 2
  neurons: []
  revision: null
pooling:
- mean
lowpass_hz: null
block_s: 1.0
window_blocks: 4
float_parts: []
views:
- clean
- narrowband
- wideband
skip: {}
nulled:
- 5
- 1
- 20
regularisation:
- 0.0003
- 0.003
- 0.03
false_alarm_rate: 0.01
