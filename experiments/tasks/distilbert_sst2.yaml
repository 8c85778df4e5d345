# A transformer: attention heads, feed-forward widths, whole layers and bits.
model: {source: "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
data:
  train: FOLDER/data/sst2/train.tsv
  validation: FOLDER/data/sst2/dev.tsv
  text: sentence
goal: {minimize: latency, max_drop: 2.0}
search: {time: 20m}
