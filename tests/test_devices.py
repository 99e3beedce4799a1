"""What a GPU needs of a step, shown without one: on the meta device, and on fake tensors."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kilnline.branches.agent.cost import PROMPT_TOKENS, scored_tokens
from kilnline.branches.agent.policy import Policy
from kilnline.branches.agent.trees import build_tree, shared_pass
from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import SPLITS, Geometry, write_chips
from kilnline.branches.mae.features import chip_features
from kilnline.branches.mae.filling import predicted_gaps
from kilnline.branches.mae.inference.embed import embed_to_file
from kilnline.branches.mae.inference.inputs import Options
from kilnline.branches.mae.settings import MaeTrainSettings
from kilnline.branches.mae.sources.synthetic import landscape
from kilnline.branches.mae.training import MaskedObjective
from kilnline.branches.mae.weights import build_model
from kilnline.engine import devices, precision
from kilnline.engine.cost import GIB, usable_bytes
from kilnline.engine.learner import Learner
from kilnline.engine.objective import Loss, Objective
from kilnline.engine.peak import rated_flops
from kilnline.engine.ranks import Ranks
from kilnline.lm import objective as language
from kilnline.lm.architectures import built_in, moe
from kilnline.lm.cost import decoding_bytes, dimensions_of, planned_dimensions
from kilnline.lm.decoding import Decoder
from kilnline.lm.forward import Pass
from kilnline.lm.hf_engine import OneDeviceArguments
from kilnline.lm.models import checked_config
from kilnline.project import estimates
from kilnline.project.params import load_params
from kilnline.tokens.packed import START, TARGET, Span, write_token_files
from tests.imagery import small_model, write_npz
from tests.project import ROOT, Project
from tests.tiny import (
    ALONE,
    ARCHITECTURES,
    OPTIMIZERS,
    perturbed_model,
    tiny_model,
    tiny_objective,
    write_tiny_tokens,
)

META = Ranks(0, 1, torch.device("meta"))
SMALLEST_CARD = usable_bytes(7.4 * GIB)  # what an 8 GB card has free


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tiny_tokens(tmp_path_factory.mktemp("tokens"))


class Watched(TorchDispatchMode):
    """Follows every tensor that an operation makes: their peak size, and any float64."""

    def __init__(self, *held):
        super().__init__()
        self.sizes, self.now, self.peak, self.doubles = {}, 0, 0, []
        for tensor in held:
            self.add(tensor)

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.drop, key)

    def drop(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.add(tensor)
                self.doubles += [operation] * (tensor.is_meta and tensor.dtype == torch.float64)
        return result


def steps_without_waiting(objective, settings):
    """A meta tensor has no values, so any wait for the device raises, as does a mix of devices."""
    learner = Learner(objective, settings, META)
    with Watched() as watched:
        figures = [learner.step(step) for step in range(2)]
    assert all(value.is_meta for value in figures[1].values())
    assert not watched.doubles


@pytest.mark.parametrize(
    ("architecture", "optimizer"),
    [*((one, "muon") for one in ARCHITECTURES), *(("moe", one) for one in OPTIMIZERS[::2])],
)
def test_a_language_model_steps_without_the_host_waiting(tokens, architecture, optimizer):
    model = tiny_model(architecture, layers=1)
    steps_without_waiting(*tiny_objective(tokens, model, optimizer=optimizer, ema=0.9))


def test_loss_scaling_and_a_chunked_loss_need_no_wait(tokens, monkeypatch):
    monkeypatch.setattr("kilnline.engine.learner.autocast", lambda *_: torch.enable_grad())
    monkeypatch.setattr("kilnline.lm.loss.LOGITS_AT_ONCE", 10_000)
    changes = {"precision": "float16", "accumulation": 2, "activation_checkpointing": True}
    steps_without_waiting(*tiny_objective(tokens, **changes))


def test_a_wait_and_a_float64_are_noticed(tokens):
    objective, settings = tiny_objective(tokens)
    objective.register_forward_hook(lambda _, __, loss: Loss(loss.total.double(), loss.terms))
    with pytest.raises(AssertionError):
        steps_without_waiting(objective, settings)
    objective.register_forward_hook(lambda _, __, loss: print(loss.total.item()))
    with pytest.raises(RuntimeError, match="meta"):
        steps_without_waiting(objective, settings)


def masked_objective(model, settings, folder):
    frames, size = model.config.num_frames, model.config.img_size[0]
    chips = [(split, landscape(0, 0, frames, size)) for split in SPLITS]
    write_chips(folder, chips, Geometry(6, frames, size, size), np.dtype(np.float16))
    return MaskedObjective(model, folder, settings)


@pytest.mark.parametrize(("refiner", "loss"), [(0, "squared"), (8, "root")])
def test_a_masked_autoencoder_steps_without_the_host_waiting(tmp_path, refiner, loss):
    settings = MaeTrainSettings(batch_size=4, jitter=0.1, loss=loss, compile=False)
    objective = masked_objective(small_model(refiner=refiner), settings, tmp_path)
    steps_without_waiting(objective, settings)


class Answering(Watched):
    """What is copied back from the meta device is all ones."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._to_copy.default and options.get("device") == ALONE.device:
            return torch.ones(arguments[0].shape, dtype=options.get("dtype", arguments[0].dtype))
        return super().__torch_dispatch__(operation, types, arguments, options)


