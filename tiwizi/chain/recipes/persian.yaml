# From Persian instructions to a chat Space. Sized by formula for a 16 GB T4; it has not run on one.
lang: fa
options:
  instructions:  # A file, a release or a Hub dataset, in any layout that `tiwizi curate` reads.
  generator: []  # Or the models that `tiwizi synth` writes instructions with, each as NAME or NAME@URL.
  model_repo:  # Where you will push the GGUF release, as owner/name@v1.0.0. It is too large for a Space.
  license: unknown  # Of the instructions that state none.
  base: Qwen/Qwen3-4B-Instruct-2507
  title: Persian assistant

stages:
  - name: synth
    run: synth
    if: generator
    provides: instructions
    with: {models: [$generator]}

  - name: data
    run: curate
    with: {sources: [$instructions], licence: $license}

  - name: adapter
    run: sft
    recipe: fa-qlora-apache
    with: {title: $title, model_name_or_path: $base, dataset_name: $data}

  - name: scores
    run: eval
    with: {models: [$base, $adapter], texts: [$data], limit: 96}

  - name: gguf
    run: gguf
    with: {title: $title, model: $adapter, text: $data, quants: [Q4_K_M]}

  - name: space
    run: space
    with: {model: $gguf, model_repo: $model_repo}
