# CLIPSelf's published settings for EVA02-B/16, on random grids. For proposals, add --regions proposals and give
# their file as --train-data. DenseVLM's release runs it with --det-image-size 512 --global-batch-size 64.
#
#   torchrun --nproc-per-node 8 -m clipmill train --config scale_configs/recipes/clipself.yaml
name: clipself
recipe: clipself
train_data: data/coco/annotations/instances_train2017.json
det_image_size: 1024
global_batch_size: 16
max_boxes: 20
alpha: 0.7
model: EVA02-B-16
pretrained: merged2b_s8b_b131k
val_data: data/coco/annotations/panoptic_val2017.json
epochs: 6
lr: 1e-5
wd: 0.1
beta2: 0.999
eps: 1e-8
warmup: 1000
precision: amp
