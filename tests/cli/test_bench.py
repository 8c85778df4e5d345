import json

import onnx
import pytest
import typer
from onnx import parser
from typer.testing import CliRunner

from automc.cli._bench import bench
from tests import nets
from tests.runtimes.files import file_of

TEXT = """<ir_version: 8, opset_import: ["": 18]>
text (int64[batch, length] ids, int32[batch, length] mask) => (float[batch, length] y) <float[2] table = {1, 2}> {
    found = Gather(table, ids)
    kept = Cast<to = 1>(mask)
    y = Mul(found, kept)
}"""


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, ["--seconds", "0.05", *map(str, arguments)])


def entries(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    net = onnx.load_from_string(file_of(nets.built(nets.ResNet), ()).read())
    onnx.save(net, folder / "net.onnx")
    onnx.save(net, folder / "split.onnx", save_as_external_data=True, location="split.data")
    (folder / "best").mkdir()
    for path in (folder / "text.onnx", folder / "best/model.onnx"):
        onnx.save(parser.parse_model(TEXT), path)
    (folder / "best/manifest.json").write_text(json.dumps({"inputs": {"mask": "int32[2, 9]", "ids": "int64[2, 9]"}}))
    (folder / "best/orphan.onnx").write_bytes((folder / "split.onnx").read_bytes())
    (folder / "notes.txt").write_text("not a model")
    return folder


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])
def test_each_file_gets_its_figures_against_the_first(folder, runtime):
    first, second = entries(folder / "net.onnx", folder / "split.onnx", "--batch-size", 3, "--runtime", runtime)
    assert (first["speedup"], first["speedup_range"]) == (1, [1, 1])
    assert second["speedup"] == pytest.approx(first["latency_ms"] / second["latency_ms"])
    assert second["speedup_range"][0] <= second["speedup"] <= second["speedup_range"][1]
    assert second["throughput"] == pytest.approx(3000 / second["median_ms"])
    assert second["shapes"] == {"input": [3, 3, 8, 8]}
    on_disk = sum(path.stat().st_size for path in folder.glob("split.*"))
    assert second["size_bytes"] == (first["size_bytes"] if runtime == "litert" else on_disk)


@pytest.mark.parametrize(
    ("files", "options", "shape"),
    [
        (["text.onnx"], [], [1, 128]),
        (["text.onnx"], ["--shape", "ids=4,7"], [4, 7]),
        (["text.onnx", "best/model.onnx"], [], [2, 9]),
        (["best/model.onnx"], ["--batch-size", 5, "--runtime", "openvino"], [5, 9]),
        (["best/model.onnx"], ["--shape", "ids=1,3", "--shape", "mask=1,3"], [1, 3]),
    ],
)
def test_free_axes_come_from_the_flag_a_manifest_or_the_default(folder, files, options, shape):
    for entry in entries(*(folder / name for name in files), *options):
        assert entry["shapes"] == {"ids": shape, "mask": shape}
        assert bool(entry["assumed_shapes"]) == (shape == [1, 128])


def test_the_table_states_what_was_assumed(folder):
    output = run(folder / "text.onnx", folder / "text.onnx").stdout
    assert output.count(str(folder / "text.onnx")) == 2
    assert "ids [1, 128] (assumed" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "absent.onnx is not a file"),
        (["notes.txt"], "notes.txt is not an ONNX file"),
        (["best/orphan.onnx"], "split.data, which is missing"),
        (["net.onnx", "--shape", "input=1x3"], "as in input_ids=1,128"),
        (["net.onnx", "--shape", "image=1,3"], "the inputs are input"),
        (["net.onnx", "--shape", "input=1,3,9,9"], "as [any, 3, 8, 8]"),
        (["net.onnx", "--shape", "input=1,3,8,8", "--batch-size", 2], "does not begin with"),
        (["net.onnx", "--runtime", "tflite"], "litert"),
        (["net.onnx", "--runtime", "AbsentExecutionProvider"], "has no AbsentExecutionProvider"),
        (["net.onnx", "--seconds", "nan"], "above 0"),
        (["text.onnx", "--runtime", "litert"], "text.onnx: litert takes float32"),
    ],
)
def test_bad_input_is_named(folder, arguments, cause):
    result = run(folder / arguments[0], *arguments[1:])
    assert result.exit_code == 2
    assert cause in result.stderr
