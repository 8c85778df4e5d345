"""Tiny random language models, from the tutorial's config to a file that llama.cpp runs."""

import json
import re
import shutil

import mlflow
import pytest
import torch

import automc
from automc.engine._gguf_run import Calibration, GgufRun
from automc.engine.planning import FixedPolicyPlanner
from automc.engine.prepare.language import _resources
from automc.engine.trial.language import _fine_tune
from automc.engine.trial.language._runner import LanguageTrialRunner
from tests import language_models
from tests.engine.runs import HERE, call, rows_of, summary_of
from tests.manual import examples

llama_cpp = pytest.importorskip("llama_cpp", reason="`make test` builds the llamacpp extra")

CONFIG = """
model: {source: "hf:./tiny"}
metric: kl
data: {train: train.txt, validation: held_out.txt, test: held_out.txt, max_length: 64}
goal: {maximize: score, limits: {size: 30%}}
search: {time: 1h, parallel: 1}
train: {precision: float32}
"""


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text(language_models.text(3000))
    (tmp_path / "held_out.txt").write_text(language_models.text(300, seed=1))
    (tmp_path / "lm.yaml").write_text(CONFIG)
    return language_models.save(tmp_path / "tiny", "qwen3").requires_grad_(False)


def divergence(model, original):
    tokens = torch.tensor(language_models.tokenizer_of("qwen3")(language_models.text(300, seed=1)).input_ids)
    windows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
    with torch.no_grad():
        found, wanted = (each(windows).logits[:, 32:-1].log_softmax(-1) for each in (model, original))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def test_a_search_beats_llama_cpps_preset_and_goes_on_with_more_trials(original, tmp_path):
    settings = "train.stop.steps=6", "goal.limits.latency=100ms"
    call("search", "lm.yaml", "search.trials=6", *settings)
    run = tmp_path / "runs/lm"
    summary, rows = summary_of(run), rows_of(run)
    best, preset = summary["best"], summary["int8"]
    assert [row["origin"] for row in rows] == ["preset", "solver", "solver", "solver", "auto", "finish"]
    assert (summary["status"], summary["trials"]["completed"]) == ("met", 6)
    assert best["size_bytes"] == (run / "best/model.gguf").stat().st_size <= 0.3 * summary["baseline"]["size_bytes"]
    assert best["size_bytes"] > 0.29 * summary["baseline"]["size_bytes"]
    assert summary["preset"] in ("IQ4_XS", "Q4_K_S", "Q4_K_M")
    assert best["score"] == best["test_score"] < preset["score"]
    assert best["score"] == pytest.approx(divergence(automc.load(run / "best"), original), rel=0.1)
    assert best["prompt_tokens_per_second"] > 0 < best["other_scores"]["perplexity"]

    stock = llama_cpp.Llama(str(run / "best/model.gguf"), n_ctx=64, verbose=False)
    assert stock.create_chat_completion([{"role": "user", "content": "the model"}], max_tokens=2)["choices"]
    report = (run / "report.html").read_text()
    assert all(
        each in report for each in ("ollama create", "llama-cli", summary["preset"], "Prompt tokens", "in place of")
    )
    assert "Size forecast" in report
    # The word alone, since a CPU may have amx_int8.
    assert not re.search(r"\bint8", re.sub(r"(?s)<style>.*</style>|<[^>]*>", "", report))
    client = mlflow.MlflowClient(summary["mlflow"]["uri"])
    assert "best/model.gguf" in [each.path for each in client.list_artifacts(summary["mlflow"]["run_id"], "best")]

    quantized = (run / "quantized/tensors.bin").stat()
    call("search", "lm.yaml", "search.trials=8", *settings)
    assert rows_of(run)[-1]["origin"] == "finish"
    assert summary_of(run)["trials"]["completed"] == 8
    assert (run / "quantized/tensors.bin").stat().st_size == quantized.st_size


