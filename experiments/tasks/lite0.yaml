# A mobile network that is efficient already, with TensorFlow's padding.
model:
  source: imagenette.py:ten_class_net
  args: {name: tf_efficientnet_lite0, weights: FOLDER/weights}
data:
  train: FOLDER/data/imagenette/train.parquet
  validation: FOLDER/data/imagenette/validation.parquet
  test: FOLDER/data/imagenette/test.parquet
  classes: [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
  image: {size: 224, mean: [0.5], std: [0.5]}
  augment: [crop, flip]
goal: {minimize: latency, max_drop: 2}
search: {time: 10m}
