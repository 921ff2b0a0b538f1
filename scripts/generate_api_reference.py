"""Write docs/api.md from the signatures, docstrings and field comments of `snap_agent.__all__`."""

import ast
import dataclasses
import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import get_args

import snap_agent

OUTPUT_PATH = Path(__file__).parent.parent / "docs" / "api.md"
MAX_SIGNATURE_LENGTH = 100
HEADER = """\
# Python API reference

Every name here is imported from `snap_agent`. [Events](events.md) has examples.
`python scripts/generate_api_reference.py` writes this page from the docstrings; do not edit it."""


def format_docstring(node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    if docstring := ast.get_docstring(node):
        # Markdown would join an indented section, such as "Args:", into one line.
        yield re.sub(r"(?m)^(\w+):\n((?: +.*(?:\n|$))+)", format_section, docstring).strip()


def format_section(match: re.Match[str]) -> str:
    entries = re.split(r"\n(?! )", dedent(match[2]).strip())
    if not re.match(r"[\w*]+: ", entries[0]):
        entries = [" ".join(entries)]
    return f"{match[1]}:\n\n" + "".join(f"- {' '.join(entry.split())}\n" for entry in entries)


def format_function(node: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> Iterator[str]:
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    suffix = ""
    if node.returns and node.name != "__init__":
        suffix = " -> " + ast.unparse(node.returns).strip("'")
    signature = f"{prefix}{name}({parameters}){suffix}"
    if len(signature) > MAX_SIGNATURE_LENGTH:
        lines = re.sub(r", (?=\*|\w+: )", ",\n    ", parameters)
        signature = f"{prefix}{name}(\n    {lines},\n){suffix}"
    yield f"```python\n{re.sub(r'(?<=[^ ])=', ' = ', signature)}\n```"
    yield from format_docstring(node)


def format_fields(record_type: type) -> str:
    """Return the field declarations as written, with their comments and inherited ones first."""
    declarations = []
    for base in reversed(record_type.__mro__):
        if base.__module__.startswith("snap_agent"):
            source = inspect.getsource(base)
            for node in ast.parse(source).body[0].body:
                if isinstance(node, ast.AnnAssign | ast.Assign):
                    declarations += source.splitlines()[node.lineno - 1 : node.end_lineno]
    return "```python\n{}\n```".format(dedent("\n".join(declarations)))


def format_class(node: ast.ClassDef, class_type: type) -> Iterator[str]:
    if issubclass(class_type, Exception):
        yield (
            "Subclass of " + ", ".join(f"`{base.__name__}`" for base in class_type.__bases__) + "."
        )
    yield from format_docstring(node)
    if dataclasses.is_dataclass(class_type) or issubclass(class_type, enum.Enum):
        yield format_fields(class_type)
    for method in node.body:
        # A method without a docstring is internal, even if its name has no underscore.
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) and ast.get_docstring(method):
            if method.name == "__init__":
                yield from format_function(method, node.name)
            elif not method.name.startswith("_"):
                yield f"### {node.name}.{method.name}"
                if isinstance(getattr(class_type, method.name), property):
                    yield f"Property of type `{ast.unparse(method.returns)}`."
                    yield from format_docstring(method)
                else:
                    yield from format_function(method, method.name)


def render_reference() -> str:
    """Return the Markdown of docs/api.md."""
    paragraphs = [HEADER]
    for name in snap_agent.__all__:
        value = getattr(snap_agent, name)
        paragraphs.append(f"## {name}")
        if members := get_args(value):
            member_names = ", ".join(f"`{member.__name__}`" for member in members)
            paragraphs.append(f"The union of {member_names}.")
            continue
        [node] = ast.parse(inspect.getsource(value)).body
        is_class = isinstance(node, ast.ClassDef)
        paragraphs += format_class(node, value) if is_class else format_function(node, name)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), "utf-8")
