"""TOML files that are checked against a pydantic model."""

import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from sopeval.errors import UsageError
from sopeval.files.text import MEGABYTE, read_text

M = TypeVar("M", bound=BaseModel)


def read_toml(path: Path, model: type[M]) -> M:
    try:
        return model.model_validate(tomllib.loads(read_text(path, MEGABYTE)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        raise UsageError(f"{path}: {first_problem(error)}.") from None


def first_problem(error: ValidationError) -> str:
    """One problem in a few words, without the rejected value, which could be long or secret."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"`{place}` is missing"
    if problem["type"] == "extra_forbidden":
        return f"`{place}` is not a known setting"
    message = problem["msg"].removeprefix("Value error, ")
    return f"`{place}`: {message}" if place else message
