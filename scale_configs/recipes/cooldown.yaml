# A constant learning rate on a large pool, and a linear cooldown to zero on a mixture with better data.
# The pool continues where it stopped. Put your own paths in place of the two here.
model: ViT-B-32
train_data: data/pool
global_batch_size: 4096
lr: 5e-4
warmup: 500
lr_scheduler: const
phases:
  - total_samples: 115_200_000
  - total_samples: 12_800_000
    train_data: data/pool::data/curated
    train_data_upsampling_factors: 1::20
    lr_scheduler: linear
