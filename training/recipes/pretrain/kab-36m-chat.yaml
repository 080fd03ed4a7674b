# KabyLLM's second stage: chat, with a fifth of each batch replayed from the corpus of the first. Add
#   --model_name_or_path FIRST_STAGE --dataset_name CHAT --replay_dataset CORPUS
lang: kab
dataset_config: conversations
rows_in_order: 200
replay_share: 0.2
replay_spelling: chat
dropout: 0.1
max_length: 512

per_device_train_batch_size: 32
max_steps: 300
warmup_steps: 0.05
eval_steps: 25
optim: adamw_torch_fused
learning_rate: 3.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
