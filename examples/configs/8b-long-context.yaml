# Sequences of 131,072 tokens on eight 80 GB GPUs. Each GPU holds an eighth of one.
model: meta-llama/Llama-3.1-8B-Instruct
data: books/
output_dir: runs/8b-long

sep: 8
recompute: true
seq_len: 131072
global_batch_size: 4
micro_batch_size: 1

max_steps: 500
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 20

save_steps: 100
save_total_limit: 2
flash_steps: 1
max_restarts: 3
