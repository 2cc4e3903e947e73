"""Checks values against an OpenAPI file, a JSON Schema or a Google discovery document. An unknown field is a flaw."""

import re
from datetime import UTC, datetime

TYPES = {"string": str, "integer": int, "number": (int, float), "boolean": bool, "array": list, "object": dict}


def now():
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def kinds(schema):
    kind = schema.get("type", [])
    return ([kind] if isinstance(kind, str) else kind) + (["null"] if schema.get("nullable") else [])


class Contract:
    def __init__(self, document, any_uuid="00000000-0000-4000-8000-000000000000"):
        self.document, self.any_uuid = document, any_uuid

    def resolve(self, schema):
        while "$ref" in schema:
            path, schema = schema["$ref"].split("/"), self.document
            for step in path[1:] or ["schemas", *path]:
                schema = schema[step]
        whole = {key: value for key, value in schema.items() if key != "allOf"}
        for part in map(self.resolve, schema.get("allOf", [])):
            properties = whole.get("properties", {})
            for name, inner in part.get("properties", {}).items():
                properties = properties | {name: {"allOf": [properties[name], inner]} if name in properties else inner}
            required = whole.get("required", []) + part.get("required", [])
            whole = part | whole | {"required": required} | ({"properties": properties} if properties else {})
        return whole

    def flaws(self, value, schema, place):
        schema = self.resolve(schema)
        allowed = tuple(TYPES[kind] for kind in kinds(schema) if kind in TYPES)
        if "anyOf" in schema:
            each = [list(self.flaws(value, one, place)) for one in schema["anyOf"]]
            yield from [] if [] in each else each[0]
        elif value is None:
            yield from [] if "null" in kinds(schema) else [f"{place} is null"]
        elif kinds(schema) and not isinstance(value, allowed):
            yield f"{place} is not of type {schema['type']}"
        elif value not in schema.get("enum", [value]):
            yield f"{place} cannot be {value}"
        elif isinstance(value, str):
            if not re.search(schema.get("pattern", ""), value):
                yield f"{place} does not match {schema['pattern']}"
            if not schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value)):
                yield f"{place} has the wrong length"
            if schema.get("format") == "uuid" and not re.fullmatch(r"[0-9a-f-]{36}", value):
                yield f"{place} is not a UUID"
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from self.flaws(item, schema.get("items", {}), f"{place}[{index}]")
        elif isinstance(value, dict):
            yield from (f"{place} lacks {name}" for name in schema.get("required", []) if name not in value)
            for name, inner in value.items() if schema.get("properties") else []:
                known, below = schema["properties"].get(name), f"{place}.{name}"
                yield from [f"{place} has no field {name}"] if known is None else self.flaws(inner, known, below)
        elif not schema.get("minimum", value) <= value <= schema.get("maximum", value):
            yield f"{place} is out of range"

    def complete(self, value, schema):
        """Adds the fields that an answer must have and that say nothing here."""
        schema = self.resolve(schema)
        if isinstance(value, list):
            return [self.complete(item, schema.get("items", {})) for item in value]
        if not isinstance(value, dict) or "properties" not in schema:
            return value
        for name in schema.get("required", []):
            inner = self.resolve(schema["properties"].get(name, {}))
            blanks = {"string": now(), "integer": 1, "number": 1, "boolean": False, "array": []}
            blank = self.any_uuid if inner.get("format") == "uuid" else blanks.get([*kinds(inner), ""][0], {})
            value = {name: None if "null" in kinds(inner) else inner.get("enum", [blank])[0]} | value
        return {name: self.complete(inner, schema["properties"].get(name, {})) for name, inner in value.items()}
