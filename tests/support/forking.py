"""Runs tests in forked children of a parent that has imported torch but never touched CUDA.

An allocator can be installed once in a process, and a fork costs far less than importing torch again.
The tests of one file that ask for the same `Setup` share a child. If it dies, the test that was running
fails and the rest go on in a new one. So nothing may touch CUDA, or compute, while a test file is imported.
"""

import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import deque
from multiprocessing.connection import wait

import pytest
from _pytest.runner import runtestprotocol
from _pytest.warnings import catch_warnings_for_item

from . import devices

SECONDS_PER_TEST = 600


def _groups(items):
    groups = {}
    for item in items:
        setup = devices.setup_of(item)
        alone = (setup and setup.fresh) or item.get_closest_marker("slow")
        groups.setdefault(item.nodeid if alone else (item.path, repr(setup)), []).append(item)
    return deque(sorted(groups.values(), key=lambda group: not group[0].get_closest_marker("slow")))


def _serve(config, items, pipe, crash_log):
    capture = config.pluginmanager.getplugin("capturemanager")
    capture.stop_global_capturing()  # the parent's capture files are shared with every other child
    capture.start_global_capturing()
    faulthandler.enable(crash_log)
    setup = devices.setup_of(items[0])
    if setup and not all(item.get_closest_marker("skip") for item in items):
        devices.prepare(setup)
    for item, following in zip(items, [*items[1:], None], strict=True):
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=crash_log)
        with catch_warnings_for_item(config, item.ihook, "runtest", item):
            reports = runtestprotocol(item, log=False, nextitem=following)
        pipe.send([config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports])


class _Child:
    def __init__(self, config, items):
        self.items = deque(items)
        self.crash_log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _serve(config, items, theirs, self.crash_log)
            except BaseException:
                traceback.print_exc(file=self.crash_log)
                self.crash_log.flush()
            finally:
                os._exit(0)
        theirs.close()

    def end(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.crash_log, self.pipe:
            self.crash_log.seek(0)
            return f"The test process ended with status {status}.\n{self.crash_log.read()}"


def _log(item, reports):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _import_what_most_tests_need():
    import torch._dynamo  # noqa: F401  every optimiser imports it, which takes seconds

    from binpool.alloc import adapter

    adapter.build()


def run(session, jobs):
    config, waiting, running = session.config, _groups(session.items), {}
    config._tmp_path_factory.getbasetemp()  # made once, so that children do not clean up after each other
    _import_what_most_tests_need()
    gc.freeze()
    while waiting or running:
        while waiting and len(running) < jobs:
            child = _Child(config, waiting.popleft())
            running[child.pipe] = child
        for pipe in wait(list(running)):
            child = running[pipe]
            item = child.items.popleft()
            try:
                received = pipe.recv()
            except EOFError:
                cause = running.pop(pipe).end()
                _log(item, [pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "call")])
                if child.items:
                    waiting.appendleft(list(child.items))
                continue
            _log(item, [config.hook.pytest_report_from_serializable(config=config, data=d) for d in received])
            if not child.items:
                running.pop(pipe).end()
        if session.shouldfail or session.shouldstop:
            for child in running.values():
                os.kill(child.pid, 9)
                child.end()
            raise session.Failed(session.shouldfail or session.shouldstop)
