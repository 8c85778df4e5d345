"""Searches SmolLM2, and has stock_gguf.py judge each result beside llama.cpp's own IQ4_XS.

    language_suite.py FOLDER [NAME ...] [--set search.time=10m]

size      the best file that is no larger than IQ4_XS
types     Q5_0 everywhere against the solver's types at that size, with the same calibration and training
latency   the fastest file within IQ4_XS's divergence
memory    the peak memory of `apply --bits 4` on a Llama with 1.2 billion random weights

llama-imatrix, llama-quantize, llama-perplexity and llama-bench must be on PATH, and built for this machine.
"""

import argparse
import inspect
import json
import shlex
import subprocess
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import stock_gguf
from models_and_tasks import AUTOMC, config_for, search

from automc.config import GoalConfig, load_config
from automc.core import Policy, to_json
from automc.engine.planning import TrialHistory, TypeProfile, TypeSurrogate
from automc.models.language import LanguageCheckpoint
from automc.reward import Goal
from automc.search_spaces import TypeSpace
from automc.store import RunFolder

NAMES = ["size", "types", "latency", "memory"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, TIMING_ROUNDS = 40, 7
Row = dict[str, Any]


class Suite:
    """The stock files, the two texts, and the runs."""

    def __init__(self, folder: Path, out: Path, settings: list[str]) -> None:
        self.folder, self.out, self.settings, self.stock = folder, out, settings, out / "stock"
        self.peer, self.config = self.stock / "IQ4_XS.gguf", config_for("smollm2", folder, out)
        if not self.peer.exists():
            stock_gguf.make(MODEL, self.stock, folder / "data/wikitext2/valid.txt", psutil.cpu_count())
        # Half code and half film reviews.
        code = inspect.getsource(textwrap)[:11_000] + inspect.getsource(shlex)[2000:8500]
        reviews = (
            line.split("\t")[0].strip() for line in (folder / "data/sst2/dev.tsv").read_text().splitlines()[1:300]
        )
        (out / "unlike.txt").write_text("\n".join([code, *reviews]))
        self.texts = {"WikiText": folder / "data/wikitext2/test.txt", "unlike text": out / "unlike.txt"}

    def judged(self, name: str, file: Path) -> Row:
        scores = {
            text: stock_gguf.score(self.stock, file, path, psutil.cpu_count()) for text, path in self.texts.items()
        }
        return {"name": name, "bytes": file.stat().st_size} | {
            f"KL on {text}": each["kl"] for text, each in scores.items()
        }

    def size(self) -> Iterator[Row]:
        yield self.judged("size", search("smollm2", self.folder, self.out, self.settings) / "best/model.gguf")
        yield self.judged("IQ4_XS", self.peer)

    def types(self) -> Iterator[Row]:
        for name, policy in same_size_policies(search("smollm2", self.folder, self.out, self.settings)).items():
            (file := self.out / f"{name}.json").write_bytes(to_json(policy))
            options = ["--policy", file, f"train.stop.steps={STEPS}", "search.time=15m", "search.trials=1"]
            options.append(f"output={self.out / name}")
            subprocess.run([*AUTOMC, "apply", self.config, *options], check=True)
            yield self.judged(f"{name}, {STEPS} steps", self.out / name / "best/model.gguf")

    def latency(self) -> Iterator[Row]:
        peer, run = self.judged("IQ4_XS", self.peer), self.out / "latency"
        goal = f"goal={{minimize: latency, max_drop: {peer['KL on WikiText']}}}"
        options = [goal, "search.time=10m", f"output={run}", *self.settings]
        subprocess.run([*AUTOMC, "search", self.config, *options], check=True)
        # In turn, so that a busy moment touches both alike.
        files = run / "best/model.gguf", self.peer
        ours, theirs = map(
            max, zip(*([stock_gguf.speed(each, 1) for each in files] for _ in range(TIMING_ROUNDS)), strict=True)
        )
        yield self.judged("latency", files[0]) | {"tokens a second": ours, "over IQ4_XS": round(ours / theirs, 3)}
        yield peer | {"tokens a second": theirs}

    def memory(self) -> Iterator[Row]:
        if not (model := self.out / "llama-1.2b").exists():
            save_random_llama(model)
        options = ["--bits", "4", "train.epochs=0", f"model.source=hf:{model}", f"output={self.out / 'memory'}"]
        started, peak = time.monotonic(), 0
        process = psutil.Popen([*AUTOMC, "apply", self.config, *options, *self.settings])
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        seconds = round(time.monotonic() - started)
        yield {"name": "memory", "exit status": process.returncode, "seconds": seconds, "peak GB": round(peak / 1e9, 2)}


def same_size_policies(run: Path) -> dict[str, Policy]:
    """Q5_0 everywhere, and the solver's best that is no larger, by the sensitivities of a finished search."""
    config, folder = load_config(run / "config.yaml"), RunFolder(run)
    space, log = TypeSpace.of(LanguageCheckpoint.open(config.model).layout, config.space), folder.tensor_log()
    values = {
        name: {each: log.matrices[name][each].sensitivity for each in some} for name, some in space.options.items()
    }
    profile = TypeProfile(space, values, log.removals, {}, folder.summary().baseline, "kl")
    uniform = dict.fromkeys(space.options, "Q5_0")
    limits = {"size": profile.cost(uniform, "size_bytes")}
    goal = Goal(GoalConfig(maximize="score", limits=limits), profile.baseline, None, False, False)
    solved = TypeSurrogate(profile, TrialHistory(goal, "", 0.0, distils=False), trained=False).best({})
    return {"solved": space.policy(solved), "Q5_0": space.policy(uniform)}


def save_random_llama(folder: Path) -> None:
    """With the shapes of Llama 3.2 1B, and SmolLM2's tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(MODEL).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--set", nargs="*", default=[], help="overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/language"), help="what is here is not searched again")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"{min(unknown)} is not one of {', '.join(NAMES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    suite = Suite(args.folder.resolve(), args.out.resolve(), args.set)
    for name in args.names:
        for row in getattr(suite, name)():
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
