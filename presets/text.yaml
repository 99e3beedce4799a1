smoke:
  data: {validation_megabytes: 0.2}
  tokenizer: {vocab_size: 1024}
  tokenize: {block_size: 128}
  model: {size: tiny, layers: 2, init: bigram}
  train: {steps: 150, batch_size: 8, validations: 2, compile: false, wsd_warmup: 20}
  evaluate: {samples: 2, sample_tokens: 40, ngram_tokens: 2000000}
laptop:
  data: {}
  tokenizer: {vocab_size: 16384}
  tokenize: {block_size: 256}
  model: {size: tiny, heads: 2, init: bigram}
  train:
    {steps: 6000, max_epochs: 5, batch_size: 16, loss: sampled, schedule: wsd, decay: 0.6,
     wsd_warmup: 10, weight_decay: 0.1, max_timescale: 0.35, momentum: 0.85, beta1: 0.8, beta2: 0.99}
  evaluate: {}
  with_checkpoint:  # these apply on top when model.checkpoint is set
    train:
      {steps: 600, max_epochs: 100, batch_size: 8, loss: cross_entropy, schedule: linear,
       wsd_warmup: 20, weight_decay: 0.01, max_timescale: 0, momentum: 0.95, beta1: 0.9, beta2: 0.95}
gpu:  # for a corpus of a billion tokens or more; the builtin one is far too small
  data: {}
  tokenizer: {vocab_size: 16384}
  tokenize: {block_size: 1024}
  model: {size: medium, init: bigram}
  train:
    {steps: 8000, max_epochs: 5, batch_size: 128, schedule: wsd, decay: 0.6, wsd_warmup: 200,
     weight_decay: 0.1, max_timescale: 0.35}
  evaluate: {}
  with_checkpoint:
    train: {max_epochs: 100, schedule: linear, weight_decay: 0.01, max_timescale: 0}
