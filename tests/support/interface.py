"""The public interface of the installed binpool, as data: what a program or a shell script may rely on."""

import dataclasses
import enum
import importlib
import inspect
from importlib import metadata
from unittest import mock

import typer

PACKAGES = ("alloc", "layers", "ops")


def public():
    for package in PACKAGES:
        module = importlib.import_module(f"binpool.{package}")
        yield from ((f"{package}.{name}", getattr(module, name)) for name in module.__all__)


def describe():
    """By dotted name or command, its parameters. A name that takes none has an empty list."""
    found = {}
    for name, value in public():
        found |= _member(name, value)
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        [script] = metadata.entry_points(group="console_scripts", name="binpool")
        script.load()()
    return found | _command("binpool", typer.main.get_command(called.call_args.args[0]))


def _member(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    found = {name: _parameters(value.__init__)[1:] if _is_ours(value.__init__) else []}
    found |= {f"{name} is a {base.__name__}": [] for base in value.__mro__[1:-1] if _is_public_base(base)}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    found |= {f"{name}.{field.name}": [] for field in fields}
    for attribute, member in inspect.getmembers(value, inspect.isfunction):
        if not attribute.startswith("_") and _is_ours(member):
            found[f"{name}.{attribute}"] = _parameters(member)[1:]
    return found


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("binpool")


def _is_public_base(base):
    return not _is_ours(base) and not base.__name__.startswith("_")


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name.lower()}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def _command(name, command):
    found, arguments, flags = {}, [], []
    for each in command.params:
        default = each.default.value if isinstance(each.default, enum.Enum) else each.default
        optional = {} if each.required else {"default": repr(default)}
        if each.param_type_name == "argument":
            arguments.append({"name": f"#{len(arguments)}", "kind": "positional_only"} | optional)
            continue
        flags += [
            {"name": flag, "kind": "keyword_only"} | optional for flag in each.opts + each.secondary_opts
        ]
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= _command(f"{name} {word}", subcommand)
    return {name: arguments + flags} | found


def breaks(released, current):
    """How `current` could stop a program that works with `released`."""
    for name, parameters in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        now = {each["name"]: (index, each) for index, each in enumerate(current[name])}
        for index, then in enumerate(parameters):
            position, parameter = now.pop(then["name"], (None, None))
            if parameter is None or parameter["kind"] not in (then["kind"], "positional_or_keyword"):
                yield f"{name} no longer takes {then['name']} as it did"
            elif then["kind"].startswith("positional") and position != index:
                yield f"{name} has moved {then['name']}"
            elif "default" in then and parameter.get("default") != then["default"]:
                yield f"{name} has another default for {then['name']}"
        for _, added in now.values():
            if "default" not in added and not added["kind"].startswith("var"):
                yield f"{name} now requires {added['name']}"
