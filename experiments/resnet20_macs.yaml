# PocketFlow's channel-pruning setting: the best float ResNet-20 at half the work.
# cifar.py adds the paths of the weights and the data.
model:
  source: cifar_resnet.py:CifarResNet
  args: {depth: 20}
data:
  image: {size: 32, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: [crop, flip]
goal:
  maximize: score
  limits: {macs: 50%}
space: {bits: [32], activation_bits: [32]}
search: {time: 20m}
