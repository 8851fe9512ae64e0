# Adapt a published SigLIP to 1,600 images of Fashion-MNIST, through its last two image blocks.
#
#   python tools/fashion_mnist.py data/fashion-small --train 1600 --test 200
#   clipmill train --config scale_configs/recipes/unfreeze.yaml
#   clipmill eval logs/unfreeze --data data/fashion-small/eval --alpha 0 0.5 1
name: unfreeze
model: hf:google/siglip-base-patch16-224
train_data: data/fashion-small/train
unfreeze_blocks: 2
lock_text: true
epochs: 1
global_batch_size: 32
lr: 1e-4
workers: 1
log_every_n_steps: 10
