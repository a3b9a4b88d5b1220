"""Read a folder in SOP-Bench's layout: sop.txt, metadata.json, toolspecs.json, tools.py and a CSV."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel, Field

from sopeval.core.errors import ToolError, UsageError
from sopeval.core.files import check, read_json
from sopeval.core.tabular import read_table
from sopeval.core.tools import ToolSpec, as_json
from sopeval.core.values import Json, normalize_name
from sopeval.domain.model import EXPECTED_TOOLS, ROW_NUMBER, DomainConfig, SpecFile
from sopeval.domain.python_file import loading
from sopeval.domain.tools.tool import Dataset, Tool

INFORMAL_FILE = "sop.txt"
METADATA_FILE = "metadata.json"
SPECS_FILE = "toolspecs.json"
DISPATCHER = "process_tool_call"
_TASK_FILES = ("test_set_with_outputs.csv", "test_set.csv", "data.csv")
_WITHOUT_ANSWERS = "test_set_without_outputs.csv"
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class Metadata(BaseModel):
    description: str = ""
    output_columns: list[str] = Field(min_length=1)
    input_columns: list[str] | None = None


def read_metadata(folder: Path) -> Metadata:
    return check(read_json(folder / METADATA_FILE), Metadata, folder / METADATA_FILE)


def derive_config(folder: Path) -> DomainConfig:
    """Return the domain.toml that the folder would have. No answer is ever an input."""
    metadata, table = read_metadata(folder), _task_file(folder)
    rows = read_table(table, [*metadata.output_columns, *(metadata.input_columns or [])])
    if not rows:
        raise UsageError(f"{table} has no tasks. Add a row under the header.")
    hidden = {EXPECTED_TOOLS, *map(normalize_name, metadata.output_columns)}
    columns = [name for name in rows[0].cells if normalize_name(name) not in hidden]
    listed = metadata.input_columns or _also_without_answers(folder, columns)
    if not (inputs := [name for name in listed if normalize_name(name) not in hidden]):
        raise UsageError(f"{folder / METADATA_FILE} leaves nothing to show the model. List `input_columns`.")
    has_ids = len({row.cells[columns[0]] for row in rows} - {""}) == len(rows)
    return DomainConfig(
        description=metadata.description,
        tasks=table.name,
        id_column=columns[0] if has_ids else ROW_NUMBER,
        inputs=inputs,
        answers=metadata.output_columns,
    )


def _task_file(folder: Path) -> Path:
    usual = [folder / name for name in _TASK_FILES if (folder / name).is_file()]
    others = [path for path in folder.glob("*.csv") if path.name != _WITHOUT_ANSWERS]
    if not usual and len(others) != 1:
        raise UsageError(
            f"{folder} has {len(others)} CSV files. Name the one with the tasks {_TASK_FILES[0]}."
        )
    return (usual or others)[0]


def _also_without_answers(folder: Path, columns: list[str]) -> list[str]:
    """Return the columns that the authors' copy without answers keeps. The others may leak the answer."""
    try:
        rows = read_table(folder / _WITHOUT_ANSWERS, columns[:1])
    except UsageError:
        return columns
    kept = set(map(normalize_name, rows[0].cells if rows else columns))
    return [name for name in columns if normalize_name(name) in kept]


def specified_tools(path: Path, module: ModuleType | None) -> tuple[list[Tool], SpecFile]:
    """Return the tools in a toolspecs.json. As in SOP-Bench, arguments reach the code unchecked."""
    written = read_json(path)
    entries = written.get("tools") if isinstance(written, dict) else written
    if not isinstance(entries, list):
        raise UsageError(f"{path} is not a list of tools. Write one, each with a `name`.")
    functions = _functions(module) if module else {}
    specs = [_spec(entry, position, path) for position, entry in enumerate(entries, 1)]
    tools = [Tool(spec, partial(_run, functions, spec.name)) for spec in specs]
    return tools, SpecFile(path, specs, functions)


def _spec(entry: Json, position: int, path: Path) -> ToolSpec:
    """Read Bedrock's `toolSpec`, or the flat shape, whose `parameters` may each say `required`."""
    try:
        spec = entry.get("toolSpec") or entry.get("function") or entry
        schema = spec.get("inputSchema") or spec.get("input_schema") or spec.get("parameters") or {}
        schema = schema.get("json", schema)
        if schema.get("type") != "object" and "properties" not in schema:
            schema = {
                "properties": {name: _argument(one) for name, one in schema.items()},
                "required": [name for name, one in schema.items() if one.get("required")],
            }
        parameters: dict[str, Json] = {"type": "object", "properties": {}} | schema
        sound = all(isinstance(one, dict) for one in parameters["properties"].values())
        if sound and all(isinstance(name, str) for name in parameters.get("required", [])):
            return ToolSpec(
                name=spec["name"], description=spec.get("description") or "", parameters=parameters
            )
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise UsageError(
        f"{path}: cannot read tool {position}. Give it a `name`, and an object for each argument."
    )


def _argument(written: Mapping[str, Json]) -> dict[str, Json]:
    schema = {name: value for name, value in written.items() if name != "required"}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = _PYTHON_TYPES.get(kind, kind)
    return schema


def public_functions(module: ModuleType) -> dict[str, Callable[..., Json]]:
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
    }


def _functions(module: ModuleType) -> dict[str, Callable[..., Json]]:
    """Return the methods of the file's manager class, or else its functions."""
    for name, value in vars(module).items():
        is_own_class = inspect.isclass(value) and value.__module__ == module.__name__
        if is_own_class and (name.endswith("Manager") or hasattr(value, DISPATCHER)):
            with loading(module.__file__ or name):
                methods = inspect.getmembers(value(), inspect.isroutine)
            return {method: bound for method, bound in methods if not method.startswith("_")}
    return public_functions(module)


def _run(
    functions: Mapping[str, Callable[..., Json]], name: str, _data: Dataset, arguments: Mapping[str, Json]
) -> Json:
    if DISPATCHER in functions:
        return as_json(functions[DISPATCHER](name, dict(arguments)))
    if name not in functions:
        raise ToolError(f"{name} is not implemented.")
    return as_json(functions[name](**arguments))
