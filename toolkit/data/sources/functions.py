"""A user's Python function as a source: `file.py:function` or `package.module:function`."""

import ast
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from types import ModuleType

from toolkit.data.hashing import digest
from toolkit.data.records import Item
from toolkit.data.sources.parts import Part, Reading
from toolkit.data.sources.values import make_record
from toolkit.errors import InputError
from toolkit.storage import is_url, without_secrets

_FUNCTION = re.compile(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*")
_END = object()


def names_function(path: str) -> bool:
    return not is_url(path) and _FUNCTION.fullmatch(path) is not None


def resolve_function(path: str, place: str) -> Part:
    """Finds and fingerprints the function without running its file."""
    module, _, name = path.rpartition(":")
    file = _find_file(module, place)
    code = _code_with_neighbours(file, {})
    # Any mention will do, since an import or an assignment can define the name as well as `def`.
    if not re.search(rf"\b{name}\b|import \*".encode(), code[file]):
        raise _no_function(place, module, name)
    return Part(path, None, digest([name, [text.hex() for text in code.values()]]), Reading("function"))


def _no_function(place: str, module: str, name: str) -> InputError:
    return InputError(place, f"{module} has no function named {name}.", "Correct the name after the colon.")


def _find_file(module: str, place: str) -> Path:
    if module.endswith(".py"):
        file = Path(module)
    else:
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):
            spec = None
        file = Path(spec.origin if spec and spec.origin else "")
    if file.suffix != ".py" or not file.is_file():
        raise InputError(
            place,
            f"There is no Python file or installed module {module}.",
            "Write `path/to/file.py:function`, or `package.module:function` for an installed package.",
        )
    return file.resolve()


def _code_with_neighbours(file: Path, code: dict[Path, bytes], root: Path | None = None) -> dict[Path, bytes]:
    """Add to `code` the text of `file`, and of all that it imports from its own folder and below."""
    root = root or file.parent
    try:
        code[file] = file.read_bytes()
        tree = ast.parse(code[file])
    except (OSError, SyntaxError, ValueError) as error:
        place = f"{file}:{getattr(error, 'lineno', None) or 1}"
        cause = f"The file cannot be read as Python: {getattr(error, 'msg', error)}."
        raise InputError(place, cause, "Correct the file.") from None
    for module in _imported_paths(tree, file, root):
        for imported in (module.parent / f"{module.name}.py", module / "__init__.py"):
            if imported not in code and imported.is_file():
                _code_with_neighbours(imported, code, root)
    return code


def _imported_paths(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                path = file.joinpath(*[".."] * level).resolve() if level else root
                for name in filter(None, f"{package}.{alias.name}".split(".")):
                    path /= name
                    yield path


def read_function(part: Part) -> Iterator[Item]:
    module, _, name = part.location.rpartition(":")
    file = _find_file(module, part.label)
    folder = [str(file.parent)] if module.endswith(".py") else []
    with _users_code(part, file, folder):
        function = getattr(_run_file(file) if folder else importlib.import_module(module), name, None)
        if not callable(function):
            raise _no_function(part.label, module, name)
        records = _iterate(function(), part)
    for number in count(1):
        with _users_code(part, file, folder):
            value = next(records, _END)
        if value is _END:
            return
        yield make_record(f"{part.label}, record {number}", value)


def _run_file(file: Path) -> ModuleType:
    # Not imported, because Python's bytecode cache misses an edit within the same second.
    module = ModuleType(f"toolkit_source_{digest(str(file))}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up there.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _iterate(result: object, part: Part) -> Iterator[object]:
    # A datasets.Dataset is iterable. A mapping or a DataFrame is too, but would give its keys as the texts.
    if isinstance(result, str | bytes | set) or not isinstance(result, Iterable) or hasattr(result, "keys"):
        raise InputError(
            part.label,
            f"The function returned a {type(result).__name__}, which is not a sequence of records.",
            "Yield dicts or strings, or return a list of them or one split of a data set.",
        )
    return iter(result)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The descriptor too, since the programs that the code starts write to that."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def _users_code(part: Part, file: Path, import_folders: list[str]) -> Iterator[None]:
    """Let the code import its neighbours, keep its prints out of results, and name the line where it fails."""
    sys.path[:0] = import_folders
    try:
        with _stdout_to_stderr():
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
        raise InputError(
            f"{file}:{lines[-1]}" if lines else part.label,
            without_secrets(f"{part.label} raised {type(error).__name__}: {str(error).rstrip('.')}."),
            "Correct the function, which is called without arguments. Call it from Python to see the traceback.",
        ) from None
    finally:
        for folder in import_folders:
            sys.path.remove(folder)
