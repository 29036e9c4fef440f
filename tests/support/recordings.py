"""Makes the files that `binpool report` and `binpool replay` read, and runs those commands."""

import json
import pickle
import sys

import pytest

from binpool.tools import cli

MIB = 1 << 20
TRACE_HEADER = {"format": "binpool-trace", "version": 1, "simulated": True}


def write_csv(path, rows):
    """Rows are ("alloc", id, bytes, stream), ("free", id), ("use", id, "", stream) or ("step",)."""
    lines = (",".join(map(str, [*row, "", "", ""][:4])) for row in [("op", "id", "bytes", "stream"), *rows])
    path.write_text("\n".join(lines) + "\n")
    return path


def write_trace(path, records, stats=None, closed=True):
    lines = [TRACE_HEADER, *records, *([["end", stats]] if closed else [])]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_snapshot(path, segments, *histories, protocol=4):
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": list(histories)}, protocol))
    return path


def frames(*lines):
    """Innermost first, each as (file, line, function)."""
    return [{"filename": file, "line": line, "name": name} for file, line, name in lines]


def entry(action, address, size, **more):
    return {"action": action, "addr": address, "size": size, "stream": 0, "pool_id": (0, 0), **more}


def freed(address, size):
    return [entry("free_requested", address, size), entry("free_completed", address, size)]


def segment(address, *blocks, device=0):
    """Each block is (size, state) or (size, state, frames)."""
    made, at = [], address
    for size, state, *stack in blocks:
        made.append(
            {
                "address": at,
                "size": size,
                "requested_size": size,
                "state": state,
                "frames": stack and stack[0],
            }
        )
        at += size
    return {"device": device, "address": address, "total_size": at - address, "stream": 0, "blocks": made}


def stats_dump(**device):
    levels = {
        "live_bytes": MIB,
        "peak_live_bytes": 3 * MIB,
        "held_bytes": 2 * MIB,
        "peak_held_bytes": 4 * MIB,
    }
    return {"format": "binpool-stats", "version": 1, "devices": [{"device": 0, **levels, **device}]}


def run_command(capsys, *arguments):
    """Run `binpool` in this process. Return its status, stdout and stderr."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["binpool", *map(str, arguments)])
        cli.main()
    return ended.value.code, *capsys.readouterr()


def failed_job(path, request=300 * MIB, free=10 * MIB):
    """A snapshot of 8 segments of 128 MiB, each pinned by 32 MiB, in which the last request failed."""
    segments, history = [], []
    for index in range(8):
        address, line = (index + 1) << 32, 20 if index < 6 else 30
        stack = frames(
            ("", 0, "at::native::empty_cuda"),
            ("/env/site-packages/torch/nn/modules/linear.py", 125, "forward"),
            ("/home/me/model.py", line, "forward"),
            ("/home/me/train.py", 9, "<module>"),
        )
        history += [
            entry("segment_alloc", address, 128 * MIB),
            entry("alloc", address, 128 * MIB, frames=frames(("/home/me/train.py", 5, "load"))),
            *freed(address, 128 * MIB),
            entry("alloc", address, 32 * MIB, frames=stack),
            entry("alloc", address + 32 * MIB, 96 * MIB, frames=frames(("/home/me/model.py", 40, "scratch"))),
        ]
        segments.append(segment(address, (32 * MIB, "active_allocated", stack), (96 * MIB, "inactive")))
    for each in segments:
        history += freed(each["address"] + 32 * MIB, 96 * MIB)
    where = frames(("/home/me/model.py", 77, "attend"))
    history.append({"action": "oom", "size": request, "stream": 0, "device_free": free, "frames": where})
    return write_snapshot(path, segments, history)
