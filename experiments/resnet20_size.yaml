# The smallest ResNet-20 file that loses at most two points.
# cifar.py adds the paths of the weights and the data.
model:
  source: cifar_resnet.py:CifarResNet
  args: {depth: 20}
data:
  image: {size: 32, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: [crop, flip]
goal: {minimize: size, max_drop: 2.0}
space: {bits: [2, 3, 4, 5, 6, 8]}
search: {time: 20m}
