import multiprocessing
import time

import pytest

from automc.core import InputError
from automc.store import Job, RunFolder


def test_holding_a_new_folder_creates_nothing(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with folder.hold():
        assert not folder.is_running() and not list(tmp_path.iterdir())
        with folder.claim({}):
            assert folder.is_running()
    assert not folder.is_running()


def test_a_run_is_held_before_and_after_its_claim(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOMC_JOB", "automc-1")
    folder, other = RunFolder(tmp_path), RunFolder(tmp_path)
    folder.write_job(Job("http://head:8265", "automc-1"))
    with folder.hold():
        with pytest.raises(InputError, match="Another search"), other.hold():
            pass
        with folder.claim({}):
            pass
        assert other.is_running()
    assert not other.is_running() and other.job() == Job("http://head:8265", "automc-1")
    monkeypatch.delenv("AUTOMC_JOB")
    with other.hold():
        assert other.job() is None


def test_a_stop_reaches_only_the_command_that_is_running(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.claim({}):
        RunFolder(tmp_path).request_stop()
        assert folder.stop_requested()
    assert not folder.stop_requested()
    with folder.hold():
        assert not folder.stop_requested()
        RunFolder(tmp_path).request_stop()
        with folder.claim({}):
            assert folder.stop_requested()


def test_a_search_keeps_its_id_and_another_gets_its_own(tmp_path):
    folder, ids = RunFolder(tmp_path), []
    (tmp_path / "automc.json").write_text('{"format": 1, "identity": {"seed": "0"}}')
    for seed in "001":
        with folder.claim({"seed": seed}):
            ids.append(folder.search_id())
    assert all(ids) and ids[0] == ids[1] != ids[2]


def hold_for_ever(path, held):
    with RunFolder(path).claim({}):
        held.set()
        time.sleep(600)


def test_a_kill_frees_the_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    held = context.Event()
    process = context.Process(target=hold_for_ever, args=(tmp_path, held), daemon=True)
    process.start()
    assert held.wait(60) and RunFolder(tmp_path).is_running()
    process.kill()
    process.join()
    assert not RunFolder(tmp_path).is_running()
