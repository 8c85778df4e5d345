import pickle
import random
import subprocess
import sys
from glob import glob
from pathlib import Path

import pytest

from automc.config import Limit, dump_config, load_config, without_credentials
from automc.core import InputError

SHARED = Path(__file__).parents[3] / "shared" / "configs"


def write(folder, text, name="net.yaml"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def refusal(source, *overrides):
    with pytest.raises(InputError) as caught:
        load_config(source, overrides)
    assert len(str(caught.value).splitlines()) <= 2
    return str(caught.value)


def test_defaults():
    config = load_config({})
    assert (config.name, config.output) == ("search", Path.cwd() / "runs" / "search")
    assert (config.goal.minimize, config.goal.max_drop, config.search.time) == ("latency", 1, 1200)
    assert config.space.bits == "auto"
    assert load_config({"space": "none"}).space is None


def test_paths_follow_the_file_but_overrides_and_output_follow_the_working_directory(tmp_path, monkeypatch):
    text = """
output: out
model: {source: ../nets.py:Net, weights: w.th}
data: {train: train-*.parquet, test: test.parquet}
goal: {reward: pkg.rewards:fn}
tracking: {uri: "sqlite:///ml.db"}
"""
    write(tmp_path / "configs", text)
    monkeypatch.chdir(tmp_path)
    config = load_config("configs/net.yaml", ["data.test=other.parquet"])
    assert (config.name, config.output) == ("net", tmp_path / "out")
    assert (config.model.source, config.model.weights) == (f"{tmp_path}/nets.py:Net", tmp_path / "configs/w.th")
    assert (config.data.train, config.data.test) == (f"{tmp_path}/configs/train-*.parquet", f"{tmp_path}/other.parquet")
    assert (config.goal.reward, config.tracking.uri) == ("pkg.rewards:fn", f"sqlite:///{tmp_path}/configs/ml.db")


def test_brackets_in_the_folder_are_not_part_of_a_pattern(tmp_path):
    shard = write(tmp_path / "try [2]", "", "train-0.parquet")
    config = load_config(write(shard.parent, "data: {train: train-*.parquet}"))
    assert glob(config.data.train) == [str(shard)]  # noqa: PTH207


def test_yaml_is_version_1_2(tmp_path):
    config = load_config(write(tmp_path, "name: 2026-01-31\nseed: 010\ndata: {classes: [no, yes]}\ntrain: {lr: 1e-4}"))
    assert (config.name, config.seed, config.data.classes, config.train.lr) == ("2026-01-31", 10, ("no", "yes"), 1e-4)


def test_empty_sections_take_their_defaults(tmp_path):
    assert load_config(write(tmp_path, "search:\ngoal:\n  limits:\n", "search.yaml")) == load_config({})


def test_an_override_changes_neither_an_alias_nor_the_callers_dict(tmp_path):
    path = write(tmp_path, "model: {args: {a: &shared {x: 1}, b: *shared}}")
    assert load_config(path, ["model.args.a.x=2"]).model.args == {"a": {"x": 2}, "b": {"x": 1}}
    given = {"search": {"time": "5m"}}
    assert load_config(given, ["search.time=1m"]).search.time == 60
    assert given == {"search": {"time": "5m"}}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("1.5m", 90), ("20 min", 1200), ("1h30m", 5400)]
)
def test_times(text, seconds):
    assert load_config({}, [f"search.time={text}"]).search.time == seconds


@pytest.mark.parametrize(
    ("cost", "text", "limit"),
    [
        ("size", "1.1kB", Limit(1100)),
        ("size", "2 MiB", Limit(2 * 1024 * 1024)),
        ("size", "5000", Limit(5000)),
        ("latency", "2ms", Limit(2)),
        ("latency", "250µs", Limit(0.25)),
        ("latency", "0.5s", Limit(500)),
        ("macs", "40M", Limit(4e7)),
        ("params", "1e6", Limit(1e6)),
        ("flops", "12.5%", Limit(0.125, relative=True)),
    ],
)
def test_limits(cost, text, limit):
    assert load_config({}, [f"goal.limits.{cost}={text}"]).goal.limits == {cost: limit}


