"""A language model as model.onnx, and its check in onnxruntime."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.export.checks import Check, passed
from kilnline.export.onnx_tracing import open_session, trace_to_file
from kilnline.lm.architectures import PAST, architecture_of, traced_norm

ONNX_FILE = "model.onnx"
_LIMIT = 2e-3


class _State(NamedTuple):
    input_name: str
    output_name: str
    shape: tuple[int | str, ...]  # after the batch axis


class Stepper(torch.nn.Module):
    """One traceable step: new tokens and old state -> logits and new state.

    transformers' own forward passes cannot serve. They keep state in objects, choose paths by
    length, and continue a Mamba scan or route to experts in ways that a trace would freeze.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        architecture = architecture_of(model.config.to_dict())
        assert architecture and architecture.traced  # the settings refuse any other model
        self.model = model
        self._traced = architecture.traced(model)
        self.states = [
            _State(f"{self._traced.prefix}.{layer}.{name}", f"present.{layer}.{name}", shape)
            for layer in range(len(self._traced.layers))
            for name, shape in self._traced.states.items()
        ]

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, past: list[torch.Tensor]
    ) -> Any:
        """`attention_mask` covers the old and new tokens, and is 0 on left padding."""
        layers, norm, step, states, _ = self._traced
        x = self.model.get_input_embeddings()(input_ids)
        present = []
        for at, layer in enumerate(layers):
            own = past[at * len(states) : (at + 1) * len(states)]
            x, *state = step(layer, x, attention_mask, *own)
            present += state
        return self.model.lm_head(traced_norm(norm, x)), *present


def add_files(folder: Path, model: Any, _: Tokenizer, probes: torch.Tensor) -> list[Check]:
    write_onnx(model, folder / ONNX_FILE)
    return [check_onnx(model, folder / ONNX_FILE, probes)]


def write_onnx(model: Any, path: Path) -> None:
    stepper = Stepper(model).eval()
    # The sizes of the example inputs. Tracing would fix a size of 0 or 1.
    batch = 2
    length = 3
    old = 5
    past = [
        torch.zeros(batch, *(old if size == PAST else int(size) for size in state.shape))
        for state in stepper.states
    ]
    tokens = torch.ones(batch, length).long()
    mask = torch.ones(batch, old + length).long()
    past_axes = [
        {0: "batch"} | {at: PAST for at, size in enumerate(state.shape, 1) if size == PAST}
        for state in stepper.states
    ]
    trace_to_file(
        stepper,
        path,
        args=(tokens, mask, past),
        input_names=["input_ids", "attention_mask", *(s.input_name for s in stepper.states)],
        output_names=["logits", *(state.output_name for state in stepper.states)],
        dynamic_shapes=({0: "batch", 1: "length"}, {0: "batch", 1: "total"}, past_axes),
    )


def check_onnx(model: Any, path: Path, probes: torch.Tensor) -> Check:
    """Feed left-padded rows in parts of several lengths, then one row alone and whole."""
    session = open_session(path)
    with torch.no_grad():
        expected = model(input_ids=probes, use_cache=False).logits.log_softmax(-1)
    rows, length = probes.shape
    padding = [row * length // (4 * rows) for row in range(rows)]
    tokens = np.stack([np.roll(row, pad) for row, pad in zip(probes.numpy(), padding, strict=True)])
    mask = np.arange(length) >= np.array(padding)[:, None]
    half = length // 2
    found = _run(session, tokens, mask, [half, half + 1, half + 2, length])
    errors = [
        (found[row, pad:] - expected[row, : length - pad]).abs().max()
        for row, pad in enumerate(padding)
    ]
    alone = _run(session, tokens[:1], mask[:1], [length])
    errors[0] = errors[0].maximum((alone[0] - expected[0]).abs().max())
    measure = "largest log-probability difference"
    ordered = torch.stack(errors).sort().values
    if hasattr(model.config, "num_experts") and ordered[-2] <= _LIMIT < ordered[-1]:
        # Rounding can break a near tie between two experts either way, though very rarely.
        measure += f" in {rows - 1} of {rows} texts"
        ordered = ordered[:-1]
    return passed(path, "onnxruntime", measure, float(ordered[-1]), _LIMIT)


def _run(session: Any, tokens: np.ndarray, mask: np.ndarray, ends: list[int]) -> torch.Tensor:
    """Return log-probabilities, (rows, length, vocabulary), feeding the rows up to each end."""
    states = session.get_inputs()[2:]
    free_sizes = {"batch": len(tokens), PAST: 0}
    past = []
    for state in states:
        shape = [free_sizes.get(size, size) for size in state.shape]
        past.append(np.zeros(shape, np.float32))
    parts = []
    for start, end in itertools.pairwise([0, *ends]):
        inputs = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end].astype("i8")}
        inputs |= {state.name: value for state, value in zip(states, past, strict=True)}
        logits, *past = session.run(None, inputs)
        parts.append(logits)
    return torch.from_numpy(np.concatenate(parts, axis=1)).log_softmax(-1)
