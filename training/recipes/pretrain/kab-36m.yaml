# KabyLLM's first stage with its own settings: 36,317,696 parameters, on a corpus respelt as chat.
# kab-36m-chat is the second stage.
lang: kab
spelling: chat

num_hidden_layers: 10
hidden_size: 512
num_attention_heads: 8
intermediate_size: 1408
vocab_size: 8192
max_length: 512

# 16,384 tokens a step on one device. On two, halve the batch.
per_device_train_batch_size: 32
rows_in_order: 200
max_steps: 6548
warmup_steps: 300
optim: adamw_torch_fused
learning_rate: 6.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
