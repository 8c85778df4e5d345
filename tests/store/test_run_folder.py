import csv
import json
import math
import multiprocessing
import os
import random
import shutil
import time
import tracemalloc
from dataclasses import replace

import pytest

from automc.core import (
    Artifact,
    AutomcError,
    Checkpoint,
    Entry,
    InputError,
    LayerPolicy,
    Manifest,
    Metrics,
    ModelFile,
    Policy,
    PruningPlan,
    Summary,
    Trial,
)
from automc.store import RunFolder, read_artifact

IDENTITY = {"model.weights": "abc", "goal.max_drop": "1.0"}
FILES = {"model.onnx", "model.safetensors", "policy.json", "manifest.json"}


def trial(number, **changes):
    policy = Policy(layers={"conv": LayerPolicy(8, 8)}, removed_blocks=("block",))
    base = Trial(number, "completed", "short", policy, metrics=Metrics(90.0, 2.0, 100, 10, 40), baseline_latency_ms=5.0)
    return replace(base, **changes)


def artifact(number):
    manifest = Manifest(surgery=PruningPlan(kept={"conv.weight": {0: (number,)}}))
    return Artifact(
        ModelFile(b"onnx%d" % number), ModelFile(b"weights%d" % number), Policy(overrides={"n": number}), manifest
    )


def loaded(artifact):
    """With its files in memory, to compare."""
    files = {name: ModelFile(getattr(artifact, name).read()) for name in ("file", "weights")}
    return replace(artifact, **files, extras={name: ModelFile(file.read()) for name, file in artifact.extras.items()})


def contents(folder):
    """The content of each model file that takes room on disk."""
    files = [
        path for path in folder.path.rglob("*") if path.is_file() and path.suffix not in (".json", ".lock", ".digests")
    ]
    return sorted({path.stat().st_ino: path.read_bytes() for path in files}.values())


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with folder.claim(IDENTITY):
        yield folder


def test_checking_and_reading_create_nothing(tmp_path):
    folder = RunFolder(tmp_path / "runs" / "new")
    folder.check()
    RunFolder(tmp_path).check()
    assert (folder.trials(), folder.summary(), folder.kept()) == ([], None, set())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("place", "cause"),
    [(".", "other files"), ("notes", "not a folder"), ("notes/run", "not a folder"), ("x" * 300, "cannot be used")],
)
def test_other_places_are_refused_and_left_alone(tmp_path, place, cause):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match=f"{cause}.*`output`"), RunFolder(tmp_path / place).claim(IDENTITY):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_an_unwritable_place_is_refused(tmp_path):
    (tmp_path / "shut").mkdir(mode=0o555)
    with pytest.raises(InputError, match="not writable"):
        RunFolder(tmp_path / "shut" / "run").check()


def test_a_second_claim_is_refused(folder):
    with pytest.raises(InputError, match="Another search"), RunFolder(folder.path).claim(IDENTITY):
        pass


