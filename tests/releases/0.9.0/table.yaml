model: {source: "torchvision.ops:MLP", args: {in_channels: 3, hidden_channels: [16, 2]}, weights: weights.safetensors}
data: {train: train.csv, validation: validation.csv}
goal: {minimize: params, max_drop: 10}
search: {trials: 5, time: 1h, parallel: 1}
train: {stop: {steps: 10}}
