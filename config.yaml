# Every setting, at its default. Flags override this file.
#
# Give it with --config FILE, or copy it to your configuration directory to have it read always:
#   Linux ~/.config/snap-agent/, macOS ~/Library/Application Support/snap-agent/,
#   Windows %LOCALAPPDATA%\snap-agent\
# It overrides the machine-wide file, which docs/administration.md describes.
# A config.yaml in the current directory is never read unasked, because it can name a hook to run.
format_version: 1

# Files, directories, "-", mic[:NAME], loopback[:NAME], app:auto, app:NAME,
# rtp://, audiosocket:// and ws:// sources.
inputs: []
# A shipped model's name, or an .onnx file from snap-model.
model: starter
# Alert when the running evidence is above this, between 0 and 1. null: the model's own.
threshold: null
# Or the share of genuine calls that may be flagged, such as 0.02. --check shows what each costs.
false_alarm_rate: null
# auto (CUDA where it works, else the CPU), cuda or cpu.
provider: auto
# Threads for the model. 0: one a core, at most 16.
threads: 0
# A directory of clips, with a subdirectory for each generator. Alerts then name the closest.
references: null
# Files and directories with your own greetings and hold messages, which are then left out.
ignore: []
# A recorder's CSV export, whose rows are joined to recordings by file name.
metadata: null
# Score only these channels, counted from 0, and only from start to end, in seconds.
channel: []
start: 0
end: null

# For audio with no header: s16le, s16be, s24le, s32le, f32le, u8, mulaw, alaw, g722, gsm,
# g723, g726, g726be, g726le, g729, ilbc or vox.
raw_format: null
raw_rate: null
raw_channels: 1
# The codec of RTP in a capture that no SDP describes: NAME[/RATE[/CHANNELS]] for every dynamic
# payload type, or a list such as 96=ilbc,97=l16/16000. Opus and AMR are detected without it.
rtp_codec: null

# Keep reading files and directories as they grow.
follow: false
# A call is over after this long with no RTP, no speech from a device, or no growth of a file.
idle_s: 15
# The most network calls at once, and the most growing files in one directory.
max_streams: 128
# Addresses or CIDR ranges that may send. A listener that is not on loopback needs some.
allow: []
# A secret of 16 or more letters, digits, - or _. ws:// then demands it, and needs no allow list.
token: null

# Write JSON Lines even to a terminal.
json: false
# How often a run on live inputs writes a heartbeat event.
heartbeat_s: 15
# Append the events to this file. It rotates at log_max_mb, keeping log_backups older files.
log_file: null
log_max_mb: 10
log_backups: 5
# Show a desktop notification for each alert and failure, and wait for absent devices.
notify: false
# A program and its arguments, run with each alert's JSON on its standard input. No shell.
hook: []
hook_timeout_s: 10
# POST each alert, summary and change of health to this https:// URL (http:// on loopback only).
webhook: null
# The key that signs them: whsec_ and then the output of `openssl rand -base64 32`.
webhook_secret: null
# Send the same events as RFC 5424: local, a socket's path, udp://HOST[:PORT] or tcp://HOST[:PORT].
syslog: null
# Write the summaries to this .csv file.
csv: null
# Write this .html report when the run ends. It holds audio only with report_audio.
report: null
report_audio: false
# Keep summaries and alerts in this SQLite file, and score no recording twice.
history: null
# Sets the retention that the history file stores: older rows are deleted. null keeps the file's
# retention, which is 365 days in a new file.
history_days: null
# Store the audio of calls that alert or need review beside the history, for `snap-agent console`.
# Recording a call may need each party's consent. Without `history`, the default one is used.
keep_audio: false
# Set the audio's retention and total size, which the history file stores: the oldest audio is
# deleted, except that of labelled calls. null keeps the file's, which are 30 and 10000 at first.
audio_days: null
audio_max_mb: null
# Exit with status 3 if anything alerted.
fail_on_alert: false
# Print a traceback with each error, for a bug report.
verbose: false
