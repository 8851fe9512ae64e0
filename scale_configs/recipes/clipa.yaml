# CLIPA's resolution schedule (arXiv:2305.07017): nine tenths of the samples at 84 pixels, and then a short phase at
# 224 with a lower learning rate. Add --train-data, and see each phase's share of the FLOPs with --dry-run.
model: ViT-L-14
global_batch_size: 8192
lr: 1e-3
warmup: 2000
phases:
  - total_samples: 1_152_000_000
    force_image_size: 84
    lr_scheduler: cosine # a schedule of its own, so that it decays fully
  - total_samples: 128_000_000
    force_image_size: 224
    lr: 5e-5
    warmup: 500
