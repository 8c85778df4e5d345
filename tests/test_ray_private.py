"""Ray's private modules and methods may change in any release, so one file holds every use of them."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "automc"
ALLOWED = PACKAGE / "_ray_private.py"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private names that are imported from Ray, reached through its objects, or overridden in its classes."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    from_ray = {name: path for name, path in imported.items() if path.split(".")[0] == "ray"}
    if not from_ray:
        return []
    found = [path for path in from_ray.values() if "ray.core." in path or any(map(is_private, path.split(".")))]
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls") and not ast.unparse(node).startswith(("os.", "torch.")):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.ClassDef):
            for base in map(ast.unparse, node.bases):
                if base.split(".")[0] in from_ray:
                    found += overridden(node, base, from_ray)
    return found


def overridden(node, base, from_ray):
    head, dot, rest = base.partition(".")
    methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef) and is_private(each.name)]
    return [name for name in methods if hasattr(pkgutil.resolve_name(from_ray[head] + dot + rest), name)]


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import services",
        "from ray import _raylet",
        "import ray._common.utils",
        "from ray.core.generated import gcs_pb2",
        "from ray.train.v2._internal.callbacks import AcceleratorSetupCallback",
        "import ray\nray._private.worker.global_worker",
        "import ray\nclient._do_request()",
        "from ray import tune\nclass Trial(tune.Trainable):\n    def _setup_logdir(self): ...",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_uses(source)


def test_only_one_file_uses_what_is_private_to_ray():
    found = {path: private_uses(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert {path: uses for path, uses in found.items() if uses}.keys() == {ALLOWED}


def test_that_file_imports_nothing_heavy():
    code = "import sys, automc._ray_private; print(sorted({'ray', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).strip() == "[]"
