"""Calls in a forked copy of this process."""

import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

import pytest

from binpool.tools.console import UserError
from binpool.tools.processes.forks import Fork


def refuse():
    raise UserError("bad input")


def test_what_the_copy_made_lasts_from_call_to_call_and_stays_there():
    numbers = [1]
    with Fork(lambda: numbers) as fork:
        fork.call(list.append, 2)
        assert fork.call(list.copy) == [1, 2]
    assert numbers == [1]


def test_errors_reach_the_caller_and_the_copy_goes_on():
    with Fork() as fork:
        with pytest.raises(UserError, match="bad input"):
            fork.call(refuse)
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ZeroDivisionError"):
            fork.call(divmod, 1, 0)
        assert fork.call(os.getppid) == os.getpid()


def test_a_death_and_a_hang_are_told_apart_and_leave_no_process():
    with Fork() as fork, pytest.raises(ChildProcessError, match="status 9"):
        fork.call(os._exit, 9)
    with Fork() as fork, pytest.raises(TimeoutError):
        fork.call(time.sleep, 600, seconds=0.1)
    assert not multiprocessing.active_children()


def test_the_copy_ends_when_its_caller_is_killed():
    def caller():
        with Fork() as fork:
            fork.call(int)
            os.kill(os.getpid(), signal.SIGKILL)

    ended, held = os.pipe()  # readable once every process that inherited `held` has gone
    process = multiprocessing.get_context("fork").Process(target=caller)
    process.start()
    os.close(held)
    assert wait([ended], 30)
    process.join()
    assert process.exitcode == -signal.SIGKILL
