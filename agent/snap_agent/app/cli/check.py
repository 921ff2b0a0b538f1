"""--check and --list-devices."""

import json
import logging
import shutil
import time
from textwrap import fill

import numpy as np

from snap_agent.app.api.detector import Detector
from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.detector_factory import create_detector
from snap_agent.errors import InputError, SnapError
from snap_agent.formatting.text import (
    escape_control_characters,
    format_operating_points,
    format_operating_points_legend,
)
from snap_agent.sources.devices.capture_process import list_device_names
from snap_agent.units import SAMPLE_RATE

log = logging.getLogger(__name__)

DEVICE_TYPES = ("mic", "loopback")
SECRET_SETTINGS = ("token", "webhook", "webhook_secret", "hook")  # each can hold a credential
TIMED_BLOCK_COUNT = 8
MIN_REAL_TIME_FACTOR = 2.0  # enough for both channels of one call


def list_devices() -> int:
    """Print each capture device as an input name. Return 0, or 1 if there is none."""
    has_devices = False
    for device_type in DEVICE_TYPES:
        try:
            for name in dict.fromkeys(list_device_names(device_type)):
                has_devices = True
                print(escape_control_characters(f"{device_type}:{name}"))
        except InputError as error:
            log.warning("%s: %s", device_type, error)
    return 0 if has_devices else 1


def run_checks(settings: Settings, origins: dict[str, str]) -> int:
    """Print where each setting in `origins` came from, and each check's result.

    Return 1 only if the model fails: files need no devices.
    """
    for key, origin in origins.items():
        value = getattr(settings, key)
        text = (
            "(not shown)"
            if value and key in SECRET_SETTINGS
            else json.dumps(value, ensure_ascii=False)
        )
        _print_result("ok", "setting", f"{key}: {text}, from {origin}")
    _print_result("ok", "setting", f"{'all others' if origins else 'all'} are the defaults")
    try:
        detector = create_detector(settings)
    except SnapError as error:
        detector = None
        _print_result("FAIL", "model", str(error))
    is_model_usable = detector and _check_model(detector, settings)
    for device_type in DEVICE_TYPES:
        try:
            names = list_device_names(device_type)
            _print_result("ok", device_type, ", ".join(dict.fromkeys(names)))
        except InputError as error:
            _print_result("note", device_type, str(error))
    if detector and (trade_off := detector.model.contract.trade_off):
        rows = format_operating_points(trade_off)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        print(
            "",
            *map(escape_control_characters, lines),
            "",
            fill(format_operating_points_legend(trade_off), 100),
            sep="\n",
        )
    return 0 if is_model_usable else 1


def _check_model(detector: Detector, settings: Settings) -> bool:
    model = detector.model
    _print_result("ok", "model", f"{model.contract.name}, alerting above {detector.threshold:.2f}")
    if model.provider == "cpu" and settings.provider == "auto" and shutil.which("nvidia-smi"):
        _print_result(
            "note", "provider", "cpu, though there is a GPU driver; --provider cuda says why"
        )
    else:
        _print_result("ok", "provider", model.provider)
    block = np.random.default_rng(0).standard_normal(model.contract.block_samples, np.float32)
    model.score_blocks([block], [], [[0]])
    start_time = time.perf_counter()
    model.score_blocks([block] * TIMED_BLOCK_COUNT, [], [[0]])
    speed = TIMED_BLOCK_COUNT * len(block) / SAMPLE_RATE / (time.perf_counter() - start_time)
    if speed < MIN_REAL_TIME_FACTOR:
        fix = "close other programs, raise --threads, or use a smaller model"
        _print_result("FAIL", "speed", f"{speed:.1f} times real time, too slow for a call; {fix}")
        return False
    _print_result("ok", "speed", f"{speed:.0f} times real time")
    return True


def _print_result(state: str, subject: str, message: str) -> None:
    print(f"{state:<5} {subject:<9} {escape_control_characters(message)}")
