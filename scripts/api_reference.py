"""Writes docs/api.md from the signatures and docstrings of the public names."""

import ast
import importlib
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
MODULES = [
    "sse",
    "llm",
    "a2a",
    "hub",
    "asgi",
    "asgi.starlette",
    "django",
    "flask",
    "client",
    "metrics",
]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
INTRODUCTION = """\
# API reference

These names are the public API; modules and members that begin with `_` are not. `make docs` writes
this page from the docstrings.
"""


def statements(module_name):
    # A compiled module has its source beside it.
    file = Path(importlib.import_module(module_name).__file__)
    source = file.with_name(file.name.partition(".")[0] + ".py")
    return ast.parse(source.read_text(encoding="utf-8")).body


def definition(module_name, name):
    """The statement that defines `name`, and the one after it, following imports."""
    body = statements(module_name)
    for node, following in zip(body, [*body[1:], None], strict=True):
        if "overload" in map(ast.unparse, getattr(node, "decorator_list", [])):
            continue
        imports = node.body if isinstance(node, ast.With | ast.If) else [node]
        for line in imports:
            if isinstance(line, ast.ImportFrom) and name in [alias.name for alias in line.names]:
                return definition(line.module, name)
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if name in (getattr(node, "name", None), getattr(targets[0], "id", None)):
            return node, following
    raise LookupError(f"{module_name} does not define {name}")


def call(name, arguments, result=""):
    """A call's signature, on one line if that fits."""
    inside = ast.unparse(arguments).removeprefix("self").removeprefix(", ").replace("=", " = ")
    if len(line := f"{name}({inside}){result}") <= 96:
        return line
    parts, depth, start = [], 0, 0
    for index, character in enumerate(inside):
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth:
            parts.append(inside[start:index].strip())
            start = index + 1
    parts.append(inside[start:].strip())
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){result}"])


def signature(function):
    result = f" -> {ast.unparse(function.returns)}"
    if "property" in map(ast.unparse, function.decorator_list):
        return f"{function.name}: {ast.unparse(function.returns)}"
    prefix = "async " * isinstance(function, ast.AsyncFunctionDef)
    return call(prefix + function.name, function.args, result)


def docstring(node, name):
    text = ast.get_docstring(node)
    if not text:
        raise ValueError(f"{name} is public and has no docstring")
    return text


def members(cls):
    """The statements in the bodies of a class and of its bases from this package."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("midstream")]
    if issubclass(cls, BaseException):
        bases = [cls]
    return [node for base in bases for node in definition(base.__module__, base.__name__)[0].body]


def describe_class(cls, node):
    body = members(cls)
    methods = {
        member.name: member
        for member in body
        if isinstance(member, FUNCTIONS)
        and f"{member.name}.setter" not in map(ast.unparse, member.decorator_list)
    }
    fields = [
        ast.unparse(member) for member in body if isinstance(member, ast.AnnAssign | ast.Assign)
    ]
    fields = [field for field in fields if not field.startswith("_")]
    if issubclass(cls, BaseException):
        head = f"class {node.name}({', '.join(map(ast.unparse, node.bases))})"
    elif "__init__" in methods:
        head = call(f"class {node.name}", methods["__init__"].args)
    else:
        head = f"class {node.name}"
    blocks = [code("\n    ".join([head, *fields])), docstring(node, node.name)]
    for name, method in methods.items():
        if not name.startswith("_") and not overrides_library(cls, name):
            about = docstring(method, f"{node.name}.{name}")
            text = f"{code(bind(signature(method), node))}\n\n{about}"
            blocks.append(f"- **`{name}`**\n\n{textwrap.indent(text, '  ')}")
    return blocks


def bind(text, node):
    """Put the class's own type in place of its generic base's parameter."""
    arguments = [base.slice for base in node.bases if isinstance(base, ast.Subscript)]
    return re.sub(r"\b(Event)?T\b", ast.unparse(arguments[0]), text) if arguments else text


def overrides_library(cls, name):
    return any(hasattr(base, name) for base in cls.__mro__ if "midstream" not in base.__module__)


def describe(module, name):
    node, following = definition(module.__name__, name)
    if isinstance(node, ast.ClassDef):
        return describe_class(getattr(module, name), node)
    if isinstance(node, FUNCTIONS):
        return [code(signature(node)), docstring(node, name)]
    text = [following.value.value] if isinstance(following, ast.Expr) else []
    return [code(textwrap.fill(f"{name} = {ast.unparse(node.value)}", 96)), *text]


def code(text):
    text = text.replace("'", '"')  # the formatter's quotes, since it checks this page too
    return f"```pyi\n{text}\n```"


def render():
    blocks = [INTRODUCTION.strip()]
    for module_name in [*(f"midstream.{part}" for part in MODULES), "midstream"]:
        module = importlib.import_module(module_name)
        blocks += [f"## `{module_name}`", module.__doc__.strip()]
        for name in module.__all__:
            blocks += [f"### `{name}`", *describe(module, name)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
