import subprocess
import sys

import pytest

from automc.controllers import make_controller
from automc.core import Choice, InputError, Range, Space

SPACE = Space((Choice("bits", (8, 32)), Range("depth", 1, 4, integer=True)), {"bits": 8, "depth": 2}, lambda _: 0)


def own(tmp_path, proposal):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "from automc.controllers import Controller\n"
        "class Half(Controller):\n"
        f"    def ask(self): return {proposal}\n"
        "class Mine(Half):\n"
        "    def tell(self, point, verdict): pass\n"
    )
    return f"{tmp_path}/mine.py"


@pytest.mark.parametrize(
    ("proposal", "message"),
    [
        ("{'bits': 4, 'depth': 2}", r"'bits' is 4, which is not one of \[8, 32\]"),
        ("{'bits': 8, 'depth': 2.5}", "'depth' is 2.5, not a whole number from 1 to 4"),
        ("{'bits': 8, 'depth': 5}", "'depth' is 5"),
        ("{'bits': 8}", "'depth' has no value"),
        ("{'bits': 8, 'depth': 2, 'width': 1}", "'width' is not a dimension"),
        ("None", "must propose a dict"),
    ],
)
def test_a_proposal_outside_the_space_is_explained(tmp_path, proposal, message):
    with pytest.raises(InputError, match=f"mine.py:Mine .*{message}"):
        make_controller(f"{own(tmp_path, proposal)}:Mine", SPACE, 0).ask()


def test_numpy_values_become_plain_ones(tmp_path):
    point = make_controller(own(tmp_path, "{'bits': np.int64(8), 'depth': np.float32(2)}") + ":Mine", SPACE, 0).ask()
    assert repr(point) == "{'bits': 8, 'depth': 2}"


@pytest.mark.parametrize(("name", "message"), [("np", "must be a subclass"), ("Half", "abstract method.*tell")])
def test_only_a_whole_controller_is_accepted(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        make_controller(f"{own(tmp_path, None)}:{name}", SPACE, 0)


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'ddpg'"):
        make_controller("dppg", SPACE, 0)


def test_the_base_class_is_light_to_import():
    code = "import sys, automc.controllers; print([name for name in ('torch', 'optuna') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
