import json
import subprocess
import sys
import time

from mlflow import MlflowClient

import automc
from tests.engine.runs import AUTOMC, call, rows_of, summary_of
from tests.namespaces import isolated

TROUBLE = """
import os, time
import toy

class Net(toy.Net):
    def __init__(self, trouble):
        super().__init__(8)
        self.trouble = trouble

    def forward(self, x):
        if self.training and os.getpid() != DRIVER:
            {"hang": lambda: time.sleep(9999), "die": lambda: os.kill(os.getpid(), 9)}.get(self.trouble, int)()
            x = x * float("nan") if self.trouble == "nan" else x
        return super().forward(x)

DRIVER = os.getpid()
"""


def test_trials_that_hang_die_or_diverge_are_named_and_the_search_goes_on(project):
    (project / "trouble.py").write_text(TROUBLE)
    model = {"source": "trouble.py:Net", "args": {"trouble": {"choices": ["none", "hang", "die", "nan", "calm"]}}}
    settings = {"model": model, "data": {"source": "toy.py:load"}, "space": "none", "goal": {"maximize": "score"}}
    search = {"time": "1h", "timeout": "15s", "trials": 4, "parallel": 1, "controller": "random"}
    result = automc.search(settings | {"train": {"epochs": 1, "lr": 0.01}, "search": search})
    errors = {row["model.args.trouble"]: row["error"] for row in rows_of(project / "runs/search")}
    assert ["hung" in errors["hang"], "worker died" in errors["die"], "nan" in errors["nan"]] == [True] * 3
    assert (result.status, result.trials.failed, errors["calm"]) == ("met", 3, "")


# While the file `slow` exists, it takes long enough to be given a checkpoint, and then waits to be killed.
SLOW = """
import os, time
import toy

DRIVER = os.getpid()

class Net(toy.Net):
    def forward(self, x):
        if self.training and os.getpid() != DRIVER and os.path.exists("slow"):
            time.sleep(9999 if os.path.exists("run/checkpoint") else 0.7)
        return super().forward(x)
"""


def test_a_fine_tune_that_is_killed_goes_on_from_its_checkpoint(project):
    (project / "slowed.py").write_text(SLOW)
    (project / "slow").touch()
    run, arguments = project / "run", ["apply", "toy.yaml", "--prune", "0.5", "--sparsity", "0.5", "output=run"]
    arguments += ["model.source=slowed.py:Net", "train.epochs=8", "tracking.experiment=killed"]
    with subprocess.Popen([*AUTOMC, *arguments], stderr=subprocess.DEVNULL) as first:
        try:
            while first.poll() is None and not (run / "checkpoint").exists():
                time.sleep(0.1)
            assert "running in" in call(*arguments, expect=2).output
        finally:
            first.kill()
    seen, stopped = json.loads((run / "checkpoint/checkpoint.json").read_text())["trial"]["examples"], summary_of(run)

    (project / "slow").unlink()
    call(*arguments)
    summary, trial = summary_of(run), json.loads((run / "trials.jsonl").read_text().splitlines()[-1])["trial"]
    assert (len(rows_of(run)), trial["number"], trial["examples"]) == (1, 1, 8 * 512)
    trained_since, _ = trial["losses"][-1]
    assert 0 < trained_since == 8 * 512 - seen < 8 * 512
    assert (summary["best"]["score"] > 90, (run / "checkpoint").exists()) == (True, False)
    assert stopped["mlflow"] in (None, summary["mlflow"])
    client = MlflowClient(summary["mlflow"]["uri"])
    assert len(client.search_runs([client.get_run(summary["mlflow"]["run_id"]).info.experiment_id])) == 2


FULL_DISK = """
import os, subprocess
from tests.engine.runs import call

subprocess.run("mkdir disk && mount -t tmpfs -o size=400k tmpfs disk", shell=True, check=True)
arguments = ["apply", "toy.yaml", "--bits", "8", "train.epochs=0", "output=disk/run"]
assert "The disk is full" in call(*arguments, expect=1).output
subprocess.run("mount -o remount,size=9m disk", shell=True, check=True)
call(*arguments)
assert os.path.exists("disk/run/best/model.onnx")
"""


def test_a_full_disk_leaves_a_run_that_resumes(project, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    done = subprocess.run(isolated(["unshare", "--mount", sys.executable, "-c", FULL_DISK]), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
