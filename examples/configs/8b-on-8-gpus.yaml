# An 8B chat model on one machine with eight 80 GB GPUs.
model: meta-llama/Llama-3.1-8B-Instruct
data: chats/
output_dir: runs/8b

sharding: 4
pp: 2
vpp: 3
schedule: zero-bubble
seq_len: 4096
global_batch_size: 64
micro_batch_size: 1

num_train_epochs: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 20

eval_share: 0.02
eval_steps: 100
save_steps: 200
save_total_limit: 2
flash_steps: 1
max_restarts: 3
