# The fastest version of a small digit classifier that loses at most two points of accuracy.
# Paths are relative to this file. Any key can be overridden: automc search config.yaml search.time=5m
name: digits                    # the results go to runs/digits

model:
  source: model.py:DigitsNet    # any class or function that returns an nn.Module
  args: {width: 32}
  weights: weights.safetensors

data:
  source: data.py:load
  # Or, instead of source, Parquet files or folders of images:
  # train: train-*.parquet
  # validation: validation.parquet
  # test: test.parquet
  # image: {size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

goal:
  minimize: latency             # or macs, flops, params, size
  max_drop: 2

search:
  time: 2m
