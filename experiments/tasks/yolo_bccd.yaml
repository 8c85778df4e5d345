# A YOLO11n on blood cells. experiments/train_yolo.py trains it, and writes the data in YOLO's layout.
model: {source: "ultralytics:OUT/yolo/best.pt"}
data:
  train: OUT/yolo/data.yaml
  augment: [crop, flip]
goal: {minimize: latency, max_drop: 2}
train: {batch_size: 8}
search: {time: 10m}
