"""Validates events against `snap-agent schema`. The helpers that collect events all call it."""

import json
from functools import cache

from jsonschema import Draft202012Validator

from snap_agent.formatting.schema import build_event_schema


@cache
def _create_validator(name):
    """Stricter than the published schema: a field that it does not describe is an error."""
    definitions = build_event_schema()["$defs"]
    return Draft202012Validator(
        definitions[name] | {"$defs": definitions, "additionalProperties": False}
    )


def parse_event(line):
    """Return the JSON object in `line`. Raises ValidationError if it is an invalid event."""
    fields = json.loads(line)
    if "event" in fields:  # `snap-agent status` prints another object
        _create_validator(fields["event"]).validate(fields)
    return fields
