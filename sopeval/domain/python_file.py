"""Import a domain's Python files, and turn their failures into one-line errors."""

import builtins
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE, read_text
from sopeval.domain.tools.isolation import stdout_to_stderr

LARGEST_MODULE = 16 * MEGABYTE
_PREFIX = "sopeval_folder_"


def import_file(path: Path) -> ModuleType:
    """Run a file as a module. It is compiled each time, so that a quick edit never meets a stale cache.

    If it changes the working directory, that is undone, and kept as the module's `__workdir__`.
    """
    text = read_text(path, LARGEST_MODULE)
    package = _Neighbours(path)
    name = f"{package.__name__}.{path.stem.replace('.', '_')}"
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(__file__=str(path), __package__=package.__name__, __builtins__=package.builtins)
    with loading(path):
        before = Path.cwd()
        exec(compile(text, path, "exec"), vars(module))
        vars(module)["__workdir__"] = None if Path.cwd() == before else Path.cwd()
    return module


@contextmanager
def loading(source: Path | str) -> Iterator[None]:
    """Keep what the code prints off stdout, and turn what it raises into one line."""
    try:
        with stdout_to_stderr():
            yield
    except (Exception, SystemExit) as error:  # a user's file can raise anything
        raise code_failure("load", source, error) from error


def code_failure(verb: str, source: Path | str, error: BaseException) -> UsageError:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(source)]
    place = f"{source}, line {lines[-1]}" if lines else source
    return UsageError(f"Cannot {verb} {place}: {type(error).__name__}: {error}. Mend that file.")


class _Neighbours(ModuleType):
    """A private package for the files beside one that we run, since two folders may each have a helpers.py.

    Its modules have an `__import__` of their own, so `import helpers` finds the right one at any time.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12])
        self.__path__ = [str(path.parent)]
        self.builtins = vars(builtins) | {"__import__": self._import}
        for name in [*_FINDER.aliases, *(n for n in list(sys.modules) if n.startswith(self.__name__))]:
            sys.modules.pop(name, None)
        _FINDER.aliases.clear()
        sys.modules[self.__name__] = self
        sys.path_importer_cache.pop(str(path.parent), None)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)

    def holds(self, name: str) -> bool:
        """True if a top-level name is a neighbour's. An installed module of that name comes first."""
        if f"{self.__name__}.{name}" in sys.modules:
            return True
        if (own := PathFinder.find_spec(name, self.__path__)) is None:
            return False
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _FINDER)
        other = next(filter(None, specs), None)
        return other is None or other.origin == own.origin or (other.origin is None and bool(own.origin))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        first = name.partition(".")[0]
        if level or not self.holds(first):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.__name__}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.__name__}.{first}"]


def _package_of(module: str) -> _Neighbours | None:
    package = sys.modules.get(module.partition(".")[0])
    return package if isinstance(package, _Neighbours) else None


class _NeighbourLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec")

    def exec_module(self, module: ModuleType) -> None:
        if package := _package_of(self.name):
            vars(module)["__builtins__"] = package.builtins
        super().exec_module(module)


class _AliasLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.name)


class _NeighbourFinder:
    """Finds the modules of the private packages, and a neighbour that `importlib` or `pickle` asks for."""

    def __init__(self) -> None:
        self.aliases: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if _package_of(name):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _NeighbourLoader(name, spec.origin)
            return spec
        for frame, _ in traceback.walk_stack(inspect.currentframe()) if path is None else ():
            if package := _package_of(str(frame.f_globals.get("__name__"))):
                if not package.holds(name):
                    break
                self.aliases.append(name)
                return ModuleSpec(name, _AliasLoader(f"{package.__name__}.{name}", ""))
        return None


_FINDER = _NeighbourFinder()
