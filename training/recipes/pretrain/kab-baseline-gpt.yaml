# A lesson, not a model to use: KabyLLM's first attempt, a 43 M GPT over whole words. On a million tokens
# it learns them by heart, and its loss plot shows it. Size and tokenizer are the reference's; the schedule is ours.
lang: kab
tokenizer_kind: word
vocab_size: 35000
rows_in_order: 200

architecture: gpt2
num_hidden_layers: 8
hidden_size: 512
num_attention_heads: 8
intermediate_size: 2048
max_length: 128
dropout: 0.1

per_device_train_batch_size: 64
num_train_epochs: 30
eval_steps: 0.05
optim: adamw_torch_fused
learning_rate: 6.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
