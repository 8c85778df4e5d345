"""Loads models' `hf/` folders, unchanged, in the libraries that serve them. It uses none of automc's code.

    serving.py runs/NAME/best ... [--js FOLDER]

Their pins differ from automc's, so run it in an environment of its own:

    python -m venv serving && serving/bin/pip install 'sentence-transformers[onnx]'
    npm install --prefix FOLDER @huggingface/transformers

For each folder and library it prints the largest difference from ONNX Runtime's own answer, and fails if one is large.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from optimum import onnxruntime as optimum
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoTokenizer

FIRST, SECOND = "Where does Ada Lovelace live?", "Ada Lovelace lives in London, near the river."
HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
# Two builds of ONNX Runtime round an int8 activation differently here and there.
TOLERANCE = 0.05
JAVASCRIPT = """
import * as hf from "@huggingface/transformers";
const [folder, head, text, text_pair] = process.argv.slice(1);
hf.env.allowRemoteModels = false;
const tokenizer = await hf.AutoTokenizer.from_pretrained(folder);
const model = await hf["AutoModel" + head].from_pretrained(folder);
const found = await model(tokenizer(text, text_pair ? { text_pair } : {}));
console.log(JSON.stringify((found.last_hidden_state ?? found.logits ?? found.start_logits).tolist()));
"""


def direct_answer(best: Path, texts: tuple[str, ...]) -> np.ndarray:
    encoded = Tokenizer.from_file(str(best / "tokenizer.json")).encode(*texts)
    fields = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    session = onnxruntime.InferenceSession(best / "model.onnx")
    return session.run(None, {each.name: np.array([fields[each.name]]) for each in session.get_inputs()})[0]


def answers(best: Path, js: Path | None) -> dict[str, tuple[Any, Any]]:
    """For each library, what it gives and what it should."""
    folder = str(best / "hf")
    config = json.loads((best / "hf/config.json").read_text())
    head = next((each for each in HEADS if config["architectures"][0].endswith(each)), "")
    is_reranker = head == "ForSequenceClassification" and len(config.get("id2label", ())) == 1
    texts = (FIRST, SECOND) if is_reranker or head == "ForQuestionAnswering" else (SECOND,)
    wanted = direct_answer(best, texts)

    name = f"ORTModel{head or 'ForFeatureExtraction'}"
    model = getattr(optimum, name).from_pretrained(folder, subfolder="onnx")
    found = {name: (model(**AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt"))[0], wanted)}
    if is_reranker:
        scores = CrossEncoder(folder, backend="onnx").predict([texts], activation_fn=torch.nn.Identity())
        found["CrossEncoder"] = scores, wanted[0]
    if not head:
        encoder = SentenceTransformer(folder, backend="onnx")
        features = {"token_embeddings": torch.tensor(wanted), "attention_mask": torch.ones(wanted.shape[:2]).long()}
        for module in list(encoder)[1:]:
            features = module(features)
        found["SentenceTransformer"] = encoder.encode([SECOND], prompt=""), features["sentence_embedding"].detach()
    if js:
        command = ["node", "--input-type=module", "--eval", JAVASCRIPT, folder, head, *texts]
        found["transformers.js"] = json.loads(subprocess.check_output(command, cwd=js).splitlines()[-1]), wanted
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--js", type=Path, help="where @huggingface/transformers is installed")
    args = parser.parse_args()
    errors = []
    for best in args.folders:
        for library, pair in answers(best.resolve(), args.js).items():
            found, wanted = map(np.asarray, pair)
            errors.append(float(np.abs(found - wanted).max() / np.abs(wanted).max()))
            print(json.dumps({"folder": str(best), "library": library, "error": round(errors[-1], 6)}), flush=True)
    if not np.max(errors) <= TOLERANCE:
        raise SystemExit("A library's answer differs from ONNX Runtime's")


if __name__ == "__main__":
    main()
