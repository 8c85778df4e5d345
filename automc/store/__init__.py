"""What automc keeps on disk: the run folder, its trial log, and the cache."""

from automc.store._atomic import write_file
from automc.store._cache import Cache
from automc.store._job import JOB_VARIABLE, Job
from automc.store._model_folder import TFLITE, read_artifact
from automc.store._run_folder import REPORT, RunFolder

__all__ = ["JOB_VARIABLE", "REPORT", "TFLITE", "Cache", "Job", "RunFolder", "read_artifact", "write_file"]
