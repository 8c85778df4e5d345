# A number for each row. For a table, write `train: train.csv` and `label: price`.
task: regression
model: {source: "torchvision.ops:MLP", args: {in_channels: 6, hidden_channels: [128, 128, 1]}}
data: {source: rows.py:load}
pretrain: {epochs: 15}
goal: {minimize: size, max_drop: 1}
search: {time: 2m}
