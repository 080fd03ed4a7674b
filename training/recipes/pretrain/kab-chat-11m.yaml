# KabyLLM's model of chat alone. Its size, 11.4 M parameters, is the reference's; shape and schedule are ours.
lang: kab
dataset_config: conversations
rows_in_order: 200

num_hidden_layers: 6
hidden_size: 384
num_attention_heads: 6
intermediate_size: 1024
vocab_size: 2048
max_length: 256
dropout: 0.1

per_device_train_batch_size: 32
num_train_epochs: 20
eval_steps: 0.05
optim: adamw_torch_fused
learning_rate: 6.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
