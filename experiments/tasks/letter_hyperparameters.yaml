# Hyperparameters alone, with no compression.
model:
  source: torchvision.ops:MLP
  args:
    in_channels: 16
    hidden_channels: {choices: [[64, 26], [256, 26], [256, 256, 26]]}
    dropout: {low: 0.0, high: 0.3}
data:
  train: FOLDER/data/letter/train.csv
  test: FOLDER/data/letter/test.csv
  label: Letter
goal: {maximize: score}
space: none
train:
  epochs: 20
  lr: {low: 1e-4, high: 1e-1, log: true}
  batch_size: {choices: [64, 256]}
search: {time: 5m}