@pytest.mark.parametrize("refiner", [0, 8])
def test_using_a_masked_autoencoder_puts_no_float64_on_the_device(tmp_path, refiner):
    """Apple's GPUs have no such type."""
    model, chip = small_model(refiner=refiner).to("meta"), landscape(0, 0, 3, 12)
    chip = chip._replace(pixels=chip.pixels.astype(np.float32))
    chip.usable[0, :3] = False
    write_npz(tmp_path / "a.npz", pixels=np.full((10, 6, 2, 8, 8), 900.0))
    bands = Bands(*[[1000.0] * 6] * 3)
    with Answering() as watched:
        embed_to_file(model, bands, [tmp_path / "a.npz"], tmp_path / "out.npz", Options())
        masked_objective(model, MaeTrainSettings(), tmp_path).validate()
        assert chip_features(model, chip).shape == (32, 3, 3)
        assert predicted_gaps(model, chip)[1][:3].all()
        assert not watched.doubles
        torch.zeros(1, dtype=torch.float64).to("meta")
    assert watched.doubles


class ScoredActions(Objective):
    """All of a REINFORCE step that is on the device. Its environment lives on the host."""

    rows_per_epoch = tokens_per_row = 1

    def __init__(self, model, prompt, nodes):
        super().__init__()
        self.policy = Policy.__new__(Policy)
        torch.nn.Module.__init__(self.policy)
        vars(self.policy).update(
            constrained=True, max_action_tokens=0, _pass=shared_pass, _window=np.inf
        )
        self.model = self.policy.model = model
        self.prompt = (1,) * prompt
        self.tree = build_tree([(first,) * (nodes // 2) for first in (2, 3)])

    def batch(self, step, rows):
        return {"rows": torch.empty(len(rows))}

    def forward(self, batch):
        rows = len(batch["rows"])
        scores = self.policy.score([self.prompt] * rows, [self.tree] * rows)
        return Loss(scores.log_probs.sum() + scores.format_loss.sum(), batch["rows"].sum())

    def validate(self):
        raise NotImplementedError


def test_a_policy_scores_and_learns_without_the_host_waiting(tokens):
    steps_without_waiting(ScoredActions(tiny_model(), 5, 6), tiny_objective(tokens)[1])


@pytest.mark.parametrize("way", ["grouped", "in_tiles"])
@pytest.mark.parametrize("counts", [(5, 0, 60, 7), (0, 0, 0, 72), (18, 18, 18, 18), (1, 0, 0, 0)])
def test_a_gpus_ways_through_the_experts_give_the_same_gradients(way, counts):
    experts = perturbed_model("moe").model.layers[0].mlp.experts
    counts = torch.tensor(counts)
    x, ends = torch.randn(int(counts.sum()), 32, requires_grad=True), counts.cumsum(0)
    more = [torch.arange(4).repeat_interleave(counts)] * (way == "in_tiles")
    found, expected = getattr(moe, way)(experts, x, ends, *more), moe.one_by_one(experts, x, ends)
    gradients = [
        torch.autograd.grad(one.square().sum(), [x, *experts.parameters()])
        for one in (found, expected)
    ]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gpus_paths_give_a_cpus_result(tokens, architecture, monkeypatch):
    monkeypatch.setattr("kilnline.lm.loss.LOGITS_AT_ONCE", 10_000)
    figures = []
    for host in ("cpu", "no device"):
        monkeypatch.setattr(devices, "HOST", host)
        objective, settings = tiny_objective(
            tokens, perturbed_model(architecture), optimizer="adamw", lr=1e-3
        )
        assert objective.forward_pass is Pass.FUSED
        learner = Learner(objective, settings, ALONE)
        figures.append([learner.step(step) for step in range(2)])
    torch.testing.assert_close(*figures, rtol=1e-4, atol=0)


@pytest.fixture
def fake(monkeypatch):
    """Fake CPU tensors, which have autocast and fused attention, led along a GPU's paths."""
    monkeypatch.setattr(devices, "HOST", "no device")
    monkeypatch.setattr(language, "choose_pass", lambda *_, **__: Pass.FUSED)
    return FakeTensorMode(allow_non_fake_inputs=True)


def branch_of(name, branch, *overrides):
    params = load_params(ROOT, [f"preset={name}", f"branches=[{branch}]", *overrides])
    return params.branches[branch]


def preset(name, branch, *overrides):
    return branch_of(name, branch, *overrides).settings


def expected_cost(branch, settings, size):
    return estimates.expected_cost(replace(branch_of("smoke", branch), settings=settings), size)


def fake_model(fake, kind, config):
    with torch.device("meta"):
        model = kind(config)
    with fake:
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, old in table.items():
                    if old is not None:
                        new = torch.empty(old.shape)
                        table[name] = torch.nn.Parameter(new) if old.requires_grad else new
    return model


def assert_within_estimate(fake, objective, settings, cost, size):
    """On the smallest card, where an estimate that is far too high would cost speed too."""
    train = replace(settings, compile=False, precision="bfloat16" if size == 2 else "float32")
    pieces = cost.accumulation(train, SMALLEST_CARD)
    estimate = cost.step_bytes(train, pieces)
    rows = -(-train.batch_size // pieces)
    batch = objective.batch(0, range(rows))
    objective.to = lambda _: objective  # fake weights cannot be moved
    with fake, Watched(*objective.parameters()) as watched:
        learner = Learner(objective, replace(train, batch_size=rows, accumulation=1), ALONE)
        # The second piece of a later step meets the gradients and the optimiser's state.
        learner._feeder.batches = lambda step, _: [dict(batch) for _ in range(step + 1)]
        for step in range(2):
            learner.step(step)
    assert estimate / 3 < watched.peak < estimate < SMALLEST_CARD


def shaped_model(fake, settings, block):
    config = checked_config(settings.model, block, "", vocab_size=settings.tokenizer.vocab_size)
    return fake_model(fake, built_in(settings.model.architecture).model_class, config)


def language_objective(fake, settings, folder):
    block, vocab_size = settings.tokenize.block_size, settings.tokenizer.vocab_size
    # Documents of two tokens, as a recurrence is followed token by token.
    flags = np.tile([START, TARGET], 2048 * block)
    spans = {split: [Span(np.ones_like(flags), flags)] for split in ("train", "val")}
    write_token_files(folder, spans, block, vocab_size, 0)
    return language.LanguageObjective(shaped_model(fake, settings, block), folder, settings.train)


# Depth only repeats a layer, so most cases have few and stay quick.
@pytest.mark.parametrize(
    ("name", "branch", "size", "changes"),
    [
        *((name, branch, 4, ()) for name in ("smoke", "laptop") for branch in ("physics", "text")),
        *(("gpu", branch, 2, ()) for branch in ("physics", "text")),
        ("gpu", "text", 4, ("model.layers=2", "train.optimizer=adamw", "train.ema=0.9")),
        ("gpu", "text", 2, ("model.layers=3", "train.activation_checkpointing=true")),
        *(
            ("gpu", branch, 2, ("model.layers=2", f"model.architecture={architecture}"))
            for branch, architecture in (("text", "moe"), ("text", "mamba"), ("physics", "mamba"))
        ),
    ],
)
@pytest.mark.slow
def test_a_language_presets_peak_memory_is_within_its_estimate(
    fake, tmp_path, name, branch, size, changes
):
    settings = preset(name, branch, *(f"{branch}.{one}" for one in changes))
    objective = language_objective(fake, settings, tmp_path)
    expected, cost = expected_cost(branch, settings, size), objective.cost(size)
    assert vars(expected) == pytest.approx(vars(cost), rel=0.02)
    assert_within_estimate(fake, objective, settings.train, cost, size)


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("smoke", 4, ()),
        ("laptop", 4, ()),
        ("gpu", 2, ()),
        ("gpu", 2, ("model.depth=2", "model.decoder_depth=2", "model.refiner=24")),
        ("gpu", 4, ("model.depth=3", "train.activation_checkpointing=true")),
    ],
)
@pytest.mark.slow
def test_a_mae_presets_peak_memory_is_within_its_estimate(fake, tmp_path, name, size, changes):
    settings = preset(name, "mae", *(f"mae.{one}" for one in changes))
    geometry = Geometry(6, settings.data.frames, settings.data.image_size, 0)
    model = fake_model(fake, lambda shape: build_model(shape, geometry, 0), settings.model)
    objective = masked_objective(model, settings.train, tmp_path)
    expected, cost = expected_cost("mae", settings, size), objective.cost(size)
    assert vars(expected) == pytest.approx(vars(cost), rel=0.02)
    assert_within_estimate(fake, objective, settings.train, cost, size)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("branch", ["physics", "text"])
def test_the_gpu_preset_fits_the_smallest_card_with_any_architecture(branch, architecture):
    settings = preset("gpu", branch, f"{branch}.model.architecture={architecture}")
    cost = expected_cost(branch, settings, 2)
    room = SMALLEST_CARD
    if (branch, architecture) == ("text", "moe"):  # whose 393 million weights need a 10 GB card
        room = usable_bytes(9.4 * GIB)
    pieces = cost.accumulation(settings.train, room)
    assert cost.step_bytes(settings.train, pieces) < room
    assert cost.accumulation(settings.train, usable_bytes(79 * GIB)) <= max(1, pieces / 8)


@pytest.mark.parametrize("name", ["laptop", "gpu"])
@pytest.mark.slow
def test_an_agent_presets_peak_memory_is_within_its_estimate(fake, monkeypatch, name):
    settings, is_chat = preset(name, "agent"), name == "gpu"
    if is_chat:  # Qwen2.5-0.5B's shape
        config = transformers.Qwen2Config(
            vocab_size=151_936,
            hidden_size=896,
            intermediate_size=4864,
            num_hidden_layers=24,
            num_attention_heads=14,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
        monkeypatch.setattr(
            "kilnline.branches.language.stored_dimensions", lambda *_: dimensions_of(vars(config))
        )
        model = fake_model(fake, transformers.Qwen2ForCausalLM, config)
        for weight_name, weight in model.named_parameters():  # about what LoRA trains and keeps
            weight.requires_grad_("k_proj" in weight_name or "v_proj" in weight_name)
        model.lm_head.weight = model.model.embed_tokens.weight
    else:
        small = SimpleNamespace(model=settings.model.small_policy(), tokenizer=settings.tokenizer)
        model = shaped_model(fake, small, 2048)
    lengths = PROMPT_TOKENS["chat" if is_chat else "small"], scored_tokens(settings.train)
    cost = expected_cost("agent", settings, size := 2 if is_chat else 4)
    assert_within_estimate(fake, ScoredActions(model, *lengths), settings.train, cost, size)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_decodings_peak_memory_is_within_its_estimate(fake, architecture):
    changes = (f"physics.model.architecture={architecture}", "physics.model.layers=3")
    settings = preset("gpu", "physics", *changes)
    each = decoding_bytes(planned_dimensions(settings.model, 512), 64)
    model, rows = shaped_model(fake, settings, 64).eval(), int(SMALLEST_CARD // each)
    with fake, Watched() as watched:
        decoder = Decoder(model, torch.ones(rows, 58, dtype=torch.long))
        decoder.keep(torch.arange(rows))
        decoder.advance(torch.ones(rows, dtype=torch.long))
    assert SMALLEST_CARD / 10 < watched.peak < SMALLEST_CARD


@pytest.mark.parametrize(
    ("capability", "expected"), [(9, torch.bfloat16), (7, torch.float16), (6, torch.float32)]
)
def test_each_card_gets_the_fastest_precision_that_it_has(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    assert precision.compute_type(None, torch.device("cuda")) == expected


@pytest.fixture
def card(monkeypatch):
    """A pretended H100. torch's switches are real in a build without CUDA, and are put back."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    yield devices.pick_device()
    torch.backends.fp32_precision = "none"
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(True)


def tf32_switches():
    """What the kernels go by, and the old flags, which raise where they disagree with that."""
    backends = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    new = {part.fp32_precision == "tf32" for part in parts}
    old = {backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32}
    return new | old | {torch.get_float32_matmul_precision() == "high"}


def test_a_card_has_no_cudnn_attention_and_tf32_for_steps_only(card):
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.mem_efficient_sdp_enabled()
    assert tf32_switches() == {False}
    with precision.tensor_cores(card):
        assert tf32_switches() == {True}
    assert tf32_switches() == {False}


def test_tf32_can_be_switched_after_a_compiled_trainer_has_set_it(card):
    torch.backends.cuda.matmul.fp32_precision = "none"  # as in a new process
    transformers.utils.enable_tf32(True)
    for is_allowed in (True, False):
        with precision.tensor_cores(card, is_allowed=is_allowed):
            assert tf32_switches() == {is_allowed}
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_what_a_compiled_trainer_sets_reaches_no_score(card):
    with precision.tensor_cores(card):
        transformers.utils.enable_tf32(True)
        with precision.tensor_cores(card, is_allowed=False):
            assert tf32_switches() == {False}
        assert tf32_switches() == {True}
    assert tf32_switches() == {False}


@pytest.mark.parametrize(("capability", "is_grouped"), [(9, True), (10, False), (12, False)])
def test_blackwell_gets_no_grouped_products(card, monkeypatch, capability, is_grouped):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    model = tiny_model("moe", layers=1)
    rows = SimpleNamespace(is_cuda=True, device=card, dtype=torch.bfloat16)
    assert moe._has_grouped_products(model.model.layers[0].mlp.experts, rows) == is_grouped
    stored = model.config.to_dict()
    for trained in (model, tiny_model("gru", layers=1), torch.nn.Linear(1, 1)):
        devices.avoid_faulty_experts(trained, card)
    assert (model.config._experts_implementation != "eager") == is_grouped
    assert model.config.to_dict() == stored


def test_a_mac_uses_its_gpu_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.pick_device().type == "cpu"
    assert devices.pick_device("mps").type == "mps"


def test_a_cards_rated_peak_goes_by_its_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA L40"]
    names.append("NVIDIA A100-SXM4-40GB MIG 1g.5gb")
    assert [*map(rated_flops, names)] == [989e12, 756e12, 312e12, None, None]


def test_a_lone_trainer_uses_one_of_eight_gpus(tmp_path):
    for kind, rows in ((transformers.TrainingArguments, 384), (OneDeviceArguments, 48)):
        arguments = kind(tmp_path, per_device_train_batch_size=48, use_cpu=True)
        arguments._n_gpu = 8
        assert arguments.train_batch_size == rows


@pytest.mark.skipif(devices.pick_device().type != "cpu", reason="this machine has a GPU")
def test_the_gpu_preset_is_refused_without_a_gpu(tmp_path, monkeypatch, capsys):
    from kilnline.cli.main import main

    project = Project(tmp_path, "preset=gpu", "branches=[text, mae]")
    monkeypatch.chdir(tmp_path)
    assert main(["check"]) == 1
    assert "no usable GPU. " + devices.why_no_cuda() in capsys.readouterr().err
    with pytest.raises(Exception, match="no usable GPU"):
        project.run_here("text", "train")
    assert (
        main(["check", "--set", "runtime.device=cpu", "--set", "runtime.memory_gigabytes=8"]) == 0
    )
    said = capsys.readouterr().out
    assert "text: about 138 million weights; up to" in said and "910 PFLOP" in said


def test_an_old_driver_is_named_as_the_cause(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found 11040). Please")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides every GPU" in devices.why_no_cuda()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "too old (found 11040). This torch needs" in devices.why_no_cuda()
