"""Training speed of the language models."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kilnline.bench.inputs import TEXT_BLOCK, Inputs, laptop_settings
from kilnline.bench.peer import PEER, PeerRows, alternate_with_trainer
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.timing import Burst, alternate, burst, training_burst
from kilnline.engine.precision import has_native_bfloat16
from kilnline.lm.cost import dimensions_of
from kilnline.lm.models import build_model, construct_model, hidden_matrices
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import TokenFile

SMALL = LmSettings(size="small")
_BATCH = 8
_VOCABULARIES = (512, 16_384)


def _ours(
    inputs: Inputs, tokens: Path, shape: LmSettings, optimizer: Any = "adamw"
) -> tuple[Burst, Any]:
    settings = LmTrainSettings(optimizer, batch_size=inputs.rows(_BATCH), compile=True)
    model = build_model(shape, load_tokenizer(tokens), TEXT_BLOCK, seed=0)
    objective = LanguageObjective(model, tokens, settings)
    return training_burst(objective, settings, inputs.device), model


def tokens_per_second(inputs: Inputs) -> Iterator[Row]:
    """Compare like for like with AdamW, and with Muon, whose steps cost more and achieve more."""
    for vocab_size in _VOCABULARIES:
        tokens = inputs.text_tokens(vocab_size)
        ours = {name: _ours(inputs, tokens, SMALL, name)[0] for name in ("adamw", "muon")}
        peer = construct_model(SMALL, load_tokenizer(tokens), TEXT_BLOCK)
        rows = PeerRows(TokenFile(tokens, "train"), apart=False)
        rates = alternate_with_trainer(
            peer, rows, inputs.rows(_BATCH), TEXT_BLOCK, ours, inputs.device
        )
        for name in ours:
            note = f"vocabulary {peer.config.vocab_size:,}"
            if inputs.device.type == "cpu":
                note += f"; matrix products are {_product_share(ours[name]):.0%} of our step"
            yield rate_row(
                f"tokens-{vocab_size}:{name}", "tokens/s", rates[name], rates[PEER], note
            )
        torch.compiler.reset()


def _product_share(steps: Burst) -> float:
    """Return the share of a step that matrix products take, which the peer needs too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        steps()
    times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    products = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
    in_products = sum(time for name, time in times.items() if name.startswith(products))
    return in_products / sum(times.values())


def share_of_peak(inputs: Inputs) -> Iterator[Row]:
    """Set llama and the laptop presets' models beside the speed of one large matrix product."""
    is_cpu = inputs.device.type == "cpu"
    shape = SMALL if is_cpu else LmSettings(size="medium")
    side = 2048 if is_cpu else 8192
    dtype = torch.bfloat16 if has_native_bfloat16(inputs.device) else torch.float32
    matrix = torch.randn(side, side, dtype=dtype, device=inputs.device)
    peak = burst(lambda: matrix @ matrix, 2 * side**3 / 1e9, inputs.device, repeats=10)
    adamw = LmTrainSettings("adamw", batch_size=inputs.rows(_BATCH))
    cases = {str(size): (inputs.text_tokens(size), shape, adamw) for size in _VOCABULARIES}
    text = laptop_settings("text")
    text_tokens = inputs.text_tokens(text.tokenizer.vocab_size, text.tokenize.block_size)
    cases["text"] = (text_tokens, text.model, text.train)
    physics = laptop_settings("physics")
    cases["physics"] = (inputs.scene_tokens(physics.tokenizer.codec), physics.model, physics.train)
    for name, (tokens, model, train) in cases.items():
        block = TokenFile(tokens, "train").block_size
        settings = replace(train, compile=True)
        built = build_model(model, load_tokenizer(tokens), block, seed=0)
        objective = LanguageObjective(built, tokens, settings)
        burst_of_steps = training_burst(objective, settings, inputs.device)
        work = (objective.cost(dtype.itemsize).row_flops / block - _spared(objective, dtype)) / 1e9
        rates = alternate({"ours": burst_of_steps, PEER: peak})
        achieved = [rate * work for rate in rates["ours"]]
        note = f"{model.architecture} of width {model.shape.hidden}, {train.optimizer}"
        yield rate_row(f"peak:{name}", "GFLOP/s", achieved, rates[PEER], note)
        torch.compiler.reset()


def _spared(objective: LanguageObjective, dtype: torch.dtype) -> float:
    """Return the FLOPs a token that a CPU skips: outside attention's band, and if unscored."""
    model = objective.model
    file = objective.train_file
    spared = 0.0
    if model.device.type != "cpu" or model.config.model_type != "llama":
        return spared
    band = objective.batch(0, range(objective.settings.batch_size)).get("band")
    if band is not None and dtype == torch.float32:
        spared += dimensions_of(model.config.to_dict()).mixing_flops(file.block_size - len(band))
    if objective.scores_few:
        weights = (*model.model.layers[-1].mlp.parameters(), model.lm_head.weight)
        unscored = 1 - file.targets / file.rows / file.block_size
        spared += 6 * sum(map(torch.numel, weights)) * unscored
    return spared


def other_architectures(inputs: Inputs) -> Iterator[Row]:
    tokens = inputs.text_tokens(512)
    names: tuple[Any, ...] = ("llama", "moe", "mamba")
    built = {name: _ours(inputs, tokens, LmSettings(name, "small")) for name in names}
    rates = alternate({name: run for name, (run, _) in built.items()})
    active = {name: _active_weights(model) for name, (_, model) in built.items()}
    for name in names[1:]:
        note = f"{active[name]:,} active weights against {active['llama']:,}"
        yield rate_row(name, "tokens/s", rates[name], rates["llama"], note)


def _active_weights(model: Any) -> int:
    config = model.config
    count = 0
    for weight in hidden_matrices(model).values():
        if weight.ndim == 3:  # a stack of experts
            count += weight.numel() * config.num_experts_per_tok // config.num_experts
        else:
            count += weight.numel()
    return count
