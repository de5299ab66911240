"""Runs the tests that change their whole process: the simulated device, and Triton's two modes."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def passed(*arguments, **environment):
    """How many tests a run of pytest passed. Fails with its output unless none failed."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=short", "-p", "no:cacheprovider", *arguments],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
    return int(re.findall(r"(\d+) passed", result.stdout)[-1])


def test_the_behavioural_suite_on_a_simulated_device():
    files = "tests/behaviour", "tests/devices/on_device.py", "tests/devices/captured.py"
    assert passed(*files, "--device", "sim", "-p", "tests.devices.thinned") > 120


@needs_triton
def test_triton_in_its_interpreter():
    assert passed("tests/devices/triton_results.py", TRITON_INTERPRET="1") >= 10


@needs_triton
def test_triton_compiles_for_sm_90(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert passed("tests/devices/triton_compiles.py", **environment) == 3
