"""Configures real softphones."""

import socket
from pathlib import Path

from helpers.support import find_free_port, require_dependency, run_ffmpeg

BARESIP_MODULES = Path("/usr/lib/baresip/modules")


def configure_baresip(directory, speech_wav, duration_s=60, player="aubridge,a", extra_config=""):
    """Return the SIP address of a baresip that plays `speech_wav` and records both directions.

    Its user name is that of `directory`. It hangs up at the end of the file, or after `duration_s`.
    If `speech_wav` is None, it uses the microphone.
    """
    require_dependency(BARESIP_MODULES.is_dir(), "Debian's baresip")
    (directory / "recordings").mkdir(parents=True)
    address = f"127.0.0.1:{find_free_port(socket.SOCK_DGRAM)}"
    source = "alsa,default"
    if speech_wav:
        options = f"-ar 8000 -t {duration_s}"
        source = f"aufile,{run_ffmpeg(speech_wav, directory / 'voice.wav', options)}"
    sip_address = f"sip:{directory.name}@{address}"
    (directory / "accounts").write_text(f"<{sip_address}>;regint=0;answermode=auto\n")
    (directory / "config").write_text(
        f"sip_listen {address}\nnet_interface 127.0.0.1\nmodule_path {BARESIP_MODULES}\n"
        f"audio_source {source}\n"
        f"audio_player {player}\naudio_alert aubridge,ring\nsnd_path {directory}/recordings\n"
        "module g711.so\nmodule aufile.so\nmodule aubridge.so\nmodule sndfile.so\n"
        f"module_app account.so\nmodule_app menu.so\n{extra_config}"
    )
    return sip_address
