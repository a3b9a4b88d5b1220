"""Make a tool from a typed function: a schema for the model, and a check of each call's arguments."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_type_hints, overload

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

from sopeval.core.errors import BadCall
from sopeval.core.tools import ToolSpec, as_json
from sopeval.core.values import Json, structure

Row = Mapping[str, str]

# Models write 2 for "2" and "2" for 2. SOP-Bench's tools take both, so strictness would move scores.
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_UNPORTABLE = ("$defs", "title", "anyOf", "pattern")
DEFAULT_TIMEOUT = 30.0


class State(dict[str, Json]):
    """JSON values that tools read and change, private to one trial.

    A tool gets it by declaring a parameter of this type. It starts as what the domain's `setup(task)`
    returns, or empty, and at the end it is compared with the faithful executor's.

    Example:
        @tool(writes=True)
        def restart_node(node: str, state: State) -> None:
            state.setdefault("restarted", []).append(node)
    """


@dataclass(frozen=True)
class Dataset:
    """A domain's task rows, without the columns that would give the answer away.

    A tool gets it by declaring a parameter of this type, which the model does not see.

    Args:
        rows: Each task's cells, as text, by column.
        upstream: True to keep the defects of SOP-Bench's own tools.
        current: The row of the task being run, if there is one.

    Example:
        Dataset([{"order_id": "A1", "risk": "12"}]).find("order_id", "A1")
    """

    rows: Sequence[Row]
    upstream: bool = False
    current: Row | None = None
    _indexes: dict[str, dict[str, Row]] = field(default_factory=dict, repr=False, compare=False)
    state: State = field(default_factory=State, repr=False, compare=False)

    def for_task(self, row: Row) -> "Dataset":
        return replace(self, current=row)

    def find(self, column: str, value: str) -> Row | None:
        """Return the row with this value, or None. Of several, return the task's own, or else the first."""
        if self.current is not None and self.current.get(column) == value:
            return self.current
        if column not in self._indexes:
            self._indexes[column] = {row[column]: row for row in reversed(self.rows) if column in row}
        return self._indexes[column].get(value)


@dataclass(frozen=True)
class Tool:
    """A function that a model can call, with its schema. Make one with `@tool`.

    Args:
        spec: The name, description and argument schema that the model sees.
        run: Takes the dataset and a call's raw arguments. A ToolError that it raises goes to the model.
        timeout: Seconds for an isolated call of a user's tool. None for a built-in tool, run directly.
        has_state: True if it takes the trial's `State`.

    Example:
        get_risk.run(Dataset(rows), {"order_id": "A1"})
    """

    spec: ToolSpec
    run: Callable[[Dataset, Mapping[str, Json]], Json]
    timeout: float | None = None
    has_state: bool = False

    @property
    def may_touch_the_world(self) -> bool:
        """True for a writing tool whose effects may outlast its trial. Only an agent may call one."""
        return self.spec.writes and not self.has_state and self.timeout is not None


@overload
def tool(function: Callable[..., Json], *, writes: bool = False) -> Tool: ...
@overload
def tool(*, writes: bool = False) -> Callable[[Callable[..., Json]], Tool]: ...
def tool(
    function: Callable[..., Json] | None = None, *, writes: bool = False
) -> Tool | Callable[[Callable[..., Json]], Tool]:
    """Make a tool of a typed function, as a decorator.

    Args:
        function: May be async. Its docstring is the tool's description, and its type hints are the schema.
        writes: True if a call changes things, as in `@tool(writes=True)`. It must then be on the task's path.

    Example:
        @tool
        def get_risk(data: Dataset, order_id: str) -> int:
            "Return an order's fraud score."
            return int(find_row(data, "order_id", order_id)["risk"])
    """
    if function is None:
        return partial(tool, writes=writes)
    hints = get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters
    injected = {name: hints[name] for name in parameters if hints.get(name) in (Dataset, State)}
    visible = {name: p for name, p in parameters.items() if name not in injected and p.kind not in _STARRED}

    def body(data: Dataset, arguments: dict[str, Json]) -> Json:
        given = {name: data.state if kind is State else data for name, kind in injected.items()}
        result = function(**given, **arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    types = {name: hints.get(name, str) for name in visible}
    defaults = {name: p.default for name, p in visible.items() if p.default is not p.empty}
    made = make_tool(function.__name__, " ".join((function.__doc__ or "").split()), types, body, defaults)
    return Tool(
        made.spec.model_copy(update={"writes": writes}), made.run, has_state=State in injected.values()
    )


def make_tool(
    name: str,
    description: str,
    types: Mapping[str, Any],
    body: Callable[[Dataset, dict[str, Json]], Json],
    defaults: Mapping[str, Json] | None = None,
) -> Tool:
    """Make a tool whose arguments are not known until run time.

    Args:
        name, description: What the model sees.
        types: The type of each argument.
        body: Gets the dataset and every argument, converted to its type. Returns the result.
        defaults: The values of the optional arguments.

    Example:
        make_tool("double", "Double a number.", {"n": int}, lambda data, given: 2 * given["n"])
    """
    optional = dict(defaults or {})
    adapters = {argument: _adapter(kind) for argument, kind in types.items()}
    schemas = {argument: flat_schema(adapter.json_schema()) for argument, adapter in adapters.items()}
    required = [argument for argument in types if argument not in optional]

    def convert(argument: str, value: Json) -> Json:
        if isinstance(value, str) and schemas[argument].get("type") in ("array", "object"):
            decoded = structure(value)
            value = value if decoded is None else decoded
        try:
            return adapters[argument].validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, (argument, *problem["loc"])))
            raise BadCall(f"Argument {place}: {problem['msg']}.") from None

    def run(data: Dataset, arguments: Mapping[str, Json]) -> Json:
        if extra := [argument for argument in arguments if argument not in types]:
            raise BadCall(
                f"{name} has no argument {extra[0]}. Its arguments are: {', '.join(types) or 'none'}."
            )
        given = {argument: value for argument, value in arguments.items() if value is not None}
        if missing := [argument for argument in required if argument not in given]:
            raise BadCall(f"{name} needs a value for: {', '.join(missing)}.")
        checked = optional | {argument: convert(argument, value) for argument, value in given.items()}
        return as_json(body(data, checked))

    parameters = {"type": "object", "properties": schemas, "required": required}
    return Tool(ToolSpec(name=name, description=description, parameters=parameters), run)


def suggesting(*labels: str) -> Any:
    """Return metadata that lists usual values but allows others: `Annotated[str, suggesting("a", "b")]`."""
    return Field(json_schema_extra={"enum": list(labels)})


def _adapter(kind: Any) -> TypeAdapter[Json]:
    try:
        return TypeAdapter(kind, config=_LENIENT)
    except PydanticUserError:  # a model or dataclass brings its own config
        return TypeAdapter(kind)


def flat_schema(schema: Json, definitions: Mapping[str, Json] | None = None) -> Json:
    """Rewrite a JSON schema with no references, titles or nullable unions, which some providers refuse."""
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