def test_max_drop_defaults_only_under_minimize():
    assert load_config({"goal": {"maximize": "score"}}).goal.max_drop is None
    assert load_config({"goal": {"minimize": "size", "max_drop": None}}).goal.max_drop is None
    goal = load_config({"goal": {"minimize": "size"}}, ["goal.maximize=score"]).goal
    assert (goal.minimize, goal.maximize, goal.max_drop) == (None, "score", None)


@pytest.mark.parametrize(("written", "kept"), [({}, None), ({"minimize": "size"}, None), ({"max_drop": 1}, 1)])
def test_a_custom_reward_keeps_only_the_constraints_that_were_written(written, kept):
    config = pickle.loads(pickle.dumps(load_config({"goal": {**written, "limits": {"macs": "50%"}}}).fixed({})))
    goal = config.goal.with_custom_reward()
    assert (goal.minimize, goal.max_drop, goal.limits) == (None, kept, {"macs": Limit(0.5, relative=True)})


def test_the_dump_of_a_custom_reward_loads_back_to_the_same_constraints(tmp_path):
    config = load_config({})
    config = config.model_copy(update={"goal": config.goal.with_custom_reward()})
    assert load_config(write(tmp_path, dump_config(config))).goal.with_custom_reward() == config.goal


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("serch.time=5m", "serch: unknown key; did you mean search?"),
        ("goal.minimise=size", "goal.minimise: unknown key; did you mean goal.minimize?"),
        ("max_drop=2", "did you mean goal.max_drop?"),
        ("data.image.sise=2", "did you mean data.image.size?"),
        ("goal.limits.mac=50%", "did you mean goal.limits.macs?"),
        ("goal.limits.macs=0.5", "goal.limits.macs: expected an amount"),
        ("goal.limits.size=2ms", "goal.limits.size: expected an amount"),
        ("goal.limits.size=1,5MB", "goal.limits.size: expected an amount"),
        ("goal={minimize: size, maximize: score}", "goal: takes one objective"),
        ("goal.maximize=", "goal.maximize: is empty"),
        ("goal.max_drop=.nan", "goal.max_drop: expected a number"),
        ("search.time=5ms", "search.time: expected a time"),
        ("search.time=-5m", "search.time: expected a time"),
        ("search.time=1h30", "search.time: expected a time"),
        ("search.time=0", "search.time: expected a time"),
        ("search.time=", "search.time: expected a time"),
        ("search.trials=true", "search.trials: expected a whole number"),
        ("search.parallel=0", "search.parallel: expected a whole number from 1, or auto, got 0"),
        ("search.controller=tpee", "search.controller: expected auto, tpe"),
        ("search=5m", "search: expected keys and values"),
        ("model.source=nets.py", "model.source: expected file.py:name"),
        ("data={source: 'a:b', train: x}", "data.source: stands instead"),
        ("data.classes=[a, b, a]", "data.classes: 'a' is listed 2 times"),
        ("data.image.mean=[0.5]", "data.image: mean and std"),
        ("data.train=*.parquet", "put quotes around"),
        ("train={backend: local, workers: 2}", "train.workers: "),
        ("space.bits=[]", "space.bits: expected auto, or bit-widths"),
        ("space.bits=[12]", "space.bits: expected auto, or bit-widths from 2 to 8"),
        ("space=", "space: is empty"),
        ("name=a/b", "name: 'a/b' cannot name a folder"),
        ("search.time", "expected an override"),
        ("data.train=s3://bucket/a.csv", "data.train: expected a path on this machine"),
        ("data.train={annotations: a.json}", "images: FOLDER"),
        ("data.memory=4", "data.memory: expected a size"),
        ("target.opset=11", "target.opset: "),
        ("target={batch_size: 4, shapes: [2, 8]}", "target.shapes: each must begin with the one batch size"),
        ("target.command=it's", "target.command: cannot be split"),
        ("model.decode=a.py:f", "model.decode: is for"),
        ("train.stop.step=3", "did you mean train.stop.steps"),
    ],
)
def test_a_mistake_is_named(override, words):
    assert words in refusal({}, override)


