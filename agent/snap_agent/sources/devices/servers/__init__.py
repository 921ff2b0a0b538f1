"""The sound servers: PulseAudio or pipewire-pulse on Linux, and WASAPI on Windows."""
