# Tells apart identities that it has never seen. For files, give a folder with a subfolder for each identity.
task: embedding
model: {source: "torchvision.ops:MLP", args: {in_channels: 16, hidden_channels: [128, 128, 8]}}
data: {source: identities.py:load}
pretrain: {epochs: 8}
goal: {minimize: params, max_drop: 2}
search: {time: 2m}
