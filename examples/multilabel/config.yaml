# Several labels for each row. For a table, write `train: train.csv` and `label: "Class*"`.
task: multilabel
model: {source: "torchvision.ops:MLP", args: {in_channels: 6, hidden_channels: [128, 128, 2]}}
data: {source: rows.py:load}
pretrain: {epochs: 15}
goal: {minimize: size, max_drop: 1}
search: {time: 2m}
