"""What a component takes, read from its function or class. A built-in one is read from its file, without running it."""

import ast
import dataclasses
import inspect
import pathlib
import typing
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

REQUIRED = inspect.Parameter.empty


class Argument(NamedTuple):
    name: str
    default: Any
    choices: tuple[str, ...] = ()


def arguments_of(code: Any) -> list[Argument]:
    """A function's named parameters, or the fields of a Flax module."""

    def argument(name: str, default: Any, annotation: Any) -> Argument:
        default = float(default) if annotation in (float, "float") and type(default) is int else default
        return Argument(name, default, typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ())

    flax_own = ("parent", "name") if dataclasses.is_dataclass(code) else ()
    return [
        argument(name, parameter.default, parameter.annotation)
        for name, parameter in inspect.signature(code).parameters.items()
        if name not in flax_own and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


class Definition(NamedTuple):
    kind: str
    name: str
    line: int
    doc: str
    arguments: list[Argument]


def _written(name: str, default: ast.expr | None, annotation: ast.expr | None) -> Argument:
    is_literal = isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Literal"
    choices = ast.literal_eval(typing.cast(ast.Subscript, annotation).slice) if is_literal else ()
    return Argument(name, REQUIRED if default is None else ast.literal_eval(default), choices)


def definitions_in(path: pathlib.Path) -> Iterator[Definition]:
    """What a file would register if it were imported. Its defaults must be literals."""
    for node in ast.parse(path.read_bytes()).body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        for call in node.decorator_list:
            if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "components.register"):
                continue
            if isinstance(node, ast.ClassDef):
                fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
                arguments = [_written(ast.unparse(field.target), field.value, field.annotation) for field in fields]
            else:
                defaults = [None] * (len(node.args.args) - len(node.args.defaults)) + node.args.defaults
                arguments = [_written(a.arg, d, a.annotation) for a, d in zip(node.args.args, defaults, strict=True)]
            kind, name = map(ast.literal_eval, call.args)
            yield Definition(kind, name, call.lineno, ast.get_docstring(node) or "", arguments)
