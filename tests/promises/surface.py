"""The public surface as lines of text, and whether today's code still honours such a line.

A line is a name with its parameters if it can be called, as `mindrt.Model.trim()`, or a command with one of its flags.
`python -m tests.promises.surface` adds today's new names to the snapshot, and never takes a line away.
"""

import ast
import inspect
import sys
import textwrap
from functools import cache
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Unpack, get_args, get_origin, get_type_hints
from unittest import mock

import click

import mindrt
from mindrt.backend import Operator
from mindrt.cli import main as program
from mindrt.hooks import specifications

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = (
    "mindrt",
    "mindrt.ops",
    "mindrt.observers",
    "mindrt.backend",
    "mindrt.backend.operators",
    "mindrt.backend.loops",
    "mindrt.backend.dims",
    "mindrt.backend.dtypes",
    "mindrt.ir",
    "mindrt.testing",
    "mindrt.compat.dynamo",
    "mindrt.compat.onnxruntime",
    "mindrt.compat.onnxruntime.capi",
    "mindrt.compat.onnxruntime.capi.onnxruntime_pybind11_state",
    "mindrt.compat.ray",
)
ABSTRACT = "  # abstract"
"""Marks a method that a subclass must define."""
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
OTHER_SPECIAL_NAMES = {"__init__", "__new__", "__post_init__", "__repr__", "__getstate__", "__setstate__", "__reduce__"}
"""Special methods that no caller relies on by name."""


def returned(function):
    return get_type_hints(function)["return"]


NAMELESS = {
    "<hooks>": lambda: specifications,
    "<stats>": lambda: returned(mindrt.Model.stats),
    "<device>": lambda: get_args(returned(mindrt.devices))[0],
    "<jitted>": lambda: type(mindrt.jit(lambda x: x)),
}
"""What programs use without importing it."""


@cache
def namespace(name):
    if name in NAMELESS:
        return NAMELESS[name]()
    if name == "mindrt.compat.ray":  # only its signatures are read, which need no Ray
        with mock.patch.dict(sys.modules, {"ray": mock.Mock(), "ray.data": mock.Mock()}):
            return import_module(name)
    if name.startswith("mindrt.backend."):
        return getattr(mindrt.backend, name.removeprefix("mindrt.backend."))
    return import_module(name)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mindrt")


def is_written_out(member):
    """Whether it is a function in our source, and not one that `dataclass` or `Enum` supplied."""
    return inspect.isfunction(member) and "mindrt" in Path(member.__code__.co_filename).parts


def defined_in(module):
    """The names that a module's own statements bind, as opposed to those that it imports."""
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))


def exports(module):
    names = getattr(module, "__all__", None) or [name for name in defined_in(module) if not name.startswith("_")]
    return {*names, *{"__version__"} & vars(module).keys()}


@cache
def members(owner):
    """A class's public methods, fields and instance attributes, with its special methods."""
    names = set()
    for base in filter(is_ours, owner.__mro__):
        names |= {name for name in (*vars(base), *inspect.get_annotations(base)) if not name.startswith("_")}
        names |= {name for name, member in vars(base).items() if name.startswith("__") and is_written_out(member)}
        definition = ast.parse(textwrap.dedent(inspect.getsource(base)))
        names |= {
            node.attr
            for node in ast.walk(definition)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
            and not node.attr.startswith("_")
        }
    return names - OTHER_SPECIAL_NAMES


def parameters_of(owner, name):
    """What a caller may pass to `owner.name`, or None if it is not one of our functions, classes and operators."""
    thing = getattr(owner, name, None)
    by_position = isinstance(thing, Operator) or name.startswith("__")
    function = thing.type_rule if isinstance(thing, Operator) else thing
    if inspect.isclass(function):
        if not is_ours(function.__init__) and not hasattr(function, "_fields"):
            return None
    elif not (callable(function) and is_ours(function) and inspect.isroutine(inspect.unwrap(function))):
        return None
    parameters = list(inspect.signature(function).parameters.values())
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name)):
        parameters = parameters[1:]
    public = [parameter for parameter in parameters if not parameter.name.startswith("_")]
    return [each for parameter in public for each in spelled_out(parameter, function, by_position)]


def spelled_out(parameter, function, by_position):
    if parameter.kind is Parameter.VAR_KEYWORD:
        annotation = parameter.annotation
        if isinstance(annotation, str) and annotation.startswith("Unpack["):
            annotation = eval(annotation, _globals(function))
        if get_origin(annotation) is Unpack:
            keys = get_args(annotation)[0].__annotations__
            return [Parameter(key, Parameter.KEYWORD_ONLY, default=...) for key in keys]
    kind = Parameter.POSITIONAL_ONLY if by_position and parameter.kind in POSITIONAL else parameter.kind
    default = parameter.default
    is_literal = default is Parameter.empty or _is_literal(default)
    return [Parameter(parameter.name, kind, default=default if is_literal else ...)]


