# Learn which images of Fashion-MNIST share a class, with a very small ViT from random weights.
#
#   python tools/fashion_mnist.py data/fashion
#   clipmill train --config scale_configs/recipes/supcon.yaml
name: supcon
recipe: supcon
model: local-dir:scale_configs/nano
train_data: data/fashion/train
val_data: data/fashion/eval
groups_per_batch: 10
items_per_group: 16
epochs: 1
lr: 1e-3
precision: fp32
workers: 1
log_every_n_steps: 50
