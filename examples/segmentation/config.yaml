# Scored by mIoU. For files, write `data: {train: FOLDER}`, for a folder that holds images/ and masks/.
task: segmentation
model: {source: segment.py:build}
data: {source: segment.py:load, augment: [crop, flip]}
pretrain: {epochs: 4}
goal: {minimize: macs, max_drop: 2}
train: {batch_size: 16}
search: {time: 2m}
