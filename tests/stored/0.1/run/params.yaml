version: 1
preset: smoke
branches:
- physics
physics:
  source: scenes
  data:
    train_per_type: auto
    skip_corrupt: false
    frames: 91
  tokenizer:
    vocab_size: 512
  tokenize: {}
  model:
    hidden: 8
    mlp: 8
    layers: 1
    heads: 2
  train:
    steps: 4
    batch_size: 4
    seed: 1
  evaluate: {}
  export:
    formats:
    - onnx
text:
  source: builtin
  data: {}
  tokenizer:
    vocab_size: auto
  tokenize:
    block_size: auto
  model:
    architecture: llama
    size: auto
  train:
    optimizer: muon
    lr: auto
    steps: auto
    seed: 0
  evaluate: {}
  export:
    formats: []
mae:
  source: builtin
  data: {}
  tokenizer: {}
  tokenize: {}
  model: {}
  train:
    lr: auto
    seed: 0
  evaluate: {}
  export:
    formats: []
agent:
  source: builtin
  data: {}
  tokenizer: {}
  tokenize: {}
  model: {}
  train:
    lr: auto
    seed: 0
  evaluate: {}
  export:
    formats: []
runtime:
  device: auto
  processes: 1
  nightly_cron: 0 2 * * *
  nightly_timezone: UTC
  workers: 1
