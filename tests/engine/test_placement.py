import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray
import torch

from automc.config import load_config
from automc.core import InputError
from automc.engine.cluster import _autoscaler, _connection
from automc.engine.cluster._placement import Node, place_finish, place_rounds, place_search
from automc.engine.cluster._target import reaching_the_target
from automc.engine.trial._training_settings import autocast_dtype_of, device_of

GB = 10**9


def test_a_large_machine_is_filled_as_far_as_each_nodes_memory_goes():
    nodes = [Node(64, 0, 40 * GB), Node(4, 0, 400 * GB), Node(0, 0, GB)]
    assert place_search(load_config({}), nodes, 2 * GB).parallel == 20 + 4
    assert place_search(load_config({"search": {"parallel": 500}}), nodes, 2 * GB).parallel == 68


@pytest.mark.parametrize(("cpus", "parallel", "threads"), [(2, 2, 1), (8, 2, 4), (9, 2, 4)])
def test_trials_share_the_cores_that_memory_leaves_idle(cpus, parallel, threads):
    found = place_search(load_config({}), [Node(cpus, 0, 25 * GB)], 12 * GB)
    assert (found.parallel, found.threads) == (parallel, threads)


@pytest.mark.parametrize(
    ("settings", "nodes", "useful_cores", "expected"),
    [
        ({}, [Node(2, 0, 99 * GB)], 4, (1, 2, 0)),
        ({}, [Node(18, 0, 99 * GB)], 4, (4, 4, 0)),
        ({}, [Node(18, 0, 2 * GB)], 4, (2, 9, 0)),
        ({}, [Node(16, 0, 99 * GB)] * 4, 24, (4, 16, 0)),
        ({}, [Node(4, 0, 99 * GB)] * 12, 16, (3, 4, 4)),
        ({}, [Node(16, 0, 99 * GB)] * 4, 200, (1, 16, 4)),
        ({"search": {"parallel": 1}}, [Node(18, 0, 99 * GB)], 4, (1, 18, 0)),
        ({"train": {"workers": 2}}, [Node(18, 0, 99 * GB)], 4, (1, 9, 2)),
    ],
)
def test_fine_tunes_run_side_by_side_where_one_cannot_use_all_the_cores(settings, nodes, useful_cores, expected):
    found = place_rounds(load_config(settings), nodes, False, useful_cores, GB)
    assert (found.parallel, found.threads, found.train_workers) == expected


def test_exploring_takes_every_core_and_the_finish_every_gpu():
    nodes, config = [Node(32, 2, 99 * GB), Node(16, 2, 99 * GB), Node(8, 0, 99 * GB)], load_config({})
    searching, finishing = place_search(config, nodes, GB), place_finish(config, nodes, False)
    assert (searching.parallel, searching.gpus) == (32 + 16 + 8, 0)
    assert (finishing.train_workers, finishing.threads, finishing.gpus) == (4, 8, 1)
    assert place_finish(config, nodes, True).train_workers == 0
    assert place_finish(load_config({"train": {"device": "cpu"}}), nodes, False).gpus == 0
    # What is forecast for it follows its GPUs, and not the cores beside them.
    assert finishing.cores == replace(finishing, threads=1).cores == 4 * place_finish(config, nodes, True).cores


@pytest.mark.parametrize(
    ("settings", "parallel", "gpus"),
    [
        ({"train": {"device": "cuda"}}, 40, 0),
        ({"train": {"workers": 2}}, 20, 0),
        ({"train": {"epochs": 0}}, 40, 0),
        ({"train": {"epochs": 2}}, 2, 1),
        ({"space": "none"}, 2, 1),
        ({"target": {"runtime": "cuda"}}, 8, 0.25),
    ],
)
def test_trials_get_a_gpu_only_if_each_uses_it(settings, parallel, gpus):
    found = place_search(load_config(settings), [Node(32, 2, 99 * GB), Node(8, 0, 99 * GB)], GB)
    assert (found.parallel, found.gpus) == (parallel, gpus)


def ray_node(name, **resources):
    names = dict.fromkeys(("NodeID", "NodeManagerHostname", "NodeManagerAddress"), name)
    return names | {"Alive": True, "Resources": resources}


