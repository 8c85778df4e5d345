# A Faster R-CNN that is first trained on blood cells, from Pascal VOC files.
task: detection
metric: map50
model: {source: nets.py:faster_rcnn, args: {classes: 4}}
data:
  train: FOLDER/data/bccd
  validation: FOLDER/data/bccd
  test: FOLDER/data/bccd
  augment: [flip]
pretrain: {epochs: 8}
goal: {minimize: latency, max_drop: 2.0}
train: {batch_size: 4, optimizer: adamw, lr: 3e-4}
search: {time: 20m}
