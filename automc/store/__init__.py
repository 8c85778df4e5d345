"""What automc keeps on disk: the run folder, its trial log, and the cache."""

from automc.store._atomic import write_file
from automc.store._cache import Cache
from automc.store._learned import LearnedCache
from automc.store._links import link_file
from automc.store._model_folder import file_names, read_artifact
from automc.store._run_folder import EVIDENCE, JOB_VARIABLE, REPORT, Job, RunFolder
from automc.store._tensor_log import StoredMatrix, TensorLog

__all__ = [
    "EVIDENCE",
    "JOB_VARIABLE",
    "REPORT",
    "Cache",
    "Job",
    "LearnedCache",
    "RunFolder",
    "StoredMatrix",
    "TensorLog",
    "file_names",
    "link_file",
    "read_artifact",
    "write_file",
]