def laughs(form):
    rows = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *rows])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nseed: 2", "line 2: duplicate key 'seed'"),
        ("search:\n\ttime: 5m", "line 2: "),
        ("search.time: 5m", "nested keys"),
        ("1: 2", "1: unknown key"),
        ("", "is not a config"),
        ("seed: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: &a [*a]", "contains itself"),
        pytest.param(laughs("[{}]"), "more than 100,000 values", id="aliases"),
        pytest.param(laughs("{{<<: [{}]}}"), "more than 100,000 values", id="merges"),
        pytest.param("a: " + "[" * 100 + "]" * 100, "nested more than 32 deep", id="deep"),
        pytest.param("#" * 1_000_001, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    assert words in refusal(write(tmp_path, text))


def test_files_that_cannot_be_read(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.yaml")
    (tmp_path / "latin.yaml").write_bytes("name: café au lait".encode("latin-1"))
    assert "UTF-8" in refusal(tmp_path / "latin.yaml")


def test_random_configs_load_back_from_their_dump(tmp_path):
    rng = random.Random(0)
    for _ in range(25):
        overrides = [
            f"name='{rng.choice(['no', '1e3', '007', 'café: x', '2026-01-31'])}'",
            f"search.time={rng.uniform(1, 99)}m",
            f"goal.limits.macs={rng.uniform(0.001, 100)}%",
            f"goal.limits.latency={rng.uniform(0.001, 100)}us",
            f"goal.limits.size={rng.uniform(1, 100)}kB",
            rng.choice(["goal.maximize=score", "goal.reward=r.py:fn", "goal.max_drop=null"]),
            rng.choice(["space=none", "space.bits=32", "space.exclude=['*.fc']"]),
            f"train.lr={{low: {rng.uniform(1e-9, 1e-4)}, high: 1, log: true}}",
            "train.batch_size={low: 8, high: 64}",
            "model.args={widths: {choices: [[1, 2], [3]]}, head: {p: {low: 0.0, high: 1}}, act: null}",
            "data={train: 'a/*.parquet', classes: [0, '1'], image: {mean: 0.5, std: 1}}",
        ]
        config = load_config({}, rng.sample(overrides, rng.randrange(len(overrides) + 1)))
        again = load_config(write(tmp_path, dump_config(config)))
        assert again == config and "temperature" not in again.methods.model_fields_set


@pytest.mark.parametrize(
    ("uri", "clean"),
    [
        ("https://ann:hunter2@host:5000/a", "https://host:5000/a"),
        ("postgresql+psycopg://ann:hunter2/@#?x@db/runs", "postgresql+psycopg://db/runs"),
        ("https://hunter2@host", "https://host"),
        ("ray://host:10001?a=1&Access_Token=hunter2&b=2", "ray://host:10001?a=1&Access_Token=***&b=2"),
        ("sqlite:////home/ann@lab/mlflow.db", "sqlite:////home/ann@lab/mlflow.db"),
    ],
)
def test_credentials_reach_no_output(uri, clean):
    assert without_credentials(uri) == clean
    config = load_config({"tracking": {"uri": uri}, "cluster": {"address": uri}})
    assert config.tracking.uri == uri
    assert "hunter2" not in dump_config(config) + repr(config) + refusal({"tracking": uri})


def test_no_heavy_library_is_imported():
    script = "import sys, automc.config, automc.cli; assert not {'torch', 'ray', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/configs")
def test_the_benchmark_configs_load():
    for path in SHARED.glob("*.yaml"):
        assert Path(load_config(path).data.train).parent.is_dir()
