"""Loads models' `hf/` folders, unchanged, in the libraries that serve them. It uses none of automc's code.

    serving.py runs/NAME/best ... [--js FOLDER]

Their pins differ from automc's, so run it in an environment of its own:

    python -m venv serving && serving/bin/pip install 'sentence-transformers[onnx]<6' 'transformers<5'
    npm install --prefix FOLDER @huggingface/transformers

For each folder and library it prints the largest difference from ONNX Runtime's own answer, on one text and on a
padded batch, and fails if one is large.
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

QUESTIONS = ["Where does Ada Lovelace live?", "Who?"]
TEXTS = ["Ada Lovelace lives in London, near the river.", "Ada does."]
HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
# Two builds of ONNX Runtime round an int8 activation differently here and there.
TOLERANCE = 0.05
JAVASCRIPT = """
import * as hf from "@huggingface/transformers";
const [folder, head, batches] = process.argv.slice(1);
hf.env.allowRemoteModels = false;
const tokenizer = await hf.AutoTokenizer.from_pretrained(folder);
const model = await hf["AutoModel" + head].from_pretrained(folder);
const answers = [];
for (const [texts, text_pair] of JSON.parse(batches)) {
  const found = await model(tokenizer(texts, { text_pair, padding: true, truncation: true }));
  answers.push((found.last_hidden_state ?? found.logits ?? found.start_logits).tolist());
}
console.log(JSON.stringify(answers));
"""

Batch = list[list[str]]
"""A column of texts, or two for pairs."""


def examples(batch: Batch) -> list[Any]:
    return batch[0] if len(batch) == 1 else list(zip(*batch, strict=True))


def direct_answer(best: Path, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """ONNX Runtime's first output, and the attention mask."""
    encoded = Tokenizer.from_file(str(best / "tokenizer.json")).encode_batch(examples(batch))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
    session = onnxruntime.InferenceSession(best / "model.onnx")
    return session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0], inputs[
        "attention_mask"
    ]


def pooled(encoder: SentenceTransformer, tokens: np.ndarray, mask: np.ndarray) -> torch.Tensor:
    features = {"token_embeddings": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}
    for module in list(encoder)[1:]:
        features = module(features)
    return features["sentence_embedding"].detach()[:, : encoder.truncate_dim]


def answers(best: Path, js: Path | None) -> dict[str, tuple[list[Any], list[Any]]]:
    """For each library, what it gives and what it should: for one text, and for a padded batch."""
    folder = str(best / "hf")
    config = json.loads((best / "hf/config.json").read_text())
    head = next((each for each in HEADS if config["architectures"][0].endswith(each)), "")
    is_reranker = head == "ForSequenceClassification" and len(config.get("id2label", ())) == 1
    padded = [QUESTIONS, TEXTS] if is_reranker or head == "ForQuestionAnswering" else [TEXTS]
    batches = [[column[:1] for column in padded], padded]
    direct = [direct_answer(best, batch) for batch in batches]
    wanted = [output for output, _ in direct]

    name = f"ORTModel{head or 'ForFeatureExtraction'}"
    model = getattr(optimum, name).from_pretrained(folder, subfolder="onnx")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(*batch, padding=True, truncation=True, return_tensors="pt") for batch in batches]
    found = {name: ([model(**each)[0] for each in encoded], wanted)}
    if is_reranker:
        reranker = CrossEncoder(folder, backend="onnx")
        scores = [reranker.predict(examples(batch), activation_fn=torch.nn.Identity()) for batch in batches]
        found["CrossEncoder"] = scores, [each[:, 0] for each in wanted]
    if not head:
        encoder = SentenceTransformer(folder, backend="onnx")
        vectors = [encoder.encode(examples(batch), prompt="") for batch in batches]
        found["SentenceTransformer"] = vectors, [pooled(encoder, *each) for each in direct]
    if js:
        command = ["node", "--input-type=module", "--eval", JAVASCRIPT, folder, head, json.dumps(batches)]
        found["transformers.js"] = json.loads(subprocess.check_output(command, cwd=js).splitlines()[-1]), wanted
    return found


def error(found: Any, wanted: Any) -> float:
    found, wanted = np.asarray(found), np.asarray(wanted)
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--js", type=Path, help="where @huggingface/transformers is installed")
    args = parser.parse_args()
    errors = []
    for best in args.folders:
        for library, (found, wanted) in answers(best.resolve(), args.js).items():
            errors.append(float(np.max(list(map(error, found, wanted)))))
            print(json.dumps({"folder": str(best), "library": library, "error": round(errors[-1], 6)}), flush=True)
    if not np.max(errors) <= TOLERANCE:
        raise SystemExit("A library's answer differs from ONNX Runtime's")


if __name__ == "__main__":
    main()
