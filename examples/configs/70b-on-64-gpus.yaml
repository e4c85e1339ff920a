# A 70B chat model on eight machines with eight 80 GB GPUs each. Start it with a script in examples/clusters/.
model: meta-llama/Llama-3.1-70B-Instruct
data: chats/
output_dir: runs/70b

tp: 4
sharding: 4
pp: 4
vpp: 5
seq_len: 4096
global_batch_size: 256
micro_batch_size: 1

num_train_epochs: 1
learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_steps: 20

eval_share: 0.01
eval_steps: 100
save_steps: 200
save_total_limit: 2
flash_steps: 1
