# fa-qlora on an Apache-licensed base. Give it --dataset_name, from `tiwizi synth` or `tiwizi curate`.
title: Qwen3-4B-Instruct-2507 tuned on Persian instructions
lang: fa
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507

load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]
optim: adamw_bnb_8bit
learning_rate: 2.0e-4
warmup_steps: 0.05
num_train_epochs: 3

# Its conversations take 378 tokens on average and 736 at most, so 512 would cut some. Rows are packed:
# six hold about the 16 conversations of the original's step.
max_length: 1024
per_device_train_batch_size: 3
gradient_accumulation_steps: 2
gradient_checkpointing: true
time_limit: 660
