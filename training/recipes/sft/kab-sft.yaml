# Instruction tuning after kab-adapt, for one 16 GB T4. Give it --dataset_name, from `tiwizi instruct`.
title: Qwen3-1.7B tuned on Kabyle instructions
lang: kab
model_name_or_path: models/kab-adapt
# The base ships a template for reasoning, which these tasks do not teach.
chat_template: chatml

lora_r: 64
lora_alpha: 128
lora_dropout: 0.05
learning_rate: 1.0e-4
embedding_learning_rate: 4.0e-4
lr_scheduler_type: cosine
num_train_epochs: 3

max_length: 1024
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
gradient_checkpointing: true
time_limit: 660
