"""Parses a column of dates as spreadsheets write them, and rejects ambiguous ones."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
MIN_YEAR, MAX_YEAR = 1971, 2999  # every platform can convert these to a Unix time
_DATE_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/.\s]+)"
    r"(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/.,\s]+(\d{1,4})[t,\s]*"
)
_TIME_PATTERN = re.compile(  # from the colon after the hour
    r"(\d\d(?::\d\d(?:[.,]\d+)?)?)\s*(?:([ap])\.?m\.?)?\s*(z|utc|gmt|[-+]\d\d:?(?:\d\d)?)?"
)


class DateParser:
    """Takes the order of day and month from the column's values that allow only one."""

    def __init__(self, column: Iterable[str]) -> None:
        self._column = column
        self._iso_dates: dict[str, str] = {}  # a column has few distinct days
        self._possible_orders: set[str] | None = None

    def parse_date(self, text: str) -> datetime:
        """Return `text` as a datetime, naive if it has no offset. ValueError says what is wrong."""
        if text[:10].isdecimal() and re.fullmatch(r"1\d{9}(\d{3}|\.\d+)?", text):
            seconds = float(text)  # Unix time, in seconds or milliseconds
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
        moment = None
        if text[:4].isdecimal():
            try:  # noqa: SIM105 (suppress doubles the time for an ISO date)
                moment = datetime.fromisoformat(text)
            except ValueError:
                pass
        moment = moment or self._parse_regional_date(text.lower())
        if not MIN_YEAR <= moment.year <= MAX_YEAR:
            raise ValueError(f"is not between {MIN_YEAR} and {MAX_YEAR}")
        return moment

    def _parse_regional_date(self, text: str) -> datetime:
        date_and_hour, colon, rest = text.partition(":")
        date = date_and_hour.rstrip("0123456789") if colon else text
        if date not in self._iso_dates:
            self._iso_dates[date] = self._convert_to_iso_date(date)
        time = ""
        if colon:
            hour = date_and_hour[len(date) :]
            if not (hour and (match := _TIME_PATTERN.fullmatch(rest))):
                raise ValueError("is not a date")
            minutes, half_day, zone = match.groups("")
            if half_day:
                hour = str(int(hour) % 12 + 12 * (half_day == "p"))
            time = f"T{hour.zfill(2)}:{minutes}{'Z' if zone.isalpha() else zone}"
        try:
            return datetime.fromisoformat(self._iso_dates[date] + time)
        except ValueError:
            raise ValueError("is not a date") from None

    def _convert_to_iso_date(self, text: str) -> str:
        if not (match := _DATE_PATTERN.fullmatch(text)):
            raise ValueError("is not a date")
        first, separator, second, third = match.groups()
        if len(first) == 4 and first.isdigit():
            year, month, day = first, second, third
        elif first.isalpha():
            month, day, year = first, second, third
        elif second.isalpha() or "." in separator or self._is_day_first(int(first), int(second)):
            day, month, year = first, second, third
        else:
            month, day, year = first, second, third
        try:
            return f"{'20' * (len(year) == 2)}{year}-{_parse_month(month):02}-{day:0>2}"
        except ValueError:
            raise ValueError("is not a date") from None

    def _is_day_first(self, first: int, second: int) -> bool:
        if first == second or max(first, second) > 12:
            return first >= second
        if self._possible_orders is None:
            starts = {text[:6] for text in self._column}
            pairs = (re.match(r"(\d\d?)[-/](\d\d?)[-/]", start) for start in starts)
            self._possible_orders = {
                "day first" if int(day_or_month) > 12 else "month first"
                for day_or_month, other in {pair.groups() for pair in pairs if pair}
                if max(int(day_or_month), int(other)) > 12
            }
        if len(self._possible_orders) != 1:
            raise ValueError("is ambiguous: either the day or the month may come first")
        return "day first" in self._possible_orders


def _parse_month(text: str) -> int:
    if text.isdigit():
        return int(text)
    return 1 + [name[: len(text)] for name in MONTH_NAMES].index(text)
