# A task of your own, with a metric that is better when it is lower.
task: segment.py:Segmentation
model: {source: segment.py:build}
data: {source: segment.py:load}
pretrain: {epochs: 4}
goal: {minimize: macs, max_drop: 0.01}
train: {batch_size: 16}
search: {time: 2m}
