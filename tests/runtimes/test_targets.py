"""What is missing is an error, a command supplies latencies, and nothing reaches out."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import onnxruntime
import psutil
import pytest

from automc.config import TargetConfig
from automc.core import InputError, ModelFile
from automc.runtimes import LatencyTimer, runtime_of
from tests import nets
from tests.namespaces import isolated
from tests.nets import built, images
from tests.runtimes.files import file_of


def script(tmp_path, body, **keys):
    path = tmp_path / "time it.sh"
    path.write_text(f"#!/bin/sh\ncd {shlex.quote(str(tmp_path))}\n{body}\n")
    path.chmod(0o755)
    return TargetConfig(command=shlex.quote(str(path)), **keys)


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="needs a CPU build")
@pytest.mark.parametrize("name", ["cuda", "tensorrt", "CUDAExecutionProvider"])
def test_a_missing_provider_is_an_error(name):
    target = TargetConfig(runtime=name)
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        runtime_of(target).check()
    with pytest.raises(InputError, match="has no"):
        LatencyTimer(target).in_turn([(ModelFile(b""), images(1))], 0)


@pytest.mark.parametrize(("name", "module"), [("openvino", "openvino"), ("litert", "ai_edge_litert.interpreter")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"automc\[{name}\]"):
        runtime_of(TargetConfig(runtime=name)).check()


def test_an_unknown_runtime_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"target.runtime: expected onnxruntime, openvino.*'tvm'"):
        runtime_of(TargetConfig(runtime="tvm")).check()


def test_packed_weights_need_opset_18_and_onnx_runtime():
    targets = [{}, {"runtime": "CPUExecutionProvider", "opset": 20}, {"opset": 17}]
    targets += [{"runtime": name} for name in ("litert", "openvino", "cuda", "tensorrt", "XnnpackExecutionProvider")]
    assert [runtime_of(TargetConfig(**keys)).packs_weights for keys in targets] == [True] * 2 + [False] * 6


def test_a_command_supplies_latencies_and_times_a_reference_once(tmp_path):
    target = script(tmp_path, 'echo "$1" >> calls; echo warming up; echo "$(wc -c < "$1") ms"')
    runtime_of(target).check()
    timer, (long, short) = LatencyTimer(target), ((ModelFile(b"x" * size), images(1)) for size in (12, 3))
    assert [timer.beside(short, [(long, 1.0)]) for _ in range(2)] == [[(12, 3)]] * 2
    calls = (tmp_path / "calls").read_text().split()
    assert [(Path(call).suffix, Path(call).exists()) for call in calls] == [(".onnx", False)] * 3
    assert [(timing.ms, timing.speedup_range) for timing in timer.in_turn([long, short], 0)] == [
        (12, None),
        (3, None),
    ]
    assert target.command in timer.hardware()


def test_a_command_gets_the_tflite_file_and_the_settings(tmp_path):
    body = 'cp "$1" .; echo "$AUTOMC_THREADS.$AUTOMC_BATCH_SIZE"'
    target, file = script(tmp_path, body, runtime="litert", threads=4, batch_size=2), file_of(built(nets.Gated))
    assert LatencyTimer(target).in_turn([(file, images(2))], 0)[0].ms == 4.2
    assert (tmp_path / "model.tflite").read_bytes() == runtime_of(target).shipped(file).read()


@pytest.mark.parametrize(
    ("body", "cause"),
    [("echo no device >&2; exit 7", "status 7: no device"), ("echo done", "'done'"), ("echo 0", "'0'"), (":", "''")],
)
def test_a_failing_command_is_quoted(tmp_path, body, cause):
    with pytest.raises(InputError, match=cause):
        LatencyTimer(script(tmp_path, body)).in_turn([(ModelFile(b""), None)], 0)


def test_a_command_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr("automc.runtimes.backends._command._TIMEOUT_SECONDS", 1)
    with pytest.raises(InputError, match="no answer"):
        LatencyTimer(script(tmp_path, "sleep 60 & echo $! > child; wait")).in_turn([(ModelFile(b""), None)], 0)
    child = int((tmp_path / "child").read_text())
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == child], timeout=1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_command_that_cannot_run_is_refused_at_once(tmp_path):
    (tmp_path / "plain").touch()
    for name, cause in (("absent", "was not found"), ("plain", "is not executable")):
        with pytest.raises(InputError, match=cause):
            runtime_of(TargetConfig(command=f"{tmp_path / name} --fast")).check()


_USE_EACH = """
import sys, threading, torch
from pathlib import Path
from automc.config import TargetConfig
from automc.core import ModelFile
from automc.runtimes import runtime_of
from automc.runtimes.backends._registry import RUNTIMES
from tests.namespaces import attempts_to_leave

for name in RUNTIMES.keys() - {"llamacpp"}:
    runtime_of(TargetConfig(runtime=name)).open(ModelFile(Path(sys.argv[1]))).predict(torch.zeros(1, 3, 8, 8))
print(attempts_to_leave(), "openvino_telemetry" in sys.modules, threading.active_count())
"""


def test_no_runtime_reaches_out_or_writes_to_the_home_folder(tmp_path):
    home, file = tmp_path / "home", tmp_path / "model.onnx"
    home.mkdir()
    file.write_bytes(file_of(built(nets.Gated)).read())
    # OpenVINO keeps quiet by itself where CI is set.
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    argv = isolated([sys.executable, "-c", _USE_EACH, file])
    done = subprocess.run(argv, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "False", "1"], done.stderr
    assert not list(home.iterdir())


_INTERRUPT_AFTER_OPENVINO = """
import signal, sys
from pathlib import Path
from automc.config import TargetConfig
from automc.core import ModelFile
from automc.runtimes import runtime_of

first, second = (runtime_of(TargetConfig(runtime="openvino")).open(ModelFile(Path(sys.argv[1]))) for _ in range(2))
del first, second
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_is_handled_after_openvino_files_were_closed_in_any_order(tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(file_of(built(nets.Gated)).read())
    done = subprocess.run([sys.executable, "-c", _INTERRUPT_AFTER_OPENVINO, file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "handled\n"), done.stderr
