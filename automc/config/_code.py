"""The Python objects that a config names, as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from automc.core import InputError, first_line

_siblings: dict[str, Path] = {}
"""The folder of each top-level module that was imported from beside a loaded file."""


def split_reference(reference: str) -> tuple[str, str]:
    module, _, name = reference.rpartition(":")
    return module, name


def split_hub(source: str) -> tuple[str, str] | None:
    """The library and the model's name, for a source such as `timm:resnet18`. An ONNX file's library is `onnx`."""
    library, _, name = source.partition(":")
    if name and library in ("timm", "torchvision", "hf", "ultralytics"):
        return library, name
    return ("onnx", source) if source.endswith(".onnx") and ":" not in Path(source).name else None


def is_reference(text: str) -> bool:
    module, name = split_reference(text)
    dotted = name if module.endswith(".py") else f"{module}.{name}"
    return all(part.isidentifier() for part in dotted.split("."))


def load_code(reference: str, key: str) -> Any:
    """Import what `reference` names. Errors name the config's `key`.

    `cloudpickle` stores whatever comes from a file, or from its siblings, by value: workers need not see the file.
    """
    if not is_reference(reference):
        raise InputError(f"{key}: expected file.py:name or package.module:name, got {reference!r}")
    where, name = split_reference(reference)
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{key}: there is no file {where}")
    try:
        module = _import_file(Path(where).absolute()) if where.endswith(".py") else importlib.import_module(where)
    # A training script may parse its own arguments on import, and exit.
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {where} raised {first_line(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{key}: {where} has no {name!r}") from None


def code_digest(reference: str) -> str:
    """Changes with the name and with the file's content, but not with the file's place."""
    where, name = split_reference(reference)
    library, model = split_hub(reference) or ("", "")
    if library in ("onnx", "ultralytics") and Path(model).is_file():
        with Path(model).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if not where.endswith(".py"):
        return hashlib.sha256(reference.encode()).hexdigest()
    try:
        return hashlib.sha256(f"{name}\n".encode() + Path(where).read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {where}: {error.strerror}") from None


def _import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # Two files called model.py, or two versions of one, are different modules.
    name = f"automc_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(path)
    _unload_shadowed_modules(path.parent)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _register_siblings(path.parent)
        sys.path.remove(str(path.parent))
    cloudpickle.register_pickle_by_value(module)
    return module


def _unload_shadowed_modules(folder: Path) -> None:
    """Let this folder's `utils` be imported even though another folder's already was."""
    for name in sys.modules.copy():
        top = name.partition(".")[0]
        if _siblings.get(top, folder) != folder and ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
            del sys.modules[name]


def _register_siblings(folder: Path) -> None:
    # By name, not by what lies below the folder: that may include a whole virtual environment.
    for name, module in sys.modules.copy().items():  # Another thread may be importing.
        if "." in name or name == "automc" or not isinstance(module, ModuleType):
            continue
        places = (vars(module).get("__file__"), *(vars(module).get("__path__") or ()))
        if str(folder / f"{name}.py") in places or str(folder / name) in places:
            _siblings[name] = folder
            cloudpickle.register_pickle_by_value(module)
