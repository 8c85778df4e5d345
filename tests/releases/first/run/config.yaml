name: table
output: /project/runs/table
seed: 0
task: classification
metric: null
model:
  source: torchvision.ops:MLP
  args:
    in_channels: 3
    hidden_channels:
    - 16
    - 2
  weights: /project/weights.safetensors
data:
  train: /project/train.csv
  validation: /project/validation.csv
  test: null
  label:
  - label
  features: []
  text: []
  max_length: null
  group: null
  classes: null
  image:
    size: null
    mean: null
    std: null
    channels: null
    resize: crop
    crop: 1.0
    interpolation: bilinear
  augment: []
  source: null
goal:
  minimize: params
  max_drop: 10.0
  limits: {}
target:
  runtime: onnxruntime
  threads: 1
  batch_size: 1
space:
  channels: true
  blocks: true
  bits: auto
  activation_bits: auto
  sparsity: auto
  exclude: []
methods:
  prune: reconstruct
  quantize: uniform
  granularity: channel
  sparsity: unstructured
  distill: true
  temperature: 4.0
search:
  controller: auto
  time: 1200.0
  trials: 2
  parallel: auto
  start_from: null
train:
  backend: auto
  workers: auto
  epochs: 0.0
  batch_size: 64
  optimizer: auto
  lr: null
  weight_decay: 0.0001
pretrain: null
cluster:
  address: null
tracking:
  uri: null
