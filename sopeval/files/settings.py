"""TOML and JSON files that are checked against a pydantic model."""

import json
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from sopeval.errors import UsageError
from sopeval.files.text import MEGABYTE, read_text
from sopeval.values import Json

M = TypeVar("M", bound=BaseModel)


def read_toml(path: Path, model: type[M]) -> M:
    try:
        return check(tomllib.loads(read_text(path, MEGABYTE)), model, path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def read_json(path: Path) -> Json:
    try:
        return json.loads(read_text(path, 16 * MEGABYTE))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def check(settings: Json, model: type[M], source: Path | str) -> M:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise UsageError(f"{source}: {first_problem(error)}.") from None


def first_problem(error: ValidationError) -> str:
    """One problem in a few words, without the rejected value, which could be long or secret."""
    # A misspelt setting is also a missing one, and its spelling is what to mend.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"`{place}` is missing"
    if problem["type"] == "extra_forbidden":
        return f"`{place}` is not a known setting"
    message = problem["msg"].removeprefix("Value error, ")
    return f"`{place}`: {message}" if place else message
