# The region recipes on collages of Fashion-MNIST, on a CPU. docs/performance.md has the results.
#
#   python -m tools.fashion_collages data/collages
#   clipmill train --name start --model local-dir:scale_configs/nano --train-data data/collages/close-ups \
#       --global-batch-size 128 --epochs 2 --lr 1e-3 --warmup 50 --beta2 0.98 --eps 1e-6 --precision fp32
#   tune="clipmill train --config scale_configs/recipes/collages.yaml"
#   $tune --name clipself
#   $tune --name regionclip --recipe regionclip
#   $tune --name densevlm --recipe densevlm --class-names data/collages/classes.txt \
#       --distill-model local-dir:scale_configs/nano --distill-pretrained logs/clipself/checkpoints/epoch_latest.pt
model: local-dir:scale_configs/nano
pretrained: logs/start/checkpoints/epoch_latest.pt
recipe: clipself
train_data: data/collages/annotations/instances_train.json
val_data: data/collages/annotations/panoptic_val.json
template: a photo of a {c}
det_image_size: 84
global_batch_size: 16
epochs: 1
lr: 5e-4
precision: fp32
workers: 0
