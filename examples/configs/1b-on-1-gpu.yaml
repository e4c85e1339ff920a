# A 1B chat model on one GPU of 40 GB or more.
model: meta-llama/Llama-3.2-1B-Instruct
data: chats/
output_dir: runs/1b

sharding: 1
seq_len: 4096
global_batch_size: 16
micro_batch_size: 2

num_train_epochs: 2
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 20

eval_share: 0.02
eval_steps: 100
save_steps: 200
save_total_limit: 2
