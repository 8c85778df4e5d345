"""What a search does across two nodes, and what it survives. Needs root, for network namespaces, and two cores.

cluster.py FOLDER lost_node   two workers on two nodes, streamed data, and the second node killed in mid-training
cluster.py FOLDER device      all timing on the second node
cluster.py FOLDER kills       ten kills at random moments
cluster.py FOLDER scaling     the trials that one and two one-core nodes finish
cluster.py FOLDER driver      the driver's CPU time for each trial, up to 1,000 trials or `--trials`
"""

import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import psutil
from cifar import HERE, data_settings, parser_for, trials_of

from tests.namespaces import two_nodes

SEARCH = [sys.executable, "-m", "automc", "search"]
LETTERS = """
model: {source: "torchvision.ops:MLP", args: {in_channels: 16, hidden_channels: [96, 96, 96, 96, 96, 96, 26]}}
data: {train: train.csv, label: Letter}
pretrain: {epochs: 8}
goal: {minimize: params, max_drop: 3}
"""


def letters(folder: Path, out: Path, *settings: str) -> list[str]:
    shutil.copy(folder / "data/letter/train.csv", out)
    (out / "letters.yaml").write_text(LETTERS)
    return [*SEARCH, str(out / "letters.yaml"), f"output={out / 'run'}", *settings]


def outcome(run: Path) -> dict[str, Any]:
    summary = json.loads((run / "summary.json").read_text())
    trials = [(each["number"], each["fidelity"], each["examples"], each["error"]) for each in trials_of(run)]
    return {"status": summary["status"], "trials": summary["trials"], "last": trials[-3:]}


def lost_node(folder: Path, out: Path) -> dict[str, Any]:
    command = letters(folder, out, "train.workers=2", "data.memory=100kB", "search.time=200s")
    with two_nodes(out) as head, ThreadPoolExecutor() as pool:
        search = pool.submit(head.run, [*command, f"cluster.address={head.address}"], cwd=out, check=True)
        while not (search.done() or (out / "run/checkpoint").exists()):
            time.sleep(0.2)
        head.peer.kill()
        search.result()
    return outcome(out / "run")


def device(folder: Path, out: Path) -> dict[str, Any]:
    command = letters(
        folder, out, "target.resource=device", "goal.minimize=latency", "train.epochs=0", "search.trials=6"
    )
    with two_nodes(out) as head, ThreadPoolExecutor() as pool:
        search = pool.submit(head.run, [*command, f"cluster.address={head.address}"], cwd=out, check=True)
        timers = set()
        while not search.done():
            for name, node in (("head", head), ("device", head.peer)):
                if node.run(["pgrep", "-f", "^ray::LatencyTimer"], capture_output=True).stdout:
                    timers.add(name)
            time.sleep(1)
        search.result()
    return outcome(out / "run") | {"timed on": sorted(timers)}


def kills(folder: Path, out: Path) -> dict[str, Any]:
    """Each kill comes 5 to 55 seconds after the start, which may be in any phase."""
    command, log = letters(folder, out, "search.time=7m"), out / "run/trials.jsonl"
    draw, finished, moments = random.Random(0), {}, []
    for _ in range(10):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as search:
            time.sleep(draw.uniform(5, 55))
            search.kill()
            moments.append(search.stderr.read().strip().rpartition("\n")[2].partition("] ")[2][:24])
        for trial in trials_of(log.parent) if log.exists() else ():
            assert finished.setdefault(trial["number"], _essence(trial)) == _essence(trial), "a trial was run again"
    assert finished, "every kill came before the first trial had finished, so nothing could be lost"
    subprocess.run(command, check=True)
    trials = {trial["number"]: _essence(trial) for trial in trials_of(log.parent)}
    repaired = [json.dumps(each["policy"]) for each in trials_of(log.parent) if each["fidelity"] == "repaired"]
    return outcome(log.parent) | {
        "killed during": moments,
        "finished before a kill": len(finished),
        "lost": sum(trials.get(number) != trial for number, trial in finished.items()),
        "duplicated": len(repaired) - len(set(repaired)),
    }


def _essence(trial: dict[str, Any]) -> tuple[Any, ...]:
    return trial["policy"], trial["started"], trial["metrics"] and trial["metrics"]["score"]


def scaling(folder: Path, out: Path) -> dict[str, Any]:
    """Both searches start from a cold cache, so that their search phases are equally long."""
    rates = {}
    with two_nodes(out, cores=(0, 1)) as head:
        for nodes in (2, 1):
            run, settings = out / f"run{nodes}", data_settings(folder, "resnet20_macs")
            settings += ["data.test=null", "train.epochs=0", "search.time=5m", f"cluster.address={head.address}"]
            command = [*SEARCH, HERE / "resnet20_macs.yaml", *settings, f"output={run}"]
            head.run(command, cwd=out, env={"AUTOMC_CACHE": f"{run}.cache"}, check=True)
            seconds = json.loads((run / "summary.json").read_text())["phases"]["search"]
            rates[nodes] = {"trials": len(trials_of(run)), "seconds": seconds, "rate": len(trials_of(run)) / seconds}
            if nodes == 2:
                head.peer.check(sys.executable, "-m", "ray.scripts.scripts", "stop")
    return {"by nodes": rates, "ratio": rates[2]["rate"] / rates[1]["rate"]}


def driver(folder: Path, out: Path, trials: int) -> dict[str, Any]:
    """All of its threads count. MLflow's writer is a process of its own, whose time is given apart."""
    search = psutil.Popen(letters(folder, out, "train.epochs=0", f"search.trials={trials}", "search.time=1h"))
    table, marks = out / "run/trials.csv", {}
    while search.poll() is None:
        count = table.read_text().count("\n") - 1 if table.exists() else 0
        if count >= 50 and (mark := (count - 50) // 100) not in marks:
            writer = next(child for child in search.children() if "mlflow" in child.cmdline()[-1])
            marks[mark] = count, sum(search.cpu_times()[:2]), sum(writer.cpu_times()[:2])
        time.sleep(0.3)
    return {
        f"ms from trial {first[0]}": {
            name: round(1000 * (last[at] - first[at]) / (last[0] - first[0]), 1)
            for at, name in ((1, "driver"), (2, "mlflow"))
        }
        for first, last in pairwise(marks.values())
    }


def main() -> None:
    experiments = {each.__name__: each for each in (lost_node, device, kills, scaling, driver)}
    parser = parser_for(__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--trials", type=int, default=1000, help="for `driver`")
    args = parser.parse_args()
    experiments["driver"] = partial(driver, trials=args.trials)
    (out := args.out.resolve() / args.experiment).mkdir(parents=True)
    print(json.dumps(experiments[args.experiment](args.folder.resolve(), out)))


if __name__ == "__main__":
    main()
