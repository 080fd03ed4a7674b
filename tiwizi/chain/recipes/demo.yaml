# The whole path on a page of Kabyle. A model wrote the sample, and no speaker has checked it.
lang: kab
stages:
  - name: corpus
    run: build
    with:
      title: Tiwizi demo corpus
      description: Model-written Kabyle sentences, unchecked by any speaker, that only show the path.
      sources:
        - {location: demo-sample.txt, licence: apache-2.0, credit: model-written, continuous: false}
      splits: {validation: 0.1, test: 0.1}

  - name: tokenizer
    run: tokenizer train
    with: {data: $corpus, vocab_size: 512}

  - name: model
    run: pretrain
    with:
      title: Tiwizi demo model
      dataset_name: $corpus
      tokenizer_name_or_path: $tokenizer
      num_hidden_layers: 2
      hidden_size: 64
      num_attention_heads: 2
      intermediate_size: 128
      max_length: 128
      per_device_train_batch_size: 4
      max_steps: 90

  - name: gguf
    run: gguf
    with: {model: $model, quants: [Q8_0]}