def test_an_interrupted_fine_tune_goes_on_from_its_checkpoint(original, tmp_path, monkeypatch):
    def train_until_a_checkpoint(run, earlier):
        """In this process, where checkpoints are made due at once."""
        run._record_baseline()
        run._calibration = Calibration(run._workload, run._decoder, run._speed, 1e4)
        run._prepare(run._run_here)
        here, recorder = HERE, run._recorder
        request = FixedPolicyPlanner(run._budget, here, run._space.policy(run._applied)).ask()
        report = next(LanguageTrialRunner(run._workload, here, run._timer).run(recorder.assign(request)))
        recorder.save_checkpoint(report.checkpoint)
        raise KeyboardInterrupt

    arguments = "apply", "lm.yaml", "--bits", "3", "train.stop.steps=8", "output=run"
    with monkeypatch.context() as patch:
        patch.setattr(_fine_tune, "_REPORT_SECONDS", 0)
        patch.setattr(_fine_tune, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(GgufRun, "_compress", train_until_a_checkpoint)
        call(*arguments, expect=130)
    assert json.loads((tmp_path / "run/checkpoint/checkpoint.json").read_text())["trial"]["examples"] == 1
    call(*arguments)
    trial = json.loads((tmp_path / "run/trials.jsonl").read_text().splitlines()[-1])["trial"]
    assert (trial["origin"], trial["examples"], trial["losses"][-1][0]) == ("applied", 8, 7)


def test_apply_takes_bits_or_an_edited_policy(original, tmp_path):
    call("apply", "lm.yaml", "--bits", "4", "train.epochs=0", "metric=perplexity", "output=four")
    policy, summary = json.loads((tmp_path / "four/best/policy.json").read_text()), summary_of(tmp_path / "four")
    assert {layer["type"] for layer in policy["layers"].values()} == {"Q4_K"}
    assert summary["best"]["score"] == pytest.approx(summary["baseline"]["score"], rel=0.1)

    policy["layers"]["model.embed_tokens"]["type"], policy["removed_blocks"] = "Q8_0", ["model.layers.0"]
    (tmp_path / "edited.json").write_text(json.dumps(policy))
    call("apply", "lm.yaml", "--policy", "edited.json", "train.epochs=0", "space.bits=[4,8]", "output=edited")
    summary, small = summary_of(tmp_path / "edited"), automc.load(tmp_path / "edited/best")
    assert summary["int8"] is None
    assert (len(small.model.layers), small.num_parameters()) == (1, summary["best"]["params"])
    assert summary["best"]["score"] == pytest.approx(divergence(small, original), rel=0.02)
    timed = json.loads(
        call("bench", "four/baseline/model.gguf", "four/best/model.gguf", "--seconds=0.1", "--json").stdout
    )
    assert timed[1]["size_bytes"] == summary_of(tmp_path / "four")["best"]["size_bytes"]
    assert "lm.yaml: llamacpp cannot run" in call("bench", "four/best/model.gguf", "lm.yaml", expect=2).output
    with pytest.raises(automc.InputError, match="save_pretrained"):
        automc.export(small, "again.gguf")


def test_inspect_lists_the_types_that_each_matrix_can_take(original):
    language_models.save("odd", "smollm", intermediate_size=96)
    done = call("inspect", "lm.yaml", "model.source=hf:./odd", "space.exclude=[model.embed_tokens]")
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert "Q4_0, IQ4_NL, Q4_1, Q5_0, Q5_1, Q8_0; removable" in rows["model.layers.1.mlp.down_proj"]
    assert "Q4_K" in rows["model.layers.1.mlp.up_proj"]
    assert rows["model.embed_tokens"].split()[-1] == "F16"


def test_the_tutorial_ends_in_a_chat(original, tmp_path):
    (config,), (code,) = (examples("docs/tutorial-language-model.md", kind) for kind in ("yaml", "python"))
    shutil.copy("train.txt", "notes.txt")
    (tmp_path / "chat.yaml").write_text(re.sub(r"hf:[\w/-]+", "hf:./tiny", config))
    call("search", "chat.yaml", "search.time=1h", "search.trials=1")
    exec(code, names := {})
    assert names["answer"]["choices"][0]["message"]["role"] == "assistant"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target": {"runtime": "openvino"}}, "supports only llamacpp, not openvino"),
        ({"task": "classification", "target": {"runtime": "llamacpp"}}, "runs only `task: language_model`"),
        ({"task": "language_model", "model": {"source": "timm:resnet18"}}, "takes model.source: hf:NAME"),
        ({"task": "language_model", "model": {"source": "hf:./gpt2"}}, "only Llama, Mistral, Qwen2 and Qwen3"),
        ({"model": {"source": "hf:./bare"}}, "has no model.safetensors"),
        ({"model": {"source": "hf:./deeper"}}, "needs model.layers.2.* but the checkpoint lacks it"),
        ({"space": {"bits": [16]}}, "space.bits allows only floats"),
        ({"methods": {"prune": "lasso"}}, "methods.prune: has no meaning"),
        ({"train": {"lr": {"choices": [0.1, 0.2]}}}, "train.lr: .* searches no hyperparameters"),
        ({"data": {"train": "train.txt", "max_length": 999}}, "at most 256 tokens"),
        ({"search": {"time": "1s"}}, r"needs about search.time=\d+m"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(original, tmp_path, settings, cause):
    config = json.loads((tmp_path / "tiny/config.json").read_text())
    shutil.copytree("tiny", "deeper")
    deeper = config | {"num_hidden_layers": 3, "layer_types": 3 * ["full_attention"]}
    for name, content in {"gpt2": {"model_type": "gpt2"}, "bare": config, "deeper": deeper}.items():
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(content))
    with pytest.raises(automc.InputError, match=cause):
        automc.search({"model": {"source": "hf:./tiny"}, "data": {"train": "train.txt"}} | settings)
    assert not (tmp_path / "runs").exists()


def test_a_model_that_does_not_fit_is_refused_with_the_figure(original, monkeypatch):
    monkeypatch.setattr(_resources, "free_memory", lambda device: 10**9)
    with pytest.raises(automc.InputError, match=r"needs 1\.5 GB of memory, and 1\.0 GB is available"):
        automc.search("lm.yaml")