def test_identity_binds_only_once_there_is_a_trial(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.claim({"seed": "9"}):
        pass
    with folder.claim(IDENTITY):
        folder.append(trial(0))
    changed = {"model.weights": "abc", "seed": "1"}
    with pytest.raises(InputError, match=r"different `goal.max_drop`, `seed`\..*`output`"), folder.claim(changed):
        pass
    with folder.claim(IDENTITY):
        assert folder.trials() == [trial(0)]
    assert folder.identity() == IDENTITY and RunFolder(tmp_path / "missing").identity() is None


@pytest.mark.parametrize("seed", range(5))
def test_a_log_torn_anywhere_keeps_every_whole_record(folder, seed):
    rng, log, records = random.Random(seed), folder.path / "trials.jsonl", []
    for step in range(25):
        records.append(trial(rng.randrange(8), reward=float(step), error="línea\n\u2028two"))
        start = log.stat().st_size if log.exists() else 0
        folder.append(records[-1])
        if rng.random() < 0.4:
            os.truncate(log, rng.randrange(start, log.stat().st_size))
            records.pop()
        assert {t.number: t for t in folder.trials()} == {t.number: t for t in records}


def test_a_diverged_trial_reads_back(folder):
    folder.append(trial(0, reward=-math.inf, losses=((64, math.nan),), metrics=Metrics(math.nan, 1.0, 1, 1, 1)))
    (read,) = folder.trials()
    assert read.reward == -math.inf and math.isnan(read.losses[0][1]) and math.isnan(read.metrics.score)


def test_format_1_opens_and_other_lines_are_named(folder):
    line = '{"format":1,"trial":{"number":0,"status":"failed","fidelity":"short","policy":{"format":1}}}\n'
    (folder.path / "trials.jsonl").write_text(line)
    assert folder.trials() == [Trial(0, "failed", "short", Policy())]
    for second, cause in [("{]\n", "line 2, is damaged"), ('{"format":2}\n', "newer automc")]:
        (folder.path / "trials.jsonl").write_text(line + second)
        with pytest.raises(InputError, match=cause):
            folder.trials()


def test_the_table_has_numbers_and_no_formulas(folder):
    policy = Policy(overrides={"train.lr": 0.01, "=key": "@value", "sizes": [1, 2]})
    folder.write_table(
        [trial(1, status="failed", metrics=None, error=" =1+1\nx"), trial(0, reward=-2.0, policy=policy)]
    )
    with (folder.path / "trials.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert list(first)[:8] == ["trial", "status", "reward", "score", "latency_ms", "macs", "params", "size_bytes"]
    assert [first[key] for key in ("reward", "speedup", "train.lr", "sizes")] == ["-2.0", "2.5", "0.01", "[1, 2]"]
    assert (first["'=key"], second["error"], second["score"]) == ("'@value", "' =1+1\nx", "")


def test_models_are_kept_copied_and_dropped(folder):
    for number in (1, 2):
        folder.keep(f"t{number}", artifact(number))
        folder.set_best(f"t{number}")
    folder.drop("t2")
    assert folder.kept() == {"t1"} and loaded(folder.artifact("t1")) == artifact(1)
    assert loaded(read_artifact(folder.path / "best")) == artifact(2)
    assert {path.name for path in (folder.path / "best").iterdir()} == FILES


def test_a_bad_model_folder_is_explained(folder):
    folder.keep("a", artifact(1))
    folder.set_best("a")
    (folder.path / "front/a/model.onnx").unlink()
    (folder.path / "best/policy.json").write_text("{")
    causes = {".": "run folder.*best", "gone": "not a folder", "front/a": "lacks model.onnx", "best": "json is damaged"}
    for place, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_artifact(folder.path / place)


def test_no_path_leads_outside(folder, tmp_path):
    summary = Summary(best=Entry(90.0, 1.0, 1, 1, 1, None, 1, 2.0, "best"))
    folder.write_summary(summary)
    assert folder.summary() == summary
    assert json.loads((folder.path / "summary.json").read_text())["format"] == 1
    folder.write_summary(replace(summary, best=replace(summary.best, path="../other")))
    (tmp_path / "other").mkdir()
    (folder.path / "front").mkdir()
    (folder.path / "front/link").symlink_to(tmp_path / "other")
    for call in (folder.summary, lambda: folder.drop("link"), lambda: folder.drop(".."), lambda: folder.artifact("/")):
        with pytest.raises(InputError):
            call()
    assert (tmp_path / "other").exists()


def write_for_ever(path, started):
    folder = RunFolder(path)
    started.set()
    with folder.claim(IDENTITY):
        for number in range(len(folder.trials()), 10**6):
            folder.keep("a", artifact(number))
            folder.set_best("a")
            folder.append(trial(number))


def test_a_kill_at_any_moment_leaves_a_run_that_resumes(tmp_path):
    rng, folder, context = random.Random(0), RunFolder(tmp_path / "run"), multiprocessing.get_context("fork")
    for attempt in range(25):
        started = context.Event()
        process = context.Process(target=write_for_ever, args=(folder.path, started), daemon=True)
        process.start()
        started.wait()
        time.sleep(rng.random() * attempt * 0.004)
        process.kill()
        process.join()
        with folder.claim(IDENTITY):
            numbers = [t.number for t in folder.trials()]
            assert numbers == list(range(len(numbers)))
            assert not list(folder.path.rglob("*.automc-*"))
            if numbers:
                best = loaded(read_artifact(folder.path / "best"))
                assert best in (artifact(numbers[-1]), artifact(numbers[-1] + 1))


def test_further_files_travel_with_their_model_and_stay_inside(folder, tmp_path):
    extras = {"model.tflite": ModelFile(b"TFL3"), "hf/onnx/model.onnx": ModelFile(b"unpooled")}
    folder.keep("a", replace(artifact(1), extras=extras))
    folder.set_best("a")
    folder.save_baseline(folder.artifact("a"))
    assert loaded(read_artifact(folder.path / "best")).extras == extras
    assert {path.name for path in (folder.path / "baseline").iterdir()} == {"model.onnx", "model.tflite"}
    assert folder.shipped_file("best") == "best/model.tflite"
    for name in ("../x", "hf/../../x", str(tmp_path / "x"), "", "model.onnx", "model.gguf"):
        with pytest.raises(AutomcError, match="cannot name"):
            folder.keep("b", replace(artifact(2), extras={name: ModelFile(b"x")}))
    (tmp_path / "secret").write_text("x")
    (folder.path / "front/a/hf/link").symlink_to(tmp_path / "secret")
    with pytest.raises(InputError, match="leads outside"):
        folder.artifact("a")


def test_equal_files_are_on_disk_once(folder):
    folder.save_pretrained(b"weights1")
    folder.keep("a", artifact(1))
    folder.save_baseline(artifact(1))
    # A resumed search has not seen these files being written.
    folder = RunFolder(folder.path)
    int8 = replace(artifact(1), file=ModelFile(b"onnx8"), extras={"hf/onnx/model.onnx": ModelFile(b"onnx8")})
    folder.keep("b", int8)
    folder.set_best("b")
    assert contents(folder) == [b"onnx1", b"onnx8", b"weights1"]
    assert loaded(read_artifact(folder.path / "best")) == int8


def test_without_links_files_are_copied(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    folder.keep("a", artifact(1))
    folder.set_best("a")
    assert contents(folder) == [b"onnx1", b"onnx1", b"weights1", b"weights1"]


def test_a_large_file_is_stored_without_being_loaded_and_its_source_is_left_alone(folder, tmp_path):
    (source := tmp_path / "large").write_bytes(os.urandom(8_000_000))
    before = source.stat()
    tracemalloc.start()
    folder.keep("a", replace(artifact(1), file=ModelFile(source)))
    RunFolder(folder.path).set_best("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000 and (folder.path / "best/model.onnx").read_bytes() == source.read_bytes()
    assert (source.stat().st_mode, source.stat().st_nlink) == (before.st_mode, 1)


def test_a_file_that_is_overwritten_through_best_is_never_taken_for_the_trial(folder):
    folder.keep("a", artifact(1))
    folder.set_best("a")
    best = folder.path / "best/model.onnx"
    assert best.stat().st_mode & 0o200, "a copy would be read-only too, and a second `cp` would fail"
    (folder.path / "best/policy.json").write_text("mine")
    best.unlink()
    best.write_bytes(b"replaced")
    assert loaded(RunFolder(folder.path).artifact("a")) == artifact(1)

    folder.set_best("a")
    best.write_bytes(b"onnx9")
    with pytest.raises(InputError, match=r"no longer the file that was scored.*Delete"):
        RunFolder(folder.path).set_best("a")
    folder.keep("b", artifact(1))
    assert loaded(folder.artifact("b")) == artifact(1)


def test_best_is_restored_from_the_front(folder):
    entry = Entry(90.0, 1.0, 1, 1, 1, None, 1, 2.0, "best")
    summary = Summary(best=entry, front=(replace(entry, path="front/a"),))
    folder.keep("a", artifact(1))
    folder.restore_best(summary)
    (folder.path / "best/model.onnx").unlink()
    (folder.path / "best/notes.txt").write_text("mine")
    folder.restore_best(summary)
    assert loaded(read_artifact(folder.path / "best")) == replace(artifact(1), extras={"notes.txt": ModelFile(b"mine")})
    shutil.rmtree(folder.path / "best")
    folder.drop("a")
    with pytest.raises(InputError, match="both deleted"):
        folder.restore_best(summary)


@pytest.mark.parametrize("source", ["{}/nets.py:Net", "hf:{}/bert", "hf:org/bert", "timm:resnet18", "nets:Net", None])
def test_a_manifest_holds_no_absolute_path_and_follows_its_project(source, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    with (folder := RunFolder(old / "runs/net")).claim({}):
        folder.keep("a", replace(artifact(1), manifest=Manifest(source=source and source.format(old))))
        folder.set_best("a")
    old.rename(new)
    for place in ("best", "front/a"):
        assert str(tmp_path) not in (new / "runs/net" / place / "manifest.json").read_text()
        assert read_artifact(new / "runs/net" / place).manifest.source == (source and source.format(new))


def test_rows_are_appended_until_the_columns_would_change(folder):
    table, policy = folder.path / "trials.csv", Policy(overrides={"train.lr": 0.1, "=a\nb": "é"})
    trials = [trial(1, policy=policy), trial(2, error="two\nlines", hardware="a CPU"), trial(3, policy=policy)]
    assert not folder.append_row(trials[0])
    folder.write_table(trials)
    whole = table.read_bytes()
    folder.write_table(trials[:1])
    assert folder.append_row(trials[1]) and folder.append_row(trials[2])
    assert not folder.append_row(trial(4, policy=Policy(overrides={"train.epochs": 1})))
    assert table.read_bytes() == whole
    with table.open(newline="") as file:
        assert [row["hardware"] for row in csv.DictReader(file)] == ["", "a CPU", ""]
    for other in (whole[:-5], whole.replace(b",hardware", b""), b""):
        table.write_bytes(other)
        assert not folder.append_row(trial(4))


def test_a_checkpoint_is_replaced_whole_and_dropped(folder):
    assert folder.checkpoint() is None
    for step in (1, 2):
        saved = Checkpoint(trial(7, losses=((1, math.inf),)), artifact(step).manifest, b"%d" % step, step / 4, 30.0)
        folder.save_checkpoint(saved)
        assert RunFolder(folder.path).checkpoint() == saved
    (folder.path / "checkpoint/checkpoint.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match=r"newer automc\. Delete"):
        folder.checkpoint()
    folder.drop_checkpoint()
    assert folder.checkpoint() is None
