# Continued pretraining on Kabyle, sized for one 16 GB T4. Give it --dataset_name, from `tiwizi build kabyle`.
title: Qwen3-1.7B adapted to Kabyle
lang: kab
model_name_or_path: Qwen/Qwen3-1.7B-Base # Apache-2.0
add_tokens: 8000

# Streamed: only the tokens that are needed are fetched.
replay:
  - { dataset_name: HuggingFaceFW/fineweb-edu, dataset_config: sample-10BT, share: 0.15 }
  - { dataset_name: HuggingFaceFW/fineweb-2, dataset_config: fra_Latn, share: 0.15 }

lora_r: 128
lora_alpha: 256
learning_rate: 2.0e-4
embedding_learning_rate: 4.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.02
num_train_epochs: 2

max_length: 2048
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
gradient_checkpointing: true
eval_steps: 0.05

# Kaggle ends a session after 12 hours. With checkpoint_repo set, the next session carries on.
time_limit: 660
