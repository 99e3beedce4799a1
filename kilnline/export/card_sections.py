"""What a language model's card says of its ONNX and GGUF files."""

import shlex

from kilnline.export.checks import Check, checks_table
from kilnline.scoring.tables import markdown_table

_ONNX = """## ONNX

`model.onnx` needs neither torch nor transformers. This decodes greedily:

```python
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.encode_special_tokens = True
session = onnxruntime.InferenceSession("model.onnx")
states = session.get_inputs()[2:]
past = [np.zeros([dict(batch=1, past=0).get(n, n) for n in s.shape], np.float32) for s in states]
ids = new = tokenizer.encode({prompt!r}).ids
for _ in range(30):
    inputs = dict(input_ids=np.array([new]), attention_mask=np.ones((1, len(ids)), np.int64))
    logits, *past = session.run(None, inputs | {{s.name: p for s, p in zip(states, past)}})
    new = [int(logits[0, -1].argmax())]
    ids = ids + new
    if new == [tokenizer.token_to_id("<eos>")]:
        break
print(tokenizer.decode(ids))
```"""

_GGUF = """## GGUF

`model-f16.gguf` and `model-q8_0.gguf` each hold the weights and the tokenizer. With llama.cpp:

```sh
llama-completion --model model-f16.gguf --prompt {prompt} --predict 30 --temp 0
```"""

# llama.cpp undoes these. On one line, a prompt cannot close the code block.
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})

NOT_RUN = "The GGUF files were read back but not run: llama.cpp's llama-server was not found."


def format_sections(formats: tuple[str, ...], prompt: str, checks: list[Check]) -> str:
    sections = []
    if "onnx" in formats:
        sections.append(_ONNX.format(prompt=prompt))
    if "gguf" in formats:
        sections.append(_GGUF.format(prompt=shlex.quote(prompt.translate(_ESCAPES))))
        if all(check.run_in != "llama.cpp" for check in checks):
            sections.append(NOT_RUN)
    table = checks_table(checks)
    return "\n\n".join([*sections, f"## {table.title}", markdown_table(table)]) + "\n"
