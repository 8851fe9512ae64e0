# Describe Fashion-MNIST's images, with a very small ViT and a decoder, both from random weights.
#
#   python tools/fashion_mnist.py data/fashion
#   clipmill train --config scale_configs/recipes/caption.yaml
#   clipmill caption logs/caption picture.png
name: caption
recipe: caption
model: local-dir:scale_configs/nano
train_data: data/fashion/train
val_data: data/fashion/eval
global_batch_size: 128
epochs: 1
lr: 1e-3 # the encoder's too, since it starts from random weights
max_length: 12 # or the evaluation at step 0 would wait for 75 random words per image
precision: fp32
workers: 1
log_every_n_steps: 50
