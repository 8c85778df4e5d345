# Multi-label rows from a CSV file, with a baseline trained from scratch.
task: multilabel
model:
  source: torchvision.ops:MLP
  args: {in_channels: 103, hidden_channels: [512, 512, 14], dropout: 0.2}
data:
  train: FOLDER/data/yeast/train.csv
  test: FOLDER/data/yeast/test.csv
  label: "Class*"
pretrain: {epochs: 30}
goal: {minimize: size, max_drop: 1.0}
search: {time: 4m}
