smoke:
  data: {held_out_cases: 150, warm_cases: 1000}
  tokenizer: {}
  tokenize: {}
  model: {}
  train:
    {steps: 220, batch_size: 32, lr: 0.004, schedule: wsd, decay: 0.5, entropy: 0.5,
     warm_steps: 150, precision: float32, validations: 4, validation_cases: 60}
  evaluate: {unconstrained_cases: 30}
  with_chat_model:  # these apply on top when model.chat_model is set
    train: {steps: 10, batch_size: 4, samples: 8, optimizer: adamw, validations: 1}
laptop:
  data: {}
  tokenizer: {}
  tokenize: {}
  model: {}
  train:
    {steps: 800, batch_size: 48, lr: 0.004, schedule: wsd, decay: 0.5, entropy: 0.7, warm_steps: 0}
  evaluate: {}
  with_chat_model:
    data: {held_out_cases: 300}
    train:
      {steps: 40, batch_size: 4, samples: 8, optimizer: adamw, validations: 2, validation_cases: 64}
gpu:  # needs pip install peft
  data: {level: varied, warm_cases: 1000}
  tokenizer: {}
  tokenize: {}
  model: {chat_model: Qwen/Qwen2.5-0.5B-Instruct, lora_rank: 16}
  train:
    {steps: 2000, batch_size: 64, accumulation: 2, optimizer: adamw, lr: 0.0001, entropy: 0.7,
     kl: 0.01}
  evaluate: {}
