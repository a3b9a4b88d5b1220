"""A study as one TOML file: docs/large-runs.md."""

from difflib import get_close_matches
from pathlib import Path

from pydantic import ValidationInfo, field_validator, model_validator

from sopeval.domain.loader import builtin_domains
from sopeval.errors import UsageError
from sopeval.files.settings import read_toml
from sopeval.models.base import ModelSettings
from sopeval.runner.settings import RunSettings
from sopeval.values import Json


class Study(RunSettings, frozen=True):
    out: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Json) -> Json:
        """A flag's name is the likely slip, since flags are singular and mix a model's settings in."""
        for name in sorted(given.keys() - cls.model_fields.keys()):
            if name in ModelSettings.model_fields:
                raise ValueError(f"`{name}` is a setting of a model. Put it beside that model's `name`")
            if nearest := get_close_matches(name, cls.model_fields, n=1):
                raise ValueError(f"`{name}` is not a known setting. Write `{nearest[0]}`")
        return given

    @field_validator("models", "domains", "modes", mode="before")
    @classmethod
    def _listed(cls, given: Json, info: ValidationInfo) -> Json:
        """One item needs no list around it, and a domain's folder may be a path."""
        items = given if isinstance(given, list | tuple) else [given]
        if info.field_name == "models":
            return [cls._named(item) for item in items]
        return [str(item) if isinstance(item, Path) else item for item in items]

    @field_validator("executor_model", mode="before")
    @classmethod
    def _named(cls, model: Json) -> Json:
        """A model that needs no settings may be just its name."""
        return {"name": model} if isinstance(model, str) else model


def read_study(path: Path) -> tuple[dict[str, Json], Path]:
    """The settings that the file gives, and its run folder. Its paths start from the file's own folder."""
    study = read_toml(path, Study)
    if not study.model_fields_set:
        raise UsageError(f"{path} holds no settings. Start from examples/paper.toml.")
    values = {name: getattr(study, name) for name in study.model_fields_set - {"out"}}
    if study.data:
        values["data"] = path.parent / study.data.expanduser()
    if "domains" in values:
        builtin = {"all", *builtin_domains()}
        folders = {name: path.parent / Path(name).expanduser() for name in study.domains}
        values["domains"] = [
            name if name in builtin or not folder.is_dir() else str(folder)
            for name, folder in folders.items()
        ]
    return values, path.parent / study.out.expanduser() if study.out else Path("runs") / path.stem
