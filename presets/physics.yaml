smoke:
  data: {train_per_type: 4, val_per_type: 1, random_scenes: 60}
  tokenizer: {max_scenes: 12}
  tokenize: {}
  model: {size: tiny, hidden: 64, mlp: 192, layers: 2}
  train: {steps: 400, batch_size: 32, validations: 2, compile: false, wsd_warmup: 20}
  evaluate: {scenes_per_type: 1, long_horizon: 0}
laptop:
  data: {train_per_type: 100, val_per_type: 4, random_scenes: 1500}
  tokenizer: {max_scenes: 100}
  tokenize: {}
  model: {size: tiny, hidden: 96, mlp: 288, layers: 4}
  train: {steps: 3200, batch_size: 48, lr: 0.003, wsd_warmup: 20}
  evaluate: {scenes_per_type: 3}
gpu:
  data: {train_per_type: 3000, val_per_type: 50, random_scenes: 50000}
  tokenizer: {max_scenes: 1000}
  tokenize: {}
  model: {size: small}
  train:
    {steps: 12000, max_epochs: 10, batch_size: 512, lr: 0.002, schedule: wsd, decay: 0.6,
     wsd_warmup: 200}
  evaluate: {scenes_per_type: 50}
