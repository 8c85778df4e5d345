"""The arguments of `automc apply`, as a config and a request."""

from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from automc.config import Config, load_config
from automc.core import ApplyRequest, InputError, Policy, from_json, to_json

_LARGEST_POLICY_BYTES = 10_000_000
_HYPERPARAMETERS = ("train.", "methods.", "model.args.", "data.image.size")


def read_request(
    path: Path, overrides: Sequence[str], prune: float | None, bits: int | None, sparsity: str | None, file: Path | None
) -> tuple[Config, ApplyRequest]:
    if prune is not None and not 0 <= prune < 1:
        raise InputError(f"--prune is the share of channels to remove, from 0 and below 1, not {prune:g}")
    if bits not in (None, *range(2, 9), 16, 32):
        raise InputError(f"--bits must be 2 to 8, or 16 or 32 for float, not {bits}")
    if sparsity == "2:4":
        overrides, sparsity = [*overrides, "methods.sparsity=2:4"], "0.5"
    config = load_config(path, overrides)
    written = {override.partition("=")[0] for override in overrides}
    policy = _read_policy(file) if file else Policy()
    # The command line has the last word.
    policy = replace(policy, overrides={key: value for key, value in policy.overrides.items() if key not in written})
    request = ApplyRequest(policy, prune, bits, None if sparsity is None else _share(sparsity))
    if "output" in written:
        return config, request

    amounts = {"prune": request.prune, "bits": request.bits, "sparsity": request.sparsity}
    parts = [config.output.name, "apply", *(f"{key}{value:g}" for key, value in amounts.items() if value is not None)]
    # One folder for each thing that can be applied, so that trying another is never taken for resuming.
    settings = sorted(each for each in overrides if each.startswith(("methods.", "space.", "train.")))
    if file or settings:
        parts.append(sha256(to_json(policy) + repr(settings).encode()).hexdigest()[:6])
    return config.model_copy(update={"output": config.output.with_name("-".join(parts))}), request


def _share(text: str) -> float:
    try:
        if 0 <= (share := float(text)) <= 0.99:
            return share
    except ValueError:
        pass
    raise InputError(f"--sparsity must be a share of zeros from 0 to 0.99, or 2:4, not {text!r}")


def _read_policy(path: Path) -> Policy:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_POLICY_BYTES + 1)
    except OSError as error:
        raise InputError(f"--policy: {path} cannot be read: {error.strerror}") from None
    if len(content) > _LARGEST_POLICY_BYTES:
        raise InputError(f"--policy: {path} is over {_LARGEST_POLICY_BYTES // 10**6} MB, which no policy.json is")
    policy = from_json(Policy, content.removeprefix(BOM_UTF8), path)
    # A policy may come from anyone, and other keys of a config name code.
    if foreign := [key for key in policy.overrides if not key.startswith(_HYPERPARAMETERS)]:
        raise InputError(f"--policy: {path} overrides {foreign[0]!r}, which is not a hyperparameter")
    return policy
