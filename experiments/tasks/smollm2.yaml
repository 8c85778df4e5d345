# The best language model that is no larger than llama.cpp's own IQ4_XS file.
model: {source: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
task: language_model
metric: kl
data: {train: FOLDER/data/wikitext2/valid.txt, max_length: 512}
target: {runtime: llamacpp}
goal: {maximize: score, limits: {size: 90.9MB}}
search: {time: 30m}
