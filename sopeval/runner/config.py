"""A study as one TOML file: docs/large-runs.md."""

from pathlib import Path

from pydantic import field_validator

from sopeval.domain.loader import builtin_domains
from sopeval.errors import UsageError
from sopeval.files.settings import read_toml
from sopeval.runner.settings import RunSettings
from sopeval.values import Json


class Study(RunSettings, frozen=True):
    out: Path | None = None

    @field_validator("models", "executor_model", mode="before")
    @classmethod
    def _named(cls, given: Json) -> Json:
        """A model that needs no settings may be just its name."""
        if isinstance(given, list):
            return [cls._named(model) for model in given]
        return {"name": given} if isinstance(given, str) else given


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
