"""Runs code in a process of its own: a fork of one that has not touched CUDA, or a new Python."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback

from binpool import alloc


def in_fork(function, *arguments):
    """What `function` returns in a forked child. What it raises there fails the test."""
    ours, theirs = multiprocessing.Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.send((function(*arguments), None))
        except BaseException:
            theirs.send((None, traceback.format_exc()))
        finally:
            os._exit(0)
    theirs.close()
    try:
        result, error = ours.recv()
    finally:
        os.waitpid(pid, 0)
    assert error is None, error
    return result


def as_under_torch(program, **options):
    """Run `program` under torch's allocator and under ours, require equal results, and return them."""

    def installed():
        alloc.install(**options)
        return program()

    theirs, ours = in_fork(program), in_fork(installed)
    assert ours == theirs, f"binpool: {ours}\ntorch:   {theirs}"
    return ours


def run_script(folder, source, *arguments, check=True, **variables):
    """Run `source` in a new Python on this process's device. A variable of None is removed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    environment = {key: value for key, value in {**os.environ, **variables}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_binpool(folder, *arguments, statuses=(0,)):
    """What the command prints when it is run from `folder`, as a user would."""
    command = [sys.executable, "-m", "binpool.tools.cli", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in statuses, done.stderr
    return done.stdout
