"""Makes a stand-in importable under the original's name, with the metadata that libraries check.

Nothing is written to disk: a finder on `sys.meta_path` answers for the modules and distributions.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# These modules bind FlashAttention's compiled extension if they find the package, and then fail to
# import without it. They are shown no stand-in.
_NEED_THE_ORIGINAL = (
    "mslk.attention.fmha.flash",
    "mslk.attention.fmha.flash3",
    "transformer_engine.pytorch.attention",
    "xformers.ops.fmha.flash",
    "xformers.ops.fmha.flash3",
)


@dataclass(frozen=True)
class Package:
    """What is installed, or left alone, as a whole."""

    modules: dict[str, str]  # For each of the original's top-level names, Rapt's module.
    versions: dict[str, str]  # For each of its distributions.


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, package: Package) -> None:
        fields = f"Name: {name}\nVersion: {package.versions[name]}\nSummary: Rapt's stand-in\n"
        self.texts = {
            "METADATA": f"Metadata-Version: 2.1\n{fields}",
            "top_level.txt": "\n".join(package.modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self.texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Alias(Loader):
    """Gives Rapt's module itself, so that both names have the same classes and state."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.target)


def _take_modules(package: Package) -> dict[str, ModuleType]:
    names = [name for name in [*sys.modules] if name.partition(".")[0] in package.modules]
    return {name: sys.modules.pop(name) for name in names}


class _Finder(importlib.metadata.DistributionFinder):
    def __init__(self, package: Package, replaces: bool) -> None:
        self.package = package
        self.replaces = replaces
        self.is_hidden = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self.is_hidden:
            return None
        top, dot, rest = name.partition(".")
        if top not in self.package.modules:
            return self._hiding_from(name, path) if name in _NEED_THE_ORIGINAL else None
        if not (dot or self.replaces) and PathFinder.find_spec(name) is not None:
            self.is_hidden = True  # The program has since put a real one on its path.
            return None
        if (own := importlib.util.find_spec(self.package.modules[top] + dot + rest)) is None:
            return None
        spec = ModuleSpec(name, _Alias(own.name), origin=own.origin)
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        context = context or self.Context()
        if self.is_hidden or context.path is not sys.path:
            return
        for name in self.package.versions:
            if not context.name or re.sub(r"[-_.]+", "-", context.name).lower() == name:
                yield _Distribution(name, self.package)

    def _hiding_from(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _hidden()(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def _finders() -> list[_Finder]:
    return [x for x in sys.meta_path if isinstance(x, _Finder)]


@contextlib.contextmanager
def _hidden() -> Iterator[None]:
    shown = [(x, _take_modules(x.package)) for x in _finders() if not x.is_hidden]
    for finder, _ in shown:
        finder.is_hidden = True
    try:
        yield
    finally:
        for finder, modules in shown:
            finder.is_hidden = False
            _take_modules(finder.package)  # The original's, if the stand-in replaces one.
            sys.modules.update(modules)


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def install(package: Package, replace: bool) -> bool:
    """Whether the stand-in now answers to the package's names."""
    for finder in _finders():
        if finder.package == package and not finder.is_hidden:
            finder.replaces |= replace
            return True
    if not replace and any(map(_exists, package.modules)):
        return False
    _take_modules(package)
    sys.meta_path.insert(0, _Finder(package, replace))
    _tell_transformers(package)
    return True


def _tell_transformers(package: Package) -> None:
    """It lists the distributions when it is imported, and remembers what it did not find."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    for name in package.modules:
        getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", {})[name] = [*package.versions]
    for name, check in vars(checks).items():
        if name.startswith("is_flash_attn") and hasattr(check, "cache_clear"):
            check.cache_clear()
