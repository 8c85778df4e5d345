"""The run folder: where each of a search's files lies, and who may write it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from automc.core import (
    GGUF,
    ONNX,
    SPACE_VERSION,
    Artifact,
    Checkpoint,
    InputError,
    ModelFile,
    Summary,
    Trial,
    from_json,
    to_json,
)
from automc.store._atomic import recover, remove_folder, write_file
from automc.store._checkpoint import CHECKPOINT_FILES, read_checkpoint, write_checkpoint
from automc.store._identity import read_identity, read_search_id, read_space_version, require_identity, write_identity
from automc.store._links import FileLinker
from automc.store._lock import is_locked, locked
from automc.store._model_folder import (
    file_names,
    model_files,
    other_formats,
    read_artifact,
    read_file,
    write_artifact,
)
from automc.store._table import append_row, render_table
from automc.store._tensor_log import TensorLog
from automc.store._trial_log import append_trial, read_trials

EVIDENCE = "evidence.json"
REPORT = "report.html"
JOB_VARIABLE = "AUTOMC_JOB"
"""Holds the submission ID in a Ray Job's own environment."""
_DIGESTS = ".automc.digests"
_IDENTITY = "automc.json"
_LOCK = ".automc.lock"
_JOB = "automc-job.json"
# The lock is the first file to be made, so it marks a run that was killed before it had an identity.
_MARKS = frozenset({_IDENTITY, _LOCK, _JOB})
_STOP = ".automc.stop"
_CHECKPOINT = "checkpoint"
_TABLE = "trials.csv"
_TRIALS = "trials.jsonl"
_PRETRAINED = "baseline/model.safetensors"
_SUMMARY = "summary.json"


@dataclass(frozen=True)
class Job:
    """`automc-job.json`: the Ray Job that a detached search runs as."""

    dashboard: str
    """Without credentials."""
    submission_id: str
    format: Literal[1] = 1


@dataclass(frozen=True)
class _Digests:
    """The SHA-256 of each file under `front/` as it was written, by model and file name."""

    format: Literal[1] = 1
    models: dict[str, dict[str, str]] = field(default_factory=dict)


