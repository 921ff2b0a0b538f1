"""Times as users write and read them, in the local time zone."""

import re
import time
from datetime import date, datetime, timedelta

from snap_agent.errors import ConfigError

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
DAYS_AGO = {"today": 0, "yesterday": 1}


def parse_time(text: str) -> float:
    """Return the Unix time for an ISO 8601 date, an age such as 7d, or the start of a named day.

    Raises ConfigError for other text.
    """
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
        return time.time() - float(match[1]) * SECONDS_PER_UNIT[match[2]]
    if text.lower() in DAYS_AGO:
        text = str(date.today() - timedelta(DAYS_AGO[text.lower()]))
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError) as error:
        raise ConfigError(
            f"{text}: is not a time. Give today, yesterday, an age such as 7d or 12h, or a date "
            "such as 2027-01-31."
        ) from error


def format_local_time(epoch_s: float) -> str:
    """Return "Today 14:05", "Yesterday 14:05" or "2027-01-31 14:05"."""
    moment = datetime.fromtimestamp(epoch_s)
    age_days = (date.today() - moment.date()).days
    names = (name.title() for name, days_ago in DAYS_AGO.items() if days_ago == age_days)
    return f"{next(names, moment.date())} {moment:%H:%M}"
