"""One script, in a namespace of its own, makes every run on one private Ray and prints what it saw."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from ray import tune

from automc.core import AutomcError
from automc.engine.cluster._connection import connect
from automc.trainers._ray_train import run_on_ray_train
from tests.namespaces import add_interface, attempts_to_leave, isolated, listeners

ELEMENTS = 5_000_000


def controller():
    raylet = psutil.Process().parent()
    controllers = (each for each in raylet.children() if "TrainController" in " ".join(each.cmdline()))
    # The last run's may still be exiting.
    process = max(controllers, key=psutil.Process.create_time)
    return {"controller_has_torch": any("libtorch" in mapped.path for mapped in process.memory_maps())}


def all_reduce():
    ones = ray.put(torch.ones(ELEMENTS))

    def work():
        total = ray.get(ones) * (dist.get_rank() + 1)
        dist.all_reduce(total)
        return total, {
            "rank": dist.get_rank(),
            "threads": torch.get_num_threads(),
            "listeners": listeners(),
        } | controller()

    total, seen = run_on_ray_train(work, 2, {"CPU": 1})
    return seen | {"values": total.unique().tolist(), "elements": len(total)}


def fail():
    def work():
        raise ValueError(f"{dist.get_world_size()} worker, {torch.get_num_threads()} threads")

    return run_on_ray_train(work, 1, {"CPU": 2})


def ask_too_much():
    return run_on_ray_train(dist.get_rank, 3, {"CPU": 1})


CASES = {case.__name__: case for case in (ask_too_much, fail, all_reduce)}


class Trial(tune.Trainable):
    def step(self):
        try:
            seen = CASES[self.config["case"]]()
        except AutomcError as error:
            seen = f"{type(error).__name__}: {error}"
        return {"seen": json.dumps(seen), "done": True}

    def reset_config(self, new_config):
        return True


def kill_a_caller():
    caller = ray.remote(num_cpus=0)(lambda: run_on_ray_train(lambda: time.sleep(600), 1, {"CPU": 2})).remote()
    while ray.available_resources().get("CPU"):
        assert not ray.wait([caller], timeout=0.1)[0], ray.get(caller)
    ray.cancel(caller, force=True)


def main():
    add_interface()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with connect(None) as scratch:
        # The trials then need the cores that this run held.
        kill_a_caller()
        results = tune.Tuner(
            tune.with_resources(Trial, tune.PlacementGroupFactory([{"memory": 1}])),
            param_space={"case": tune.grid_search(list(CASES))},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
            run_config=tune.RunConfig(
                storage_path=str(scratch),
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        assert not results.errors, results.errors
        seen = {result.config["case"]: json.loads(result.metrics["seen"]) for result in results}
    print(json.dumps(seen | {"attempts": attempts_to_leave()}))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two workers need two cores")
    folder = tmp_path_factory.mktemp("train")
    done = subprocess.run(
        isolated([sys.executable, "-m", "tests.trainers.test_ray_train"]),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(folder), "HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr, "files": list(folder.iterdir())}


def test_two_workers_reduce_and_rank_zero_answers(seen):
    reduced = seen["all_reduce"]
    assert (reduced["values"], reduced["elements"]) == ([1 + 2], ELEMENTS)
    assert (reduced["rank"], reduced["threads"]) == (0, 1)


def test_the_controller_does_not_load_torch(seen):
    assert seen["all_reduce"]["controller_has_torch"] is False


def test_an_error_comes_back_with_its_message(seen):
    assert seen["fail"] == "AutomcError: Training failed on worker 0: ValueError: 1 worker, 2 threads"


def test_a_request_beyond_the_cluster_is_refused(seen):
    assert seen["ask_too_much"].startswith("InputError")
    assert "room for 2" in seen["ask_too_much"]


def test_stays_on_loopback(seen):
    assert set(seen["all_reduce"]["listeners"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert seen["attempts"] == 0


def test_leaves_no_files_and_prints_nothing(seen):
    assert seen["files"] == []
    assert seen["stderr"] == ""


if __name__ == "__main__":
    main()
