# One of torchvision's detectors. For files, write `train: {annotations: train.json, images: images}`, or a VOC folder.
task: detection
metric: map50
model: {source: squares.py:build}
data: {source: squares.py:load, augment: [flip]}
pretrain: {epochs: 4}
goal: {minimize: latency, max_drop: 3}
train: {batch_size: 8}
search: {time: 3m}
