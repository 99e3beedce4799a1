version: 1
preset: laptop       # smoke (a quick trial), laptop (minutes on a CPU) or gpu
branches: [physics]  # any of physics, text, mae, agent

# A value here beats the preset's (presets/KIND.yaml); `auto` or no key leaves it to the preset.
# `kilnline params` lists every key. Keep each section, even when empty: DVC tracks it.
# For two branches of one kind, add `NAME: {kind: text}`, list NAME, and run `kilnline init .`.
physics:
  source: builtin    # or a path, or hf://AlexWortega/physics-scenarios-packed
  data:
    train_per_type: auto
    skip_corrupt: false
  tokenizer:
    vocab_size: 512
    codec: motion        # motion, frames, kicks, impulses, or your own MODULE:NAME
  tokenize: {}
  model:
    architecture: llama  # llama, conv, mamba, moe or gru
    size: auto           # tiny, small, current or medium
    checkpoint: null     # start from an export, a named run or a Hub model
  train:
    optimizer: muon      # muon, adamw or lion
    lr: auto
    steps: auto
    seed: 0
  evaluate: {}
  export:
    formats: []          # beside the transformers folder: onnx, gguf

text:
  source: builtin    # or a file, a folder, or hf://OWNER/NAME
                     # A mixture: [{path: books, weight: 3}, {path: chats.jsonl, weight: 1}]
  data: {}
  tokenizer:
    vocab_size: auto
  tokenize:
    block_size: auto
  model:
    architecture: llama  # llama, conv, mamba, moe or gru
    size: auto
    checkpoint: null     # start from an export, a named run or a Hub model, with its tokenizer
    lora_rank: 0         # above 0, only a LoRA of the checkpoint is trained (pip install peft)
  train:
    optimizer: muon
    lr: auto
    steps: auto
    seed: 0
  evaluate:
    minimal_pairs: null    # a file with sentence_good and sentence_bad in each row
    multiple_choice: null  # a file with question, choices and answer in each row
  export:
    formats: []

mae:
  source: builtin    # or a train.npz, or a folder of dated GeoTIFFs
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
  source: builtin    # or the URL of an OpenEnv server, or a class of the project: MODULE:NAME
                     # With a reward: a file whose rows have a `prompt`, or hf://OWNER/NAME
  data:
    task: audit      # text: any environment, as a conversation
    reward: null     # MODULE:NAME, where NAME(completion, row) returns a number
  tokenizer: {}
  tokenize: {}
  model:
    chat_model: null   # start from an export, a named run or a Hub model; null: a small new one
  train:
    lr: auto
    seed: 0
  evaluate: {}
  export:
    formats: []

runtime:             # how work is run; changing these reruns nothing
  device: auto       # cuda, mps or cpu
  processes: 1       # more than one trains under torchrun
  nightly_cron: "0 2 * * *"
  nightly_timezone: UTC
