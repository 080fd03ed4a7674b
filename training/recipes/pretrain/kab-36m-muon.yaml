# The model of kab-36m with Muon. Epochs, batch, learning rate and regularization follow the data's size.
lang: kab
spelling: chat
auto_settings: true

num_hidden_layers: 10
hidden_size: 512
num_attention_heads: 8
intermediate_size: 1408
vocab_size: 8192
max_length: 512
