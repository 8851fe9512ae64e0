# RegionCLIP as CLIPSelf's authors ran it for EVA02-B/16: on COCO's images, with boxes that a model has labelled
# with nouns. Any file in COCO's or LVIS's instance format will do.
#
#   torchrun --nproc-per-node 8 -m clipmill train --config scale_configs/recipes/regionclip.yaml
name: regionclip
recipe: regionclip
train_data: data/coco/annotations/pseudo_labelled_train2017.json
data_root: data/coco/train2017
det_image_size: 1024
global_batch_size: 16
max_boxes: 20
federated_classes: 100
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
