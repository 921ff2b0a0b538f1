"""Waits for a condition. Imports nothing of the project, so the Windows tests can use it."""

import time

TIMEOUT_S = 60  # bounds a hang; no test asserts on elapsed time


def wait_until(condition, description):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timeout waiting for {description}"
        time.sleep(0.02)
    return result
