import json
import signal
import subprocess
import sys
from importlib.metadata import version

import jsonschema
import pytest
import typer
from ruamel.yaml import YAML

from automc.cli._exit import reporting_failures
from automc.config import dump_config, load_config
from automc.core import AutomcError


def automc(*arguments, cwd=None):
    return subprocess.run([sys.executable, "-m", "automc", *arguments], capture_output=True, text=True, cwd=cwd)


def test_version():
    assert automc("--version").stdout == f"automc {version('automc')}\n"


def test_bad_input_is_one_line_and_status_2(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 1")
    done = automc("search", "config.yaml", "search.tme=5m", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: search.tme: unknown key; did you mean search.time?\n"


def test_a_failure_is_status_1_with_its_message(capsys):
    with pytest.raises(typer.Exit) as caught, reporting_failures():
        raise AutomcError("every trial failed")
    assert (caught.value.exit_code, capsys.readouterr().err) == (1, "error: every trial failed\n")


def test_sigterm_is_an_interruption():
    with pytest.raises(typer.Exit) as caught, reporting_failures():
        signal.raise_signal(signal.SIGTERM)
    assert caught.value.exit_code == 130


def test_the_schema_describes_what_users_write():
    schema = json.loads(automc("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    written = {
        "model": {"source": "nets.py:Net"},
        "data": {"image": {"size": {"choices": [24, 32]}}, "augment": "flip"},
        "goal": {"limits": {"macs": "50%"}},
        "space": "none",
        "search": {"time": "5m"},
        "train": {"lr": {"low": 1e-4, "high": 1e-2, "log": True}},
    }
    validator.validate(written)
    validator.validate(YAML(typ="safe").load(dump_config(load_config(written))))
    for wrong in ({"serch": {}}, {"train": {"optimizer": {"choices": ["lion"]}}}, {"search": {"trials": 0}}):
        assert not validator.is_valid(wrong)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    done = automc("init", str(tmp_path))
    assert (done.returncode, "model.py" in done.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.py", "mine")]
