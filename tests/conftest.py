"""Puts the tests on a device: the GPU if there is one, else the simulator. See `support.forking`."""

import os
import sys

import pytest

from support import devices, forking


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    parser.addoption("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))), help="processes")


def pytest_configure(config):
    config.addinivalue_line("markers", "device(**setup): run on a CUDA device; see support.devices.Setup")
    config.addinivalue_line("markers", "gpu: needs real hardware")
    config.addinivalue_line("markers", "slow: takes over 20 seconds, so starts first")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if environment := devices.missing_simulator(config.getoption("--simulate")):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **environment})


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := devices.reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_runtestloop(session):
    if session.config.option.collectonly or session.testsfailed:
        return None
    forking.run(session, session.config.getoption("--jobs"))
    return True
