"""A tool's arguments: pydantic's schema for them, and the check of each call against it."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from sopeval.core.errors import BadCall
from sopeval.core.tools import resolved
from sopeval.core.values import Json, structure

# Models write 2 for "2" and "2" for 2. SOP-Bench's tools take both, so strictness would move scores.
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_UNPORTABLE = ("$defs", "title", "anyOf", "pattern")
_ANY_TYPE = {"string", "null"}


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that would only repeat each argument's name."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Arguments:
    """The arguments of one tool. A default may be a plain value or a `Field(...)`."""

    def __init__(self, tool: str, types: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        fields = dict(types)
        for name, default in defaults.items():
            field = default if isinstance(default, FieldInfo) else Field(default=default)
            fields[name] = Annotated[types[name], field]
        self._tool = tool
        self._adapter = TypeAdapter(with_config(_LENIENT)(cast(Any, TypedDict)("Arguments", fields)))
        whole = self._adapter.json_schema(schema_generator=_Untitled)
        del whole["title"]
        self.schema: dict[str, Json] = {"type": "object", "properties": {}, "required": []} | whole
        self._types = {name: _json_types(one, whole) for name, one in self.schema["properties"].items()}

    def check(self, arguments: Mapping[str, Json]) -> dict[str, Any]:
        """Return every argument, converted to its type, or raise BadCall.

        As models write them, a list or object may come as text, and a null may stand for the default.
        """
        if extra := [name for name in arguments if name not in self._types]:
            known = ", ".join(self._types) or "none"
            raise BadCall(f"{self._tool} has no argument {extra[0]}. Its arguments are: {known}.")
        given = {}
        for name, value in arguments.items():
            types = self._types[name]
            if isinstance(value, str) and "string" not in types and types & {"array", "object"}:
                given[name] = value if (decoded := structure(value)) is None else decoded
            elif value is not None or "null" in types:
                given[name] = value
        if missing := [name for name in self.schema["required"] if name not in given]:
            raise BadCall(f"{self._tool} needs a value for: {', '.join(missing)}.")
        try:
            return dict(self._adapter.validate_python(given))
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadCall(f"Argument {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def _json_types(schema: Json, root: Json) -> set[str]:
    """Return the JSON types that a schema allows at its top level."""
    schema = resolved(schema, root)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return {kind for choice in choices for kind in _json_types(choice, root)}
    kind = schema.get("type", _ANY_TYPE)
    return {kind} if isinstance(kind, str) else set(kind)


def flat_parameters(types: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Json]:
    """Return a simple schema for these arguments. The built-in tools have it, and runs hash it."""
    schemas = {name: flat_schema(_adapter(kind).json_schema()) for name, kind in types.items()}
    return {"type": "object", "properties": schemas, "required": [n for n in types if n not in defaults]}


def _adapter(kind: Any) -> TypeAdapter[Json]:
    try:
        return TypeAdapter(kind, config=_LENIENT)
    except PydanticUserError:  # a model or dataclass brings its own config
        return TypeAdapter(kind)


def flat_schema(schema: Json, definitions: Mapping[str, Json] | None = None) -> Json:
    """Return a JSON schema with no references, titles or patterns, and only the first choice of a union."""
    if not isinstance(schema, dict):
        return {}
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    if "$ref" in schema:
        target = schema["$ref"].rpartition("/")[2]
        others = {name: value for name, value in definitions.items() if name != target}  # ends recursion
        rest = {name: value for name, value in schema.items() if name != "$ref"}
        return flat_schema(definitions.get(target, {"type": "object"}) | rest, others)
    flat = {name: value for name, value in schema.items() if name not in _UNPORTABLE}
    if choices := [choice for choice in schema.get("anyOf", []) if choice.get("type") != "null"]:
        return flat_schema(choices[0] | flat, definitions)
    if "items" in flat:
        flat["items"] = flat_schema(flat["items"], definitions)
    if "properties" in flat:
        flat["properties"] = {key: flat_schema(item, definitions) for key, item in flat["properties"].items()}
    return flat
