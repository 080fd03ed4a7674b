# tiwizi synth persian --dry-run --out persian
# Add --price NAME=IN,OUT for each model, from your provider's list, to see and cap the cost.
title: Persian instructions
lang: fa
rows: 4000
models: [gpt-4.1-mini, gpt-4o-mini]
judge: gpt-4.1
concurrency: 16
