"""--keep-audio: the audio of calls that alerted or need review, beside the history."""
