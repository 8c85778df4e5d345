"""Tiny random text checkpoints, each with data whose labels are the model's own answers, and some that are wrong."""

import csv
import json
import random

import safetensors.torch
import torch
import transformers

WORDS = [f"w{at}" for at in range(60)]
# "w1s" is two tokens.
VOCABULARY = {
    word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "##s", "the", *WORDS])
}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WINDOW = 32


def tokenizer():
    return transformers.BertTokenizer(vocab=VOCABULARY)


def saved(folder, kind, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(**sizes | settings, vocab_size=len(VOCABULARY), initializer_range=0.15)
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder / "tiny")
    tokenizer().save_pretrained(folder / "tiny")
    return model.requires_grad_(False)


def sentences(count, seed, fewest=2, most=12):
    draw = random.Random(seed)
    choices = [*WORDS, *(f"{word}s" for word in WORDS[:15]), "the"]
    return [" ".join(draw.choices(choices, k=draw.randint(fewest, most))) for _ in range(count)]


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def save_modules(folder, pooling, prompts=None):
    """Pooling, a dense layer and normalisation, as sentence-transformers saves them. Returns the layer."""
    modes = pooling.get("pooling_mode") or [key for key in pooling if key.startswith("pooling_mode_")]
    dense = torch.nn.Linear(32 * len(modes), 16).requires_grad_(False)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False},
        "config_sentence_transformers.json": prompts or {},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
        "2_Dense/config.json": {
            "in_features": dense.in_features,
            "out_features": 16,
            "bias": True,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in files.items():
        (folder / "tiny" / name).parent.mkdir(exist_ok=True)
        (folder / "tiny" / name).write_text(json.dumps(content))
    weights = {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "tiny/2_Dense/model.safetensors")
    return dense


def embedding(folder):
    """Each case returns the name of its data's file, and what a test needs in order to score the model by itself."""
    model = saved(folder, "BertModel")
    dense, encode = save_modules(folder, {"pooling_mode_mean_tokens": True}), tokenizer()
    texts = sentences(150, 0)
    tokens = [model(**encode(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    vectors = torch.nn.functional.normalize(dense(torch.stack([each.mean(0) for each in tokens])).tanh())
    draw = random.Random(0)
    pairs = [draw.sample(range(len(texts)), 2) for _ in range(100)]
    cosines = [float(vectors[first] @ vectors[second]) for first, second in pairs]
    scores = [round(20 * cosine + draw.random()) for cosine in cosines]
    rows = [(texts[first], texts[second], score) for (first, second), score in zip(pairs, scores, strict=True)]
    write_table(folder / "data.csv", ("sentence1", "sentence2", "score"), rows)
    return "data.csv", (cosines, scores)


def reranking(folder):
    model, encode, draw = saved(folder, "BertForSequenceClassification", num_labels=1), tokenizer(), random.Random(0)
    rows, by_query = [], []
    for at, query in enumerate(sentences(15, 0, most=5)):
        passages = sentences(14, at + 1)
        scores = model(**encode([query] * 14, passages, padding=True, return_tensors="pt")).logits[:, 0]
        relevance = [rank // 4 if draw.random() < 0.8 else 0 for rank in scores.argsort().argsort().tolist()]
        rows += zip([query] * 14, passages, relevance, strict=True)
        by_query.append((scores.tolist(), relevance))
    draw.shuffle(rows)
    write_table(folder / "data.csv", ("query", "passage", "relevance"), rows)
    return "data.csv", by_query


def token_classification(folder):
    model = saved(folder, "BertForTokenClassification", id2label=dict(enumerate(TAGS)))
    encode, draw, lines, found = tokenizer(), random.Random(0), ["-DOCSTART- -X- O", ""], []
    for words in map(str.split, sentences(100, 0)):
        inputs = encode(words, is_split_into_words=True, return_tensors="pt")
        answers = model(**inputs).logits[0].argmax(1)
        predicted = [TAGS[answers[inputs.word_ids().index(at)]] for at in range(len(words))]
        true = [tag if draw.random() < 0.85 else draw.choice(TAGS) for tag in predicted]
        lines += [*(f"{word} NN {tag}" for word, tag in zip(words, true, strict=True)), ""]
        found.append((words, predicted, true))
    (folder / "data.txt").write_text("\n".join(lines))
    return "data.txt", found


def best_answer(model, encode, question, context):
    """By trying every span of every window."""
    head = encode(question)["input_ids"]
    body = encode(context, add_special_tokens=False, return_offsets_mapping=True)
    room, spans = WINDOW - len(head) - 1, []
    for start in range(0, max(len(body["input_ids"]) - WINDOW // 3, 1), room - WINDOW // 3):
        ids, offsets = body["input_ids"][start : start + room], body["offset_mapping"][start : start + room]
        types = [0] * len(head) + [1] * (len(ids) + 1)
        found = model(torch.tensor([head + ids + head[-1:]]), token_type_ids=torch.tensor([types]))
        starts, ends = found.start_logits[0, len(head) :].tolist(), found.end_logits[0, len(head) :].tolist()
        places = [(first, last) for first in range(len(ids)) for last in range(first, len(ids))]
        spans += [(starts[first] + ends[last], offsets[first][0], offsets[last][1]) for first, last in places]
    return max(spans)[1:]


def question_answering(folder):
    model, encode, draw = saved(folder, "BertForQuestionAnswering"), tokenizer(), random.Random(0)
    paragraphs, found = [], []
    for at, context in enumerate(sentences(15, 0, 8, 60)):
        questions = []
        for question in sentences(3, at + 1, most=4):
            start, end = best_answer(model, encode, question, context)
            right = context[start : end + draw.choice([0, 0, 9])]
            questions.append(
                {"id": question, "question": question, "answers": [{"text": right, "answer_start": start}]}
            )
            found.append((context[start:end], right))
        paragraphs.append({"context": context, "qas": questions})
    (folder / "data.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return "data.json", found


CASES = {case.__name__: case for case in (embedding, reranking, token_classification, question_answering)}
