"""`rapt run`: runs a program as `python` would, with everything switched on first."""

import argparse
import atexit
import builtins
import importlib.util
import io
import multiprocessing.spawn
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from rapt._enable import enable
from rapt._report import Report, report
from rapt.compat import _timm, apex, flash_attn, flash_mla


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module's name"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS ...]",
        help="a script or a module, and its arguments",
    )


def _print_report(process: int, is_child: bool) -> None:
    found = report()
    if os.getpid() != process or (is_child and found == Report()):
        return
    who = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {process}"
    # In one piece, since other ranks may share the stream.
    print(f"rapt run, {who}\n{found}\n", end="", file=sys.stderr, flush=True)


class _SwitchesOn:
    """A process that unpickles this does as `rapt run` did."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _switch_child_on, (sys.path,)


def _switch_child_on(path: list[str]) -> None:
    sys.path[:] = path  # It shows whether there is a real `flash_attn`.
    _switch_on(is_child=True)


def _switch_on(is_child: bool) -> None:
    enable()
    apex.install()
    flash_attn.install()
    flash_mla.install()
    _timm.install()
    atexit.register(_print_report, os.getpid(), is_child)

    # A process that `multiprocessing` spawns imports the script afresh, after it has read this
    # data. A fork server would import it before.
    original = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"rapt": _SwitchesOn()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    multiprocessing.set_forkserver_preload([])


def _set_search_path(name: str, is_module: bool) -> None:
    """Puts the program's folder in the place of this command's, where Python would add one."""
    has_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if not is_module and pkgutil.get_importer(path := os.path.abspath(name)):
        sys.path[:has_folder] = [path]
    elif has_folder:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))


def _find_module(name: str) -> ModuleSpec | None:
    """Like `python -m`, it imports the packages above the module."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None
    if spec is None or spec.submodule_search_locations is None:
        return spec
    return _find_module(f"{name}.__main__")


def _load(
    name: str, is_module: bool, parser: argparse.ArgumentParser
) -> tuple[ModuleType, CodeType]:
    """The program's `__main__` module, which is still empty, and its code."""
    path = os.path.abspath(name)
    if is_module:
        spec: Any = _find_module(name)
    elif finder := pkgutil.get_importer(path):  # A folder or a zip file.
        spec = finder.find_spec("__main__")
    else:
        try:
            with io.open_code(path) as file:
                source = file.read()
        except OSError as error:
            parser.error(f"cannot open {name}: {error.strerror}")
        main = ModuleType("__main__")
        main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
        return main, compile(source, path, "exec", dont_inherit=True)

    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        parser.error(f"cannot find a module to run in {name}")
    if is_module:
        sys.argv[0] = spec.origin
    return importlib.util.module_from_spec(spec), code


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """The program's exceptions pass through, so its exit status is the process's."""
    if not options.program:
        parser.error("name a script, or a module after -m")
    sys.argv[:] = options.program
    _set_search_path(options.program[0], options.is_module)
    _switch_on(is_child=False)
    # `runpy` would take the module away again before threads and exit handlers have finished.
    main, code = _load(options.program[0], options.is_module, parser)
    vars(main).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(code, vars(main))
    return 0
