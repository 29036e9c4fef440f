"""Writes what tests/promises holds a release to. With that release installed, and `tests` on PYTHONPATH:

binpool run --simulate h100 --compute -m support.release tests/promises/COMMIT
"""

import contextlib
import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from binpool import alloc, layers

from . import interface, saved_models


def train():
    """The job of the dump, the trace and the plans. Yields after each step."""
    model = layers.convert(nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)).cuda())
    for _ in range(3):
        images = torch.ones(4, 8, 16, 16, device="cuda")
        images.record_stream(torch.cuda.Stream())
        model(images).sum().backward()
        yield


def write(folder):
    folder.mkdir(parents=True)
    rows = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.describe().items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    (folder / "names.pickle").write_bytes(pickle.dumps(dict(interface.public()), protocol=2))
    with tempfile.TemporaryDirectory() as cache:
        shutil.copytree(alloc.cache_dir() / "lib", Path(cache, "lib"))
        os.environ["BINPOOL_CACHE_DIR"] = cache
        with alloc.record(folder / "run.trace") as recorder:
            for _ in train():
                recorder.step()
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(1 << 40, device="cuda")
        alloc.dump(folder / "stats.json")
        shutil.copytree(Path(cache, "plans"), folder / "plans")
        saved_models.save(folder / "models.pt")
    text = (folder / "run.trace").read_text()
    for root in sorted(filter(None, sys.path), key=len, reverse=True):  # says nothing of this machine
        text = text.replace(f'"{root}/', '"/site-packages/')
    (folder / "run.trace").write_text(text)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
