"""Loads a pickle of plain data from someone else's machine.

Refusing every global stops a pickle from running code. It does not stop a few bytes from claiming gigabytes
of memo or string, or from nesting tuples until hashing one overflows the stack. So the opcodes are scanned
first. Lists and dicts may nest freely: nothing here walks them recursively.
"""

from __future__ import annotations

import gc
import io
import pickle
import re
from typing import Any, NoReturn

from .source import Damaged, brief


def _counted(lengths: range) -> bytes:
    """A pattern for a length byte followed by that many bytes."""
    return b"(?:%s)" % b"|".join(b"\\x%02x.{%d}" % (length, length) for length in lengths)


_NUMBER = rb"(?:K.|M..|J....|\x8a%s|G.{8}|[N\x88\x89])(?:\x95.{8})?" % _counted(range(10))
_HARMLESS = re.compile(
    b"(?:%s){1,10000}"  # bounded, because the engine keeps state for each repeat
    % b"|".join(
        [
            rb"[hq\x80].|j....|[]}aelsud\x94]|\x95.{8}|r..[\x00-\x0f]\x00",
            rb"%s(?:\x85|%s(?:\x86|%s\x87))?" % (_NUMBER, _NUMBER, _NUMBER),  # a tuple holds only numbers
            rb"\((?:(?:%s){1,64}t)?|\)" % _NUMBER,
            rb"[\x8cCU]%s" % _counted(range(256)),
        ]
    ),
    re.DOTALL,
)
_LENGTH_BYTES = {pickle.BINUNICODE: 4, pickle.BINBYTES: 4, pickle.BINUNICODE8: 8, pickle.BINBYTES8: 8}
_TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_CODE = (pickle.GLOBAL, pickle.STACK_GLOBAL, pickle.INST, pickle.EXT1, pickle.EXT2, pickle.EXT4)
_REFUSAL = "a memory snapshot is plain data, and this pickle names Python code. Nothing in it was run"


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Damaged(_REFUSAL)


def load(data: bytes) -> Any:
    if data[1:2] > bytes([pickle.HIGHEST_PROTOCOL]):
        raise Damaged(f"byte 1: pickle protocol {data[1]} is newer than this Python reads")
    _scan(data)
    stream = io.BytesIO(data)
    collecting = gc.isenabled()
    gc.disable()  # millions of new containers would set off one futile collection after another
    try:
        return _DataOnly(stream).load()
    except Damaged as error:
        raise Damaged(f"before byte {stream.tell()}: {error}") from None
    except Exception as error:  # the unpickler documents no closed set
        reason = f"{type(error).__name__}: {brief(str(error))}"
        raise Damaged(f"before byte {stream.tell()}: the pickle is damaged ({reason})") from None
    finally:
        if collecting:
            gc.enable()


def _scan(data: bytes) -> None:
    at = 0
    while (opcode := data[at : at + 1]) != pickle.STOP:
        if run := _HARMLESS.match(data, at):
            at = run.end()
        elif width := _LENGTH_BYTES.get(opcode):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif opcode == pickle.LONG_BINPUT and int.from_bytes(data[at + 1 : at + 5], "little") <= at:
            at += 5
        elif opcode in _CODE:
            raise Damaged(f"byte {at}: {_REFUSAL}")
        elif opcode in _TUPLES:
            raise Damaged(f"byte {at}: a tuple holds more than numbers, which is past the limit on nesting")
        elif pickle.STOP not in data[max(at, len(data) - 1) :]:
            raise Damaged(f"byte {min(at, len(data))}: the pickle is cut short or damaged")
        else:
            raise Damaged(f"byte {at}: opcode 0x{opcode.hex()} is damaged, or has no place in a snapshot")
