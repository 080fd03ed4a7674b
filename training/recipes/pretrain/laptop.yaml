# 2.6 M parameters, 3 M tokens: about ten minutes on two cores. The optimizer settings are the defaults.
num_hidden_layers: 4
hidden_size: 192
num_attention_heads: 3
intermediate_size: 512
vocab_size: 4096
max_length: 128
max_steps: 1500
