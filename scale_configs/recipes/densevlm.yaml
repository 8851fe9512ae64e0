# DenseVLM's published settings for EVA02-B/16. The teacher is an EVA02-L/14-336 that CLIPSelf has tuned, and the
# published classes are 204 things and 112 stuff. The first command makes the teacher.
#
#   torchrun --nproc-per-node 8 -m clipmill train --config scale_configs/recipes/clipself.yaml --name teacher \
#       --model EVA02-L-14-336 --pretrained merged2b_s6b_b61k --det-image-size 896 --alpha 0.95 --export open_clip
#   torchrun --nproc-per-node 8 -m clipmill train --config scale_configs/recipes/densevlm.yaml
name: densevlm
recipe: densevlm
train_data: data/coco/annotations/instances_train2017.json
distill_model: local-dir:logs/teacher/export
class_names: data/coco/classes.txt
det_image_size: 512
global_batch_size: 64
max_boxes: 36
confidence_threshold: 0.3
alpha: 0.9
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
