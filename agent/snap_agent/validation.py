"""Parses settings, recipes and metadata into typed structures, with errors that name the fix."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import yaml

from snap_agent.errors import ConfigError

Document = TypeVar("Document", bound=msgspec.Struct)

# Fixes for syntax errors, keyed by a substring of PyYAML's message.
_SYNTAX_FIXES = {
    r"'\t'": "Use spaces instead of tabs.",
    "escape": "Put a value that contains backslashes in single quotes.",
    "mapping values": "Check the indentation, and quote a value that contains a colon.",
    "cannot start any token": "Put the value in quotes.",
}


class _StrictLoader(yaml.SafeLoader):
    """A SafeLoader that rejects duplicate keys, and has neither dates nor implicit octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML keeps the last value, so a leftover `token: null` would disable authentication.
        seen_keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    message = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=message, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):  # as from `!!int x` or `!!bool x`
            message = f"the value is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark) from None

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Read 010 as ten, as YAML 1.2 does."""
        text = self.construct_text(node)
        return int(text) if re.fullmatch(r"[-+]?[0-9]+", text) else self.construct_yaml_int(node)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """Read a date as a string: no field is a date, but a directory may be named like one."""
        return str(self.construct_scalar(node))


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", _StrictLoader.construct_text)


def load_yaml(file: Path, schema: type[Document], newest_format: int) -> Document:
    """Return the YAML `file` as a `schema`. Raises ConfigError, as `convert_document` does."""
    try:
        content = yaml.load(file.read_bytes(), _StrictLoader)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file}: is not valid YAML: {error.reason}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:  # not chained: it quotes the line, which may be secret
        raise ConfigError(f"{file}: {_describe_syntax_error(error)}") from None
    except (ValueError, OverflowError):  # from the scanner's chr()
        raise ConfigError(f"{file}: is not valid YAML: an escape is out of range.") from None
    except RecursionError:
        raise ConfigError(f"{file}: is not valid YAML: it is nested too deeply.") from None
    return convert_document({} if content is None else content, schema, newest_format, str(file))


def convert_document(
    content: Any, schema: type[Document], newest_format: int, origin: str
) -> Document:
    """Return the parsed `content` as a `schema`.

    Raises ConfigError, prefixed with `origin`, if a value is invalid or `format_version` is
    greater than `newest_format`.
    """
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int | float) and version > newest_format:
        raise ConfigError(
            f"{origin}: has format version {version}, but this release reads up to "
            f"{newest_format}. Upgrade snap-agent."
        )
    try:
        # Not strict, because PyYAML reads a number such as 1e-3 as a string.
        return msgspec.convert(content, schema, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        message = next(_find_errors(content, schema, ""), f"{error}.")
        raise ConfigError(f"{origin}: {message}") from None


def _describe_syntax_error(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    description = ", ".join(filter(None, [error.context, error.problem]))
    fix = next((fix for text, fix in _SYNTAX_FIXES.items() if text in description), "")
    description = re.sub(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""", _redact_quotation, description)
    return f"is not valid YAML{position}: {description}. {fix}".rstrip()


def _redact_quotation(match: re.Match[str]) -> str:
    """Keep punctuation and parser tokens such as '<stream end>'. Anything else may be secret."""
    if match[0] == r"'\t'":
        return "TAB"
    return match[0] if re.fullmatch(r".(\W+|<[a-z ]+>).", match[0]) else "(not shown)"


def _find_errors(value: Any, annotation: Any, location: str) -> Iterator[str]:
    """Yield a message for each invalid value, innermost first. `location` is its key path."""
    is_struct = isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
    if isinstance(value, dict) and is_struct:
        fields = {field.name: field.type for field in msgspec.structs.fields(annotation)}
        for key, member in value.items():
            if key in fields:
                yield from _find_errors(member, fields[key], f"{location}.{key}".lstrip("."))
            elif annotation.__struct_config__.forbid_unknown_fields:
                nearest = difflib.get_close_matches(str(key).lower(), fields, n=1)
                fix = f"Did you mean {nearest[0]}?" if nearest else _format_choices(fields)
                yield f"unknown key {key}{f' in {location}' if location else ''}. {fix}"
    base_type = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if isinstance(value, list) and get_origin(base_type) is tuple:
        for index, member in enumerate(value):
            yield from _find_errors(member, get_args(base_type)[0], f"{location}[{index}]")
    try:
        msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        if location == "token":  # a secret, even when it is malformed
            yield "token is too weak. Use 16 or more letters, digits, - or _, in quotes."
        elif location in ("webhook", "webhook_secret"):
            yield f"{location} is not a string. Put it in quotes."
        elif location:
            yield f"{location} is {_format_value(value)}. {_suggest_fix(base_type, str(error))}"


def _format_value(value: Any) -> str:
    """Return a repr of bounded length, with the query of any URL (a token) removed."""
    if value is None:
        return "empty"
    formatter = reprlib.Repr()
    formatter.maxlevel, formatter.maxstring = 2, 10_000
    return re.sub(r"\?[^\s'\"]+", "?...", formatter.repr(value))[:200]


def _suggest_fix(expected_type: Any, error_message: str) -> str:
    if get_origin(expected_type) is Literal:
        return _format_choices(sorted(get_args(expected_type)))
    if error_message.startswith("Expected `array`, got"):
        return f"{error_message}. Write a list, in square brackets."
    if re.fullmatch(r"Expected `str( \| null)?`, got `(int|float|bool)`", error_message):
        return f"{error_message}. Put it in quotes."
    return f"{error_message}."


def _format_choices(choices: Iterable[object]) -> str:
    return f"Use one of {', '.join(map(str, choices))}."