def _globals(function):
    return inspect.unwrap(function.__init__ if inspect.isclass(function) else function).__globals__


def _is_literal(default):
    try:
        ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return False
    return True


def line_of(prefix, owner, name):
    parameters = parameters_of(owner, name)
    call = "" if parameters is None else str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return f"{prefix}.{name}{call}{ABSTRACT if name in getattr(owner, '__abstractmethods__', ()) else ''}"


def python_lines():
    listed = set()
    for prefix in (*MODULES, *NAMELESS):
        space = namespace(prefix)
        for name in sorted(exports(space) if isinstance(space, ModuleType) else members(space)):
            yield line_of(prefix, space, name)
            thing = getattr(space, name, None)
            if inspect.isclass(thing) and is_ours(thing) and thing not in listed:
                listed.add(thing)
                yield from (line_of(f"{prefix}.{name}", thing, member) for member in sorted(members(thing)))


def command_lines():
    """Each command with its arguments, and each flag with its value, once for each of its choices."""
    for name, command in {"": program, **program.commands}.items():
        start = f"$ mindrt {name}".strip()
        needed = [each for each in command.params if each.required or isinstance(each, click.Argument)]
        yield " ".join([start, *(each.name.upper() if each.required else f"[{each.name.upper()}]" for each in needed)])
        for option in (each for each in command.params if isinstance(each, click.Option)):
            values = getattr(option.type, "choices", [""] if option.is_flag or option.count else ["VALUE"])
            for flag in (*option.opts, *option.secondary_opts):
                yield from (f"{start} {flag} {value}".strip() for value in values)


def name_in(line):
    return line.removesuffix(ABSTRACT).partition("(")[0]


def changed_calls(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or may mean something else."""
    named = {each.name: each for each in new if each.kind not in (*VARIADIC, Parameter.POSITIONAL_ONLY)}
    positional = [each for each in new if each.kind in POSITIONAL]
    kinds = {each.kind for each in new}
    matched = set()
    for index, before in enumerate(old):
        if before.kind in VARIADIC:
            if before.kind not in kinds:
                yield f"{before} is gone"
            continue
        after = named.get(before.name)
        if before.kind in POSITIONAL:
            there = positional[index] if index < len(positional) else None
            if there is None and Parameter.VAR_POSITIONAL not in kinds:
                yield f"{before.name} is no longer argument {index}"
            elif before.kind is Parameter.POSITIONAL_OR_KEYWORD and there is not after:
                yield f"argument {index} is no longer {before.name}"
            after = there
        if after is None:
            if before.kind is not Parameter.POSITIONAL_ONLY and Parameter.VAR_KEYWORD not in kinds:
                yield f"{before.name} is gone"
            continue
        matched.add(after.name)
        if before.default is not Parameter.empty:
            if after.default is Parameter.empty:
                yield f"{before.name} is now required"
            elif ... not in (before.default, after.default) and before.default != after.default:
                yield f"the default of {before.name} is now {after.default!r}"
    for after in new:
        if after.name not in matched and after.default is Parameter.empty and after.kind not in VARIADIC:
            yield f"{after.name} is new and required"


def parse_parameters(text):
    return list(inspect.signature(eval(f"lambda {text}: None")).parameters.values())


def breaches(line, promised):
    """The ways in which today's code breaks the promise of one line. `promised` holds all the lines."""
    path = name_in(line)
    prefix = max((each for each in (*MODULES, *NAMELESS) if path.startswith(f"{each}.")), key=len)
    *parents, name = path.removeprefix(f"{prefix}.").split(".")
    owner = namespace(prefix)
    for parent in parents:
        owner = getattr(owner, parent, None)
    if not (hasattr(owner, name) or (inspect.isclass(owner) and name in members(owner))):
        yield "it is gone"
        return
    thing = getattr(owner, name, None)
    if "(" in line:
        new = parameters_of(owner, name)
        old = parse_parameters(line.removesuffix(ABSTRACT).partition("(")[2].removesuffix(")"))
        yield from ["it cannot be called as before"] if new is None else changed_calls(old, new)
    if inspect.isabstract(thing) and any(each.startswith(f"{path}.") for each in promised):
        required = {name_in(each) for each in promised if each.endswith(ABSTRACT)}
        for method in thing.__abstractmethods__:
            if f"{path}.{method}" not in required:
                yield f"subclasses must now define {method}"


def main():
    old = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    known = set(map(name_in, old))
    new = [line for line in (*python_lines(), *command_lines()) if name_in(line) not in known]
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted([*old, *new])))


if __name__ == "__main__":
    main()
