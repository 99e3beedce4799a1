smoke:
  data: {validation_megabytes: 0.2}
  tokenizer: {vocab_size: 1024}
  tokenize: {block_size: 128}
  model: {size: tiny, layers: 2}
  train: {steps: 150, batch_size: 8, validations: 2, compile: false, wsd_warmup: 20}
  evaluate: {samples: 2, sample_tokens: 40, ngram_tokens: 2000000}
laptop:
  data: {}
  tokenizer: {vocab_size: 2048}
  tokenize: {block_size: 512}
  model: {architecture: conv, size: tiny}
  train:
    {steps: 4400, max_epochs: 5, batch_size: 8, schedule: wsd, decay: 0.6, wsd_warmup: 40,
     weight_decay: 0.1}
  evaluate: {}
  with_checkpoint:  # these apply on top when model.checkpoint is set
    tokenize: {block_size: 256}
    train: {steps: 600, max_epochs: 100, schedule: linear, wsd_warmup: 20, weight_decay: 0.01}
gpu:  # for a corpus of a billion tokens or more; the builtin one is far too small
  data: {}
  tokenizer: {vocab_size: 16384}
  tokenize: {block_size: 1024}
  model: {size: medium}
  train:
    {steps: 8000, max_epochs: 5, batch_size: 128, schedule: wsd, decay: 0.6, wsd_warmup: 200,
     weight_decay: 0.1}
  evaluate: {}
  with_checkpoint:
    train: {max_epochs: 100, schedule: linear, weight_decay: 0.01}
