# SNAP as published (arXiv 2603.20686). It has no shipped head: fit one with `snap-model fit`.
format_version: 1
encoders:
  - backbone: microsoft/wavlm-large
    revision: c1423ed94bb01d80a3f5ce5bc39f6026a0f4828c
    layers: [8, 22]
