"""Import a domain's Python files, and turn their failures into one-line errors."""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE, read_text
from sopeval.domain.tools.isolation import stdout_to_stderr

LARGEST_MODULE = 16 * MEGABYTE


def import_file(path: Path) -> ModuleType:
    """Run a file as a module. It is compiled each time, so that a quick edit never meets a stale cache."""
    text = read_text(path, LARGEST_MODULE)
    name = f"sopeval_folder_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    with loading(path), _neighbours_importable(path.parent):
        exec(compile(text, path, "exec"), vars(module))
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


@contextmanager
def _neighbours_importable(folder: Path) -> Iterator[None]:
    """Let `import helpers` find the folder's helpers.py, and then forget it: another folder may have one."""
    before = set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            own = folder / name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file == own.with_suffix(".py") or file.is_relative_to(own):
                del sys.modules[name]
