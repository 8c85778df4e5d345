import shutil
import subprocess
import sys
from collections import OrderedDict

import cloudpickle
import pytest

from automc.config import code_digest, load_code
from automc.core import InputError

MODEL = """
import helpers
from parts.base import Base

class Net(Base):
    def __init__(self):
        super(Net, self).__init__()

    def forward(self, x):
        return super().forward(x) * helpers.factor() + {offset}
"""
BASE = """
from torch import nn

class Base(nn.Module):
    def forward(self, x):
        return x + {offset}
"""


def project(folder, number):
    (folder / "parts").mkdir(parents=True)
    (folder / "model.py").write_text(MODEL.format(offset=number))
    (folder / "parts" / "base.py").write_text(BASE.format(offset=number))
    (folder / "helpers.py").write_text(f"def factor():\n    return {number}\n")
    return f"{folder}/model.py:Net"


def test_namesake_files_and_their_siblings_reach_a_process_that_cannot_see_them(tmp_path):
    models = [load_code(project(tmp_path / "code" / str(n), n), "model.source")() for n in (2, 3)]
    assert [model(1) for model in models] == [8, 15]
    payload = cloudpickle.dumps(models)
    shutil.rmtree(tmp_path / "code")
    script = "import pickle, sys; print([type(model)()(1) for model in pickle.load(sys.stdin.buffer)])"
    done = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True, cwd=tmp_path)
    assert done.stdout.strip() == b"[8, 15]", done.stderr.decode()


def test_a_file_is_imported_once_until_it_changes(tmp_path):
    path = tmp_path / "things.py"
    path.write_text("thing = [1]")
    reference, search_path = f"{path}:thing", list(sys.path)
    digest = code_digest(reference)
    assert load_code(reference, "key") is load_code(reference, "key")
    path.write_text("thing = [2]")
    assert load_code(reference, "key") == [2]
    assert digest != code_digest(reference) == code_digest(f"{shutil.copy(path, tmp_path / 'moved.py')}:thing")
    assert sys.path == search_path


def test_a_package_reference():
    assert load_code("collections:OrderedDict", "key") is OrderedDict
    assert code_digest("collections:OrderedDict") != code_digest("collections:Counter")
    with pytest.raises(InputError, match=r"^key: .*No module named 'absent_package'"):
        load_code("absent_package.nets:Net", "key")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "there is no file"),
        ("other = 1", "has no 'fn'"),
        ("1 / 0", "ZeroDivisionError"),
        ("def fn(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_failure_names_the_key(tmp_path, text, words):
    if text:
        (tmp_path / "reward.py").write_text(text)
    with pytest.raises(InputError, match=rf"^goal\.reward: .*{words}"):
        load_code(f"{tmp_path}/reward.py:fn", "goal.reward")
