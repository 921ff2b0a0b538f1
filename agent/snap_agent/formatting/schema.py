"""The JSON Schema of the events, generated from their classes."""

from typing import Any, get_args

import msgspec

from snap_agent.events import NULLABLE_FIELDS, SCHEMA_VERSION, Event, Recalled


def build_event_schema() -> dict[str, Any]:
    """Return a JSON Schema (draft 2020-12) that the output of `to_json` conforms to.

    `$defs` has an entry for each value of `event`. Unknown fields are allowed, since later releases
    may add some.
    """
    event_types = (*get_args(Event), Recalled)
    _, definitions = msgspec.json.schema_components(event_types)
    origin = definitions.pop("Origin")
    names = [event_type.__name__.lower() for event_type in event_types]
    for name, event_type in zip(names, event_types, strict=True):
        definition = definitions[name] = definitions.pop(event_type.__name__)
        properties, required = definition["properties"], definition["required"]
        if properties.pop("origin", None):
            required.remove("origin")
            properties, required = origin["properties"] | properties, origin["required"] + required
        definition["required"] = ["event", "time", *required]
        definition["properties"] = {
            "event": {"const": name},
            "time": {"type": "string", "format": "date-time"},
            **{
                key: schema if key in NULLABLE_FIELDS else _remove_null(schema)
                for key, schema in properties.items()
            },
        }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"snap-agent event, schema {SCHEMA_VERSION}",
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in names],
        "$defs": definitions,
    }


def _remove_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of a field that is omitted from the JSON when it is None."""
    alternatives = [member for member in schema.get("anyOf", ()) if member != {"type": "null"}]
    return alternatives[0] if len(alternatives) == 1 else schema
