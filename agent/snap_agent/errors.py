"""Exception types for failures that users can fix, and the message for those that they cannot."""

import logging


class SnapError(Exception):
    """Base class of errors in the user's input. The message names the value and the fix."""


class ConfigError(SnapError):
    """A setting, recipe, manifest or model cannot be used. The commands exit with status 2."""


class TransientError(ConfigError):
    """The model is unavailable, but a retry may succeed. The commands exit with status 75."""


class InputError(SnapError):
    """Audio could not be read."""


def report_internal_error(error: BaseException) -> str:
    """Log the traceback of an unexpected `error` at DEBUG level, and return a one-line message.

    Every catch-all handler calls this, so that a bug is never blamed on the input.
    """
    logging.getLogger(__name__).debug("internal error", exc_info=error)
    return (
        f"internal error: {type(error).__name__}: {error}. Please report this bug in snap-agent; "
        "--verbose prints the traceback."
    )
