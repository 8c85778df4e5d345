# A YOLO-style detector with a decoder of its own, and no loss. Half of the images train and choose; the rest test.
task: detection
model: {source: fastestdet.py:FastestDet, weights: FOLDER/weights/fastestdet_coco.pth, decode: fastestdet.py:decode}
data:
  train: {annotations: OUT/coco_first.json, images: FOLDER/data/coco_val128/images}
  validation: {annotations: OUT/coco_first.json, images: FOLDER/data/coco_val128/images}
  test: {annotations: OUT/coco_second.json, images: FOLDER/data/coco_val128/images}
  image: {size: 352, color: bgr}
  augment: [crop, flip]
goal: {minimize: latency, max_drop: 1.5}
train: {batch_size: 8}
search: {time: 20m}
