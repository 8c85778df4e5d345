# The headline: the fastest ResNet-56 that loses at most two points, in twenty minutes.
# cifar.py adds the paths of the weights and the data.
model:
  source: cifar_resnet.py:CifarResNet
  args: {depth: 56}
data:
  image: {size: 32, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: [crop, flip]
goal: {minimize: latency, max_drop: 2.0}
search: {time: 20m}
