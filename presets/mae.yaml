smoke:
  data: {image_size: 16, chip_windows: 2, places: 100}
  tokenizer: {}
  tokenize: {}
  model: {size: reduced, width: 64, depth: 2, decoder_width: 64, decoder_depth: 1}
  train: {steps: 400, batch_size: 32, lr: 0.01, validations: 2, compile: false}
  evaluate: {masks: 1, pictures: 2, cloud_dates: 16}
laptop:
  data: {image_size: 16, chip_windows: 2, places: 800}
  tokenizer: {}
  tokenize: {}
  model: {size: reduced, refiner: 24}
  # Compiling costs more than it saves. Jitter and decay keep a small archive from being memorised.
  train:
    {steps: 3600, batch_size: 16, lr: 0.003, loss: root, weight_decay: 0.1, jitter: 0.2, compile: false}
  evaluate: {}
gpu:
  data: {image_size: 96, places: 4000}
  tokenizer: {}
  tokenize: {}
  model: {size: 100M}
  train:
    {steps: 15000, max_epochs: 100, batch_size: 256, lr: 0.001, schedule: wsd, decay: 0.6,
     wsd_warmup: 200, loss: root, weight_decay: 0.1, jitter: 0.2}
  evaluate: {}
