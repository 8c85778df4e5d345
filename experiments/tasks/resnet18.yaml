# A plain convolutional network.
model:
  source: imagenette.py:ten_class_net
  args: {name: resnet18.a1_in1k}
data:
  train: FOLDER/data/imagenette/train.parquet
  validation: FOLDER/data/imagenette/validation.parquet
  test: FOLDER/data/imagenette/test.parquet
  classes: [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
  image: {size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: [crop, flip]
goal: {minimize: latency, max_drop: 2}
search: {time: 10m}
