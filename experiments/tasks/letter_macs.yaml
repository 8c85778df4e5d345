# The MLP of fewest MACs that reads letters within two points, with a baseline trained from scratch.
model:
  source: torchvision.ops:MLP
  args: {in_channels: 16, hidden_channels: [256, 256, 256, 26]}
data:
  train: FOLDER/data/letter/train.csv
  test: FOLDER/data/letter/test.csv
  label: Letter
pretrain: {epochs: 20}
goal: {minimize: macs, max_drop: 2.0}
search: {time: 4m}
