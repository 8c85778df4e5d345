"""What automc keeps on disk: the run folder, its trial log, and the cache."""

from automc.store._atomic import write_file
from automc.store._cache import Cache
from automc.store._job import Job
from automc.store._model_folder import read_artifact
from automc.store._run_folder import RunFolder

__all__ = ["Cache", "Job", "RunFolder", "read_artifact", "write_file"]