def test_gpus_that_torch_cannot_start_are_left_out_and_named(monkeypatch):
    nodes = [ray_node("good", CPU=4, GPU=2), ray_node("old", CPU=4, GPU=1), ray_node("plain", CPU=4)]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(_connection, "_has_cuda", {"good": True, "old": False}.__getitem__)
    monkeypatch.setattr(_connection, "free_resources", lambda: {node["NodeID"]: node["Resources"] for node in nodes})
    monkeypatch.setattr(_connection, "sys", SimpleNamespace(platform="linux"))
    assert _connection.live_nodes() == _connection.free_nodes() == [Node(4, 2, 0), Node(4, 0, 0), Node(4, 0, 0)]
    (warning,) = _connection.gpu_warnings(load_config({}))
    assert "GPUs of old are" in warning
    assert not _connection.gpu_warnings(load_config({"train": {"device": "cpu"}}))


def test_cuda_that_cannot_start_is_an_error_where_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = load_config({"train": {"device": "cuda"}})
    with pytest.raises(InputError, match="start CUDA"), reaching_the_target(config, uses_cluster=True):
        pass
    with pytest.raises(InputError, match="start CUDA"):
        device_of(config)
    assert device_of(load_config({})) == "cpu"


@pytest.mark.parametrize(("name", "half"), [("float32", None), ("bfloat16", torch.bfloat16), ("float16", torch.half)])
def test_a_precision_that_is_named_needs_no_probe(name, half):
    assert autocast_dtype_of(load_config({"train": {"precision": name}}), None, None, "cuda") == half


def test_a_cluster_without_cpus_is_asked_for_nodes_which_are_then_kept(monkeypatch):
    nodes, groups, arrivals = [ray_node("head")], [], [[], [ray_node("new", CPU=8, GPU=1)]]

    def wait(seconds):
        nodes.extend(arrivals.pop(0) if arrivals else [])
        return len(nodes) > 1

    def reserve(bundles):
        groups.append(SimpleNamespace(bundles=bundles, wait=wait))
        return groups[-1]

    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(_autoscaler, "placement_group", reserve)
    monkeypatch.setattr(_autoscaler, "remove_placement_group", groups.remove)
    config = load_config({"search": {"parallel": 2}, "train": {"device": "cuda"}})
    assert _autoscaler._demand(config) == [{"CPU": 1, "GPU": 1}, {"CPU": 1}]
    with _autoscaler.scaled_from_zero(config, print):
        assert [group.bundles for group in groups] == [[{"node:new": 0.001}]]
        with _autoscaler.scaled_from_zero(config, pytest.fail):
            assert len(groups) == 1
    del nodes[1]
    monkeypatch.setattr(_autoscaler, "_LONGEST_SECONDS", 0)
    with pytest.raises(InputError, match="too few came"), _autoscaler.scaled_from_zero(config, print):
        pass
    assert groups == []


def test_a_cluster_of_another_version_is_bad_input(monkeypatch):
    def init(*_, **__):
        ray._private.utils.check_version_info({"ray_version": "2.9.0", "python_version": "3.11.0"}, "this node")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(_connection, "_find", str)
    with pytest.raises(InputError, match=r"same Ray and Python.*Ray: 2\.9\.0"), _connection._join("head:6379"):
        pass


@pytest.mark.parametrize("seed", range(5))
def test_a_placement_fits_its_cluster_or_is_refused(seed):
    draw = random.Random(seed)
    for _ in range(40):
        nodes = [Node(draw.randrange(9), draw.choice([0, 0, 1, 2]), draw.randint(1, 9) * GB) for _ in range(3)]
        train = {"workers": draw.choice(["auto", 1, 2, 7]), "device": draw.choice(["auto", "cpu", "cuda"])}
        config = load_config({"train": train, "target": {"threads": draw.choice([1, 4])}})
        try:
            placements = [place_search(config, nodes, 2 * GB), place_finish(config, nodes, False)]
            placements.append(place_rounds(config, nodes, False, draw.choice([2, 4, 12]), 2 * GB))
        except InputError as error:
            assert "CPU" in str(error) or "GPU" in str(error)
            continue
        for each in placements:
            room = sum(min(node.cpus // each.threads, node.gpus // each.gpus if each.gpus else 99) for node in nodes)
            assert 1 <= each.parallel * max(each.train_workers, 1) <= room
