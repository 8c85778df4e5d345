import random

import pytest

from automc.config import load_config
from automc.core import InputError
from automc.engine.cluster._placement import Node, place_finish, place_search

GB = 10**9


def test_a_large_machine_is_filled_as_far_as_each_nodes_memory_goes():
    nodes = [Node(64, 0, 40 * GB), Node(4, 0, 400 * GB), Node(0, 0, GB)]
    assert place_search(load_config({}), nodes, 2 * GB).parallel == 20 + 4
    assert place_search(load_config({"search": {"parallel": 500}}), nodes, 2 * GB).parallel == 68


@pytest.mark.parametrize(("cpus", "parallel", "threads"), [(2, 2, 1), (8, 2, 4), (9, 2, 4)])
def test_trials_share_the_cores_that_memory_leaves_idle(cpus, parallel, threads):
    found = place_search(load_config({}), [Node(cpus, 0, 25 * GB)], 12 * GB)
    assert (found.parallel, found.threads) == (parallel, threads)


def test_gpus_are_shared_in_the_search_and_all_taken_by_the_finish():
    nodes, config = [Node(32, 2, 99 * GB), Node(16, 2, 99 * GB), Node(8, 0, 99 * GB)], load_config({})
    searching, finishing = place_search(config, nodes, GB), place_finish(config, nodes, False)
    assert (searching.parallel, searching.gpus) == (16, 0.25)
    assert (finishing.train_workers, finishing.threads, finishing.gpus) == (4, 8, 1)
    assert place_finish(config, nodes, True).train_workers == 0
    assert place_search(load_config({"train": {"device": "cpu"}}), nodes, GB).gpus == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_placement_fits_its_cluster_or_is_refused(seed):
    draw = random.Random(seed)
    for _ in range(40):
        nodes = [Node(draw.randrange(9), draw.choice([0, 0, 1, 2]), draw.randint(1, 9) * GB) for _ in range(3)]
        train = {"workers": draw.choice(["auto", 1, 2, 7]), "device": draw.choice(["auto", "cpu", "cuda"])}
        config = load_config({"train": train, "target": {"threads": draw.choice([1, 4])}})
        try:
            placements = place_search(config, nodes, 2 * GB), place_finish(config, nodes, False)
        except InputError as error:
            assert "CPU" in str(error) or "GPU" in str(error)
            continue
        for each in placements:
            room = sum(min(node.cpus // each.threads, node.gpus // each.gpus if each.gpus else 99) for node in nodes)
            assert 1 <= each.parallel * max(each.train_workers, 1) <= room