class RunFolder:
    """A search's files. Anyone may read them at any time; only the holder of the claim writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holding = False
        self._linker = FileLinker([path / "front", path / "baseline"])

    def check(self) -> None:
        """Refuse a place that automc cannot or should not write into. Creates nothing."""
        try:
            nearest = next(path for path in (self.path, *self.path.parents) if path.is_symlink() or path.exists())
            if not nearest.is_dir():
                raise self._refusal(f"{nearest} is not a folder")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise self._refusal(f"{nearest} is not writable")
            names = {path.name for path in self.path.iterdir()} if nearest == self.path else set()
        except OSError as error:
            raise self._refusal(f"{self.path} cannot be used: {error.strerror}") from None
        if names and not names & _MARKS:
            raise self._refusal(f"{self.path} holds other files, such as {min(names)}")

    @contextmanager
    def hold(self, create: bool = False) -> Iterator[None]:
        """Keep other commands out from the start, if this is already a run's folder, or is to be created now."""
        self.check()
        with self._locked() if create or self.is_a_run() else nullcontext():
            yield

    def check_identity(self, identity: dict[str, str]) -> None:
        """Refuses a folder whose trials are another search's."""
        if self.is_a_run() and self.trials():
            require_identity(self._inside(_IDENTITY), identity)

    @contextmanager
    def claim(self, identity: dict[str, str]) -> Iterator[None]:
        """Create or reopen the folder, for this search alone. `identity` maps config keys to values or digests."""
        self.check()
        with self._locked():
            self.check_identity(identity)
            write_identity(self._inside(_IDENTITY), identity, self.space_version())
            for folder in (self.path, self._inside("front"), self._inside("baseline")):
                recover(folder)
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self._holding:
            yield
            return
        with locked(self._inside(_LOCK)):
            self._holding = True
            try:
                self._inside(_STOP).unlink(missing_ok=True)
                # How an earlier job ended says nothing about this command.
                if (job := self.job()) and job.submission_id != os.environ.get(JOB_VARIABLE):
                    self.drop_job()
                yield
            finally:
                self._holding = False

    def is_a_run(self) -> bool:
        return any(os.path.lexists(self.path / name) for name in _MARKS)

    def require_summary(self) -> Summary:
        if summary := self.summary():
            return summary
        if self.is_a_run():
            raise InputError(f"The search in {self.path} has no results yet.")
        raise InputError(f"{self.path} is not a run folder. Give a search's `output`, such as runs/NAME.")

    def is_running(self) -> bool:
        """Whether a command, in any process, holds the folder."""
        return is_locked(self._inside(_LOCK))

    def request_stop(self) -> None:
        self._inside(_STOP).touch()

    def stop_requested(self) -> bool:
        """Whether a stop has been requested since this command took the folder."""
        return self._holding and (self.path / _STOP).exists()

    def identity(self) -> dict[str, str] | None:
        """The identity of the search in this folder, if it has begun."""
        return read_identity(self._inside(_IDENTITY)) if self.is_a_run() and self.trials() else None

    def space_version(self) -> int:
        """That of the release which began the search."""
        if not (self.is_a_run() and self.trials()):
            return SPACE_VERSION
        return read_space_version(self._inside(_IDENTITY))

    def search_id(self) -> str:
        """The search's ID, which a resume keeps. Empty until the folder is claimed."""
        return read_search_id(self._inside(_IDENTITY))

    def append(self, trial: Trial) -> None:
        append_trial(self._inside(_TRIALS), trial)

    def trials(self) -> list[Trial]:
        """The logged trials, in the order that they finished.

        A trial that was recorded again keeps its place, with the later record.
        """
        return read_trials(self._inside(_TRIALS))

    def write_summary(self, summary: Summary) -> None:
        write_file(self._inside(_SUMMARY), to_json(summary, indent=2))

    def summary(self) -> Summary | None:
        path = self._inside(_SUMMARY)
        if not path.exists():
            return None
        summary = from_json(Summary, path.read_bytes(), path)
        for entry in (summary.baseline, summary.int8, summary.best, *summary.front):
            if entry:
                self._inside(entry.path)
        return summary

    def summary_age(self) -> float:
        """The seconds since the summary was written."""
        return max(0.0, time.time() - self._inside(_SUMMARY).stat().st_mtime)

    def write_table(self, trials: Sequence[Trial]) -> None:
        self.write_text(_TABLE, render_table(trials))

    def append_row(self, trial: Trial) -> bool:
        """Add a new trial to the table, in constant time. False if it does not fit there: then use `write_table`."""
        return append_row(self._inside(_TABLE), trial)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._inside(_CHECKPOINT), checkpoint)

    def checkpoint(self) -> Checkpoint | None:
        for file in CHECKPOINT_FILES:
            self._inside(f"{_CHECKPOINT}/{file}")
        return read_checkpoint(self._inside(_CHECKPOINT))

    def drop_checkpoint(self) -> None:
        remove_folder(self._inside(_CHECKPOINT))

    def write_job(self, job: Job) -> None:
        self.check()
        write_file(self._inside(_JOB), to_json(job, indent=2))

    def job(self) -> Job | None:
        """The last Ray Job that was submitted for this folder."""
        path = self._inside(_JOB)
        return from_json(Job, read_file(path), path) if path.exists() else None

    def drop_job(self) -> None:
        self._inside(_JOB).unlink(missing_ok=True)

    def write_text(self, name: str, text: str) -> None:
        write_file(self._inside(name), text.encode())

    @property
    def log_path(self) -> Path:
        return self._inside("automc.log")

    def save_baseline(self, artifact: Artifact) -> None:
        files = model_files(artifact)
        for name in dict.fromkeys([*other_formats(files), artifact.manifest.file]):
            self._linker.write(files[name], self._inside(f"baseline/{name}"))

    def baseline(self) -> ModelFile:
        gguf = self._inside(f"baseline/{GGUF}")
        return ModelFile(gguf if gguf.exists() else self._inside(f"baseline/{ONNX}"))

    def tensor_log(self) -> TensorLog:
        return TensorLog(self._inside("quantized/tensors.bin"), self._inside("quantized/index.json"), self.search_id())

    def save_pretrained(self, weights: bytes) -> None:
        self._linker.write(ModelFile(weights), self._inside(_PRETRAINED))

    def pretrained(self, identity: dict[str, str]) -> bytes | None:
        """The baseline's weights, if an earlier invocation trained them: training again would give another model."""
        path, begun = self._inside(_PRETRAINED), bool(self.trials())
        try:
            require_identity(self._inside(_IDENTITY), identity)
            if not path.is_file():
                raise self._refusal(f"{path} is missing, so this search cannot resume")
        except InputError:
            if begun:
                raise
            return None
        return path.read_bytes()

    def keep(self, name: str, artifact: Artifact) -> None:
        """Stores a model under `front/`."""
        folder = self._front(name)
        self._forget_digests(name)
        write_artifact(folder, artifact, self._linker)
        self._note_digests(name)

    def artifact(self, name: str) -> Artifact:
        """A model under `front/`, by reference. One that was changed since, as through `best/`, is refused."""
        artifact = self.read_model(self._front(name).relative_to(self.path).as_posix())
        files = model_files(artifact)
        for file_name, digest in self._digests().models.get(name, {}).items():
            if file_name not in files or self._linker.digest(files[file_name]) != digest:
                raise InputError(
                    f"{self._front(name) / file_name} is no longer the file that was scored. It may have been "
                    f"overwritten through its link in best/. Delete {self._front(name)} to go on without that model."
                )
        return artifact

    def read_model(self, path: str) -> Artifact:
        """The model in the folder that a summary's entry names."""
        for name in file_names(self._inside(path)):
            self._inside(f"{path}/{name}")
        return read_artifact(self.path / path)

    def shipped_file(self, path: str) -> str:
        """The file to deploy, of the model in the folder that a summary's entry names. Both are relative paths."""
        names = other_formats(file_names(self._inside(path)))
        return f"{path}/{names[0] if names else ONNX}"

    def kept(self) -> set[str]:
        return {path.name for path in self._inside("front").glob("[!.]*") if path.is_dir()}

    def drop(self, name: str) -> None:
        remove_folder(self._front(name))
        self._forget_digests(name)

    def set_best(self, name: str) -> None:
        artifact = self.artifact(name)
        if name not in self._digests().models:
            # An earlier release wrote it.
            self._note_digests(name)
        write_artifact(self._inside("best"), artifact, self._linker)

    def restore_best(self, summary: Summary) -> None:
        """Makes `best/` again from the front, if it or a file of it was deleted."""
        if summary.best is None:
            return
        kept = next((entry.path for entry in summary.front if entry.trial == summary.best.trial), None)
        best = self._inside("best")
        if kept and self._inside(kept).is_dir():
            if not best.is_dir():
                self.set_best(Path(kept).name)
            elif missing := set(file_names(self._inside(kept))) - set(file_names(best)):
                # The rest of `best/` may hold the user's own work.
                self.artifact(Path(kept).name)
                for name in missing:
                    self._linker.write(ModelFile(self._inside(f"{kept}/{name}")), self._inside(f"best/{name}"))
        elif not best.is_dir():
            raise self._refusal(f"{best} and its copy in {self.path / 'front'} were both deleted")

    def _digests(self) -> _Digests:
        path = self._inside(_DIGESTS)
        return from_json(_Digests, read_file(path), path) if path.exists() else _Digests()

    def _note_digests(self, name: str) -> None:
        files, digests = model_files(read_artifact(self._front(name))), self._digests()
        digests.models[name] = {file_name: self._linker.digest(file) for file_name, file in files.items()}
        write_file(self._inside(_DIGESTS), to_json(digests))

    def _forget_digests(self, name: str) -> None:
        digests = self._digests()
        if digests.models.pop(name, None):
            write_file(self._inside(_DIGESTS), to_json(digests))

    def _front(self, name: str) -> Path:
        if not name or name.startswith(".") or Path(name).name != name:
            raise InputError(f"{name!r} cannot name a model in {self.path / 'front'}")
        return self._inside(f"front/{name}")

    def _inside(self, relative: str) -> Path:
        """A run folder may come from anyone, so neither its text nor its links may lead out of it."""
        path = self.path / relative
        if "\0" in relative or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path)):
            raise InputError(f"{self.path} is damaged: {relative!r} leads outside it")
        return path

    @staticmethod
    def _refusal(cause: str) -> InputError:
        return InputError(f"{cause}. Choose another `output`.")
