# DataComp's debug scale. Its 125 steps never leave the warmup.
model: ViT-B-32
global_batch_size: 1024
lr: 1e-4
total_samples: 128_000
warmup: 500
num_checkpoints: 5
wandb_project_name: datanet
