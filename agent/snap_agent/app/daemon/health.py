"""Decides when a change of the agent's health is reported."""

from collections.abc import Mapping

DEBOUNCE_S = 2.0


class HealthDebouncer:
    """Reports a change in the set of failing inputs and outputs once it has lasted DEBOUNCE_S."""

    def __init__(self) -> None:
        self._reported_names: set[str] = set()
        self._change_times: dict[str, float] = {}  # of names that differ from those reported

    def should_report(self, failures: Mapping[str, str], time_s: float) -> bool:
        """Return whether to report `failures`, which are current at the monotonic `time_s`."""
        self._change_times = {
            name: self._change_times.get(name, time_s)
            for name in failures.keys() ^ self._reported_names
        }
        if time_s - min(self._change_times.values(), default=time_s) < DEBOUNCE_S:
            return False
        self._reported_names, self._change_times = set(failures), {}
        return True
