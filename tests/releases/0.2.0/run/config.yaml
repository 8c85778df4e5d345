name: digits
output: /project/run
seed: 0
task: classification
metric: null
model:
  source: /project/model.py:DigitsNet
  args:
    width: 32
  weights: /project/weights.safetensors
  decode: null
  nms_iou: 0.45
data:
  train: null
  validation: null
  test: null
  label:
  - label
  features: []
  text: []
  max_length: null
  group: null
  classes: null
  image: {}
  augment: []
  source: /project/data.py:load
  memory: null
goal:
  minimize: latency
  max_drop: 2.0
  limits: {}
target:
  runtime: onnxruntime
  threads: 1
  batch_size: 1
  shapes: null
  opset: 18
  resource: null
  command: null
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
  time: 100.0
  trials: 6
  parallel: auto
  start_from: null
  timeout: null
train:
  backend: auto
  workers: auto
  epochs: auto
  batch_size: 64
  optimizer: auto
  lr: null
  weight_decay: 0.0001
  stop:
    steps: 30
    time: null
    score: null
    patience: null
  device: auto
  accumulate: 1
  recompute: false
pretrain: null
cluster:
  address: null
  storage: null
  dashboard: null
tracking:
  uri: null
