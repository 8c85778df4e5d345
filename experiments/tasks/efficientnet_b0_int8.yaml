# EfficientNet-B0 with all its 1,000 classes, for untrained int8. The labels are ImageNet's indices.
model: {source: "timm:efficientnet_b0.ra_in1k"}
data:
  train: FOLDER/data/imagenette/train.parquet
  validation: FOLDER/data/imagenette/validation.parquet
  image: {size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
train: {epochs: 0}
