"""`cluster.storage`, against an S3 server in a namespace of its own."""

import subprocess
import sys

import numpy as np
import pytest

from automc.core import AutomcError
from automc.engine.cluster._storage import open_storage
from tests.engine.runs import summary_of
from tests.namespaces import isolated

SCRIPT = """
import logging, boto3
from moto.server import ThreadedMotoServer
from tests.engine.runs import call

logging.basicConfig(filename="requests.log", level="INFO")
ThreadedMotoServer("127.0.0.1", 9000).start()
keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
s3 = boto3.client("s3", "us-east-1", endpoint_url="http://127.0.0.1:9000", **keys)
s3.create_bucket(Bucket="bucket")
uri = "s3://me:hunter2@bucket/work?endpoint_override=127.0.0.1:9000&scheme=http&region=us-east-1"
arguments = ["apply", "table.yaml", "--prune", "0.5", "output=run"]
refused = call(*arguments, "cluster.storage=" + uri.replace("bucket", "absent"), expect=2).output
assert "cluster.storage" in refused and "hunter2" not in refused, refused
call(*arguments, "cluster.storage=" + uri)
assert [each for each in s3.list_objects(Bucket="bucket").get("Contents", []) if each["Size"]] == []
"""
TABLE = """
model: {source: "torchvision.ops:MLP", args: {in_channels: 4, hidden_channels: [32, 2]}}
data: {train: train.csv, memory: 1kB}
pretrain: {epochs: 5}
train: {epochs: 2}
search: {time: 1h}
"""


def test_a_streamed_table_trains_with_the_workload_in_s3(project, default_store, pytestconfig, monkeypatch):
    x = np.random.default_rng(0).normal(size=(2000, 4))
    np.savetxt("train.csv", np.c_[x, x[:, 0] > x[:, 1]], "%g", ",", header="a,b,c,d,label", comments="")
    (project / "table.yaml").write_text(TABLE)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    done = subprocess.run(isolated([sys.executable, "-c", SCRIPT]), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert summary_of(project / "run")["best"]["score"] > 80
    assert "GET /bucket/work/automc-" in (project / "requests.log").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in project.rglob("*") if path.is_file())


def test_what_was_changed_in_storage_is_not_unpickled(tmp_path):
    with open_storage(str(tmp_path), tmp_path) as put:
        fetch = put(b"mine")
        assert fetch() == b"mine"
        next(tmp_path.glob("*/*")).write_bytes(b"theirs")
        with pytest.raises(AutomcError, match="has changed"):
            fetch()
    assert list(tmp_path.iterdir()) == []
