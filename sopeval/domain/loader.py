"""Find and load domain folders. A built-in domain is loaded exactly as a user's is."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

from sopeval.domain.model import Domain, DomainConfig
from sopeval.domain.rules import Rules
from sopeval.errors import UsageError, unknown
from sopeval.files.settings import read_toml
from sopeval.records import HARNESS_TOOLS
from sopeval.sop.model import Sop
from sopeval.sop.parser import read_sop
from sopeval.tools.tool import Tool
from sopeval.values import key

CONFIG_FILE = "domain.toml"
_PORTABLE_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def builtin_domains() -> dict[str, Path]:
    root = Path(str(files("sopeval_domains")))
    return {config.parent.name: config.parent for config in sorted(root.glob(f"*/{CONFIG_FILE}"))}


def load_domains(names: Sequence[str]) -> list[Domain]:
    """Load what `--domain` names: built-in domains, `all` of them, or folders."""
    builtin = builtin_domains()
    folders: list[Path] = []
    for name in names:
        if name == "all":
            folders += builtin.values()
        elif name in builtin:
            folders.append(builtin[name])
        elif name and Path(name).is_dir():
            folders.append(Path(name).resolve())
        else:
            raise unknown("domain or folder", name, [*builtin, "all"])
    domains: dict[str, Domain] = {}
    for folder in dict.fromkeys(folders):
        if folder.name in domains:
            raise UsageError(f"{folder} and {domains[folder.name].folder} have one name. Rename a folder.")
        domains[folder.name] = load_domain(folder)
    return list(domains.values())


def load_domain(folder: Path) -> Domain:
    """Load a folder. This runs its Python files."""
    if not (folder / CONFIG_FILE).is_file():
        raise UsageError(f"{folder} has no {CONFIG_FILE}, so it is not a domain. Check the path.")
    config = read_toml(folder / CONFIG_FILE, DomainConfig)
    sop = _read_only_sop(folder)
    if leaked := [name for name in config.inputs if key(name) in map(key, sop.answer_fields)]:
        raise UsageError(f"{folder / CONFIG_FILE}: `{leaked[0]}` is an answer. Take it out of `inputs`.")
    tools = _import(folder / config.tools if config.tools.endswith(".py") else config.tools)
    rules, generator = (folder / "rules.py", folder / "generator.py")
    return Domain(
        name=folder.name,
        folder=folder,
        config=config,
        sop=sop,
        tools=_tools_in(tools),
        tools_source=inspect.getsource(tools),
        rules=_export(rules, "rules") if rules.is_file() else Rules(),
        generator=_export(generator, "generate") if generator.is_file() else None,
    )


def _read_only_sop(folder: Path) -> Sop:
    paths = sorted(folder.glob("*.sop.md"))
    if len(paths) != 1:
        raise UsageError(f"{folder} has {len(paths)} files named *.sop.md. It needs exactly one.")
    sop = read_sop(paths[0])
    if not sop.answer_fields:
        raise UsageError(f"{paths[0]} has no answer. Mark an output, as in: - `decision` (text; answer): why")
    return sop


def _tools_in(module: ModuleType) -> dict[str, Tool]:
    """Every tool at the top level of a module, on its own or in a list, in the order written."""
    values = [item for value in vars(module).values() for item in (value if type(value) is list else [value])]
    tools = {value.spec.name: value for value in values if isinstance(value, Tool)}
    for name in tools:
        if name in HARNESS_TOOLS or not _PORTABLE_TOOL_NAME.fullmatch(name):
            raise UsageError(
                f"{module.__file__}: rename the tool {name!r}. Use 1 to 64 letters, digits, `_` or `-`, "
                f"and not {' or '.join(sorted(HARNESS_TOOLS))}."
            )
    return tools


def _export(path: Path, name: str) -> Any:
    module = _import(path)
    if not hasattr(module, name):
        raise UsageError(f"{path} must define `{name}`.")
    return getattr(module, name)


def _import(source: Path | str) -> ModuleType:
    try:
        if isinstance(source, str):
            return importlib.import_module(source)
        name = f"sopeval_folder_{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
        spec = importlib.util.spec_from_file_location(name, source)
        assert spec is not None and spec.loader is not None  # always so for a .py path
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:  # a user's file can raise anything
        raise UsageError(f"Cannot load {source}: {type(error).__name__}: {error}. Mend that file.") from error
    return module
