"""Users' own code: importing it when they name it, and noticing when it changes.

A run or a shard folder may name a plugin, but only in messages. Nothing imports a name from data.
"""

import ast
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import GazekitError, UsageError

VARIABLE = "GAZEKIT_PLUGINS"
OWN_PACKAGES = ("gazedata", "gazetrain", "gazekit_cli")

loaded: list[str] = []
"""The plugins of this process, as `--plugin` would name them."""


def load_plugins(*plugins: str | Path) -> None:
    """Import those in $GAZEKIT_PLUGINS, and then these Python files or modules."""
    for plugin in [*filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)), *plugins]:
        is_file = str(plugin).endswith(".py")
        name = str(Path(plugin).resolve() if is_file else plugin)
        if name not in loaded:
            with _explaining(str(plugin)):
                _import_file(Path(name)) if is_file else importlib.import_module(name)
            loaded.append(name)


def discover(group: str, registry: MutableMapping[str, Any]) -> None:
    """Add what $GAZEKIT_PLUGINS and the installed entry points of `group` provide."""
    load_plugins()
    for entry_point in importlib.metadata.entry_points(group=group):
        if entry_point.name not in registry:
            with _explaining(entry_point.value):
                found = entry_point.load()
            if not isinstance(found, ModuleType):  # A module registers its own names.
                registry[entry_point.name] = found


def _import_file(path: Path) -> None:
    """As a module of its own folder, so that it and worker processes can import its neighbours."""
    if not path.is_file():
        raise UsageError(f"The plugin {path} does not exist. Check --plugin and ${VARIABLE}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    if "." in path.stem or _file_of(importlib.import_module(path.stem)) != path:
        raise UsageError(f"The plugin {path} has a dot or another module's name. Rename it.")


@contextmanager
def _explaining(plugin: str) -> Iterator[None]:
    try:
        yield
    except GazekitError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"][:1]
        place = "".join(f" in {frame.filename}, line {frame.lineno}" for frame in own)
        raise GazekitError(
            f"The plugin {plugin} cannot be loaded: {type(error).__name__}{place}: {error}"
        ) from error


def code_checksums(objects: Iterable[object]) -> dict[str, str]:
    """By module, a hash of the user's code behind these classes and functions.

    It follows imports to the user's other modules, and ignores comments and layout.
    """
    waiting, checksums = [], {}
    for each in objects:
        if isinstance(each, functools.partial):
            arguments = (*each.args, *each.keywords.items())
            checksums["partial"] = re.sub(r" at 0x\w+", "", repr(arguments))
        waiting.append(
            inspect.getmodule(each.func if isinstance(each, functools.partial) else each)
        )
    packages = {_package(module) for module in waiting if module}
    while waiting:
        module = waiting.pop()
        if module is None or module.__name__ in checksums or _package(module) in OWN_PACKAGES:
            continue
        if _package(module) in packages or _is_users(module):
            trees = list(map(ast.parse, _sources(module)))
            source = "\n".join(map(ast.unparse, trees))
            checksums[module.__name__] = f"code {hashlib.sha256(source.encode()).hexdigest()[:16]}"
            waiting += [*map(_home, vars(module).values()), *_imported_from(module, trees)]
    return dict(sorted(checksums.items()))


def _imported_from(module: ModuleType, trees: list[ast.Module]) -> Iterator[ModuleType | None]:
    """A constant that was imported does not know its module."""
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            yield sys.modules.get(importlib.util.resolve_name(name, module.__package__))


def _sources(module: ModuleType) -> Iterator[str]:
    """Of a script or a notebook, only the definitions: the rest is what calls gazekit."""
    path = _file_of(module)
    if module.__name__ != "__main__" and path and path.suffix == ".py":
        yield inspect.getsource(module)
        return
    for name, value in vars(module).items():
        is_own = _home(value) is module
        members = vars(value).values() if is_own and inspect.isclass(value) else [value] * is_own
        for member in members:
            with suppress(OSError, TypeError):  # Not a function, or one without source.
                yield textwrap.dedent(inspect.getsource(getattr(member, "fget", member)))
        if name.isupper() and isinstance(value, int | float | str):
            yield f"{name} = {value!r}"


def _home(value: object) -> ModuleType | None:
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)
    return inspect.getmodule(value) if is_code else None


def _package(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]


def _file_of(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__")
    return Path(name).resolve() if name else None


def _is_users(module: ModuleType) -> bool:
    """Whether it lies outside the standard library and the installed packages."""
    path, standard = _file_of(module), Path(sysconfig.get_path("stdlib")).resolve()
    if path is None or path.is_relative_to(standard):
        return False
    return not {"site-packages", "dist-packages"} & set(path.parts)
