# Face embeddings, trained on 22 people, chosen on 8 others, and tested on 10 more.
task: embedding
model: {source: nets.py:face_net}
data:
  train: OUT/orl/train
  validation: OUT/orl/validation
  test: OUT/orl/test
  image: {size: 64, resize: stretch, mean: 0.45, std: 0.2}
  augment: [crop, flip]
pretrain: {epochs: 40}
goal: {minimize: latency, max_drop: 1.0}
train: {batch_size: 32}
search: {time: 20m}
