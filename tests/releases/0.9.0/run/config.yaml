name: table
output: /project/run
seed: 0
metric: null
model:
  source: torchvision.ops:MLP
  args:
    in_channels: 3
    hidden_channels:
    - 16
    - 2
  weights: /project/weights.safetensors
  decode: null
data:
  train: /project/train.csv
  validation: /project/validation.csv
  test: null
  label:
  - label
  features: []
  text: []
  tokenizer: null
  max_length: null
  group: null
  classes: null
  ignore_index: null
  image: {}
  augment: []
  source: null
  memory: null
goal:
  minimize: params
  max_drop: 10.0
  limits: {}
target:
  runtime: onnxruntime
  options: {}
  threads: 1
  batch_size: 1
  shapes: null
  opset: 18
  weight_bits: auto
  width_folding: auto
  resource: null
  command: null
space:
  channels: true
  blocks: true
  low_rank: auto
  resolution: auto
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
  label_weight: 0.1
search:
  controller: auto
  time: 3600.0
  trials: 5
  parallel: 1
  start_from: null
  timeout: null
train:
  backend: auto
  workers: auto
  epochs: auto
  optimizer: auto
  lr: null
  weight_decay: 0.0001
  stop:
    steps: 10
    time: null
    score: null
    patience: null
  device: auto
  precision: auto
  accumulate: 1
  recompute: false
pretrain: null
cluster:
  address: null
  storage: null
  dashboard: null
tracking:
  uri: null
  experiment: null
