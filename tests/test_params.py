import shutil

import pytest
from dvc.utils.serialize import parse_yaml as parse_as_dvc

from kilnline.cli.main import main
from kilnline.config.layers import is_chosen
from kilnline.config.runtime import Runtime
from kilnline.config.schema import all_fields, value_at
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import parse_yaml, read_yaml
from kilnline.project.checks import check_project
from kilnline.project.kinds import KINDS, load_kind
from kilnline.project.params import load_params
from tests.project import ROOT


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / "presets", tmp_path / "presets")
    shutil.copy(ROOT / "params.yaml", tmp_path)
    return tmp_path


@pytest.mark.parametrize("preset", ["smoke", "laptop", "gpu"])
def test_every_preset_is_valid(preset):
    params = check_project(ROOT, [f"preset={preset}", f"branches=[{','.join(KINDS)}]"])
    assert list(params.branches) == list(KINDS)


@pytest.mark.parametrize(
    ("kind", "shared"),
    [
        ("text", ("lr", "weight_decay", "max_timescale", "schedule", "decay", "max_epochs")),
        ("mae", ("loss", "jitter", "weight_decay")),
        ("physics", ("weight_decay",)),
    ],
)
def test_a_gpu_preset_follows_the_laptops_rules_and_can_be_extended(kind, shared):
    def train(preset):
        params = load_params(ROOT, [f"preset={preset}", f"branches=[{kind}]"])
        return params.branches[kind].settings.train

    gpu = train("gpu")
    laptop = train("laptop")
    assert [getattr(gpu, key) for key in shared] == [getattr(laptop, key) for key in shared]
    assert gpu.schedule == "wsd" and gpu.has_fixed_warmup and gpu.max_epochs


def test_a_misspelt_option_of_the_small_policy_is_refused():
    with pytest.raises(KilnlineError, match=r"agent.model.options.head_dims: .* head_dim\?"):
        check_project(ROOT, ["branches=[agent]", "agent.model.options={head_dims: 8}"])


def test_a_value_beats_the_preset_unless_it_is_auto():
    def steps(*overrides):
        return load_params(ROOT, overrides).branches["physics"].settings.train.steps

    assert steps("preset=smoke") == steps("preset=smoke", "physics.train.steps=auto") < steps()
    assert steps("physics.train.steps=1e1") == 10


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("physics.train.lrr=0.1", "physics.train.lrr: unknown key. Did you mean physics.train.lr"),
        ("text.lr=0.1", r"text.lr: unknown key. Did you mean text.train.lr\?"),
        ("train.lr=0.1", r"train: unknown key. Did you mean physics.train.lr\?"),
        ("physics.model.learning_rate=0.1", r"Did you mean physics.train.lr\?"),
        ("physics.trian.lr=0.1", r"Did you mean physics.train\?"),
        ("physics.train.layer=2", r"Did you mean physics.model.layers\?"),
        ("physics.train.device=cpu", r"Did you mean runtime.device\?"),
        ("physics.train.colour=red", "Remove it. Known keys: optimizer"),
        ("physics.train.lrr=auto", "physics.train.lrr: unknown key"),
        ("physic.source=builtin", "physic: unknown key. Did you mean physics"),
        ("text.train.lrr=0.1", "text.train.lrr: unknown key"),
        ("physics.train.lr=fast", "physics.train.lr: found 'fast'. Set it to a number"),
        ("physics.train.lr=.nan", "physics.train.lr: found nan"),
        ("physics.train.steps=2.5", "physics.train.steps: found 2.5. Set it to a whole number"),
        ("physics.train.steps=1e30", "physics.train.steps: found 1e.30. Set it to a whole"),
        ("physics.train.steps='7'", "physics.train.steps: found '7'"),
        ("branches=[phisics]", "branches: found 'phisics'. Set it to one of physics, text"),
        ("mine.kind=txt", "mine.kind: found 'txt'. Set it to one of physics, text"),
        ("text.kind=mae", "text.kind: found 'mae'. Set it to one of text"),
        ("a/b.kind=text", "'a/b' cannot name a branch"),
        ("physics.train.steps=true", "physics.train.steps: found True. Set it to a whole number"),
        ("physics.train.beta2=1", "physics.train.beta2: 1.0 is out of range.*below 1"),
        ("physics.train.optimizer=sgd", "one of muon, adamw, lion"),
        ("physics.data.skip_corrupt=no", "physics.data.skip_corrupt: found 'no'.*true or false"),
        ("physics.model.heads=5", "physics.model.hidden: .* multiple of 10"),
        ("physics.tokenizer={codec: kicks, neighbours: 9}", "tokenize.block_size: .* 122 or more"),
        ("physics.tokenizer={codec: kicks, passes: 3}", "passes: kicks does not use it"),
        ("physics.model.architecture=gpt", "one of llama, mamba, moe, gru, conv, or MODULE:NAME"),
        ("physics.evaluate.metrics=[mine]", "physics.evaluate.metrics: found 'mine'"),
        ("physics.model.options={a: .nan}", "physics.model.options.a: found nan"),
        ("physics.model.options.hiden_act=relu", "physics.model.options.hiden_act: unknown key"),
        ('physics.source="\\ud800"', "physics.source: .* holds half of a character"),
        ("physics.source=.", "physics.source: '.' overlaps data/physics/dataset"),
        ("physics.source=no/such/folder", "physics.source: 'no/such/folder' does not exist"),
        ("physics.source=hf://alone", "physics.source: .*hf://OWNER/NAME"),
        ("physics.train=3", "physics.train: expected keys and values"),
        ("preset=Laptop", "preset: found 'Laptop'. Set it to one of smoke, laptop, gpu"),
        ("branches=physics", "branches: found 'physics'. Set it to a list"),
        ("runtime.nodes=2", "runtime.rendezvous"),
        ("runtime.processes=999", "physics.train.batch_size"),
        ("version=2", "Upgrade kilnline"),
        ("preset", "write KEY=VALUE"),
    ],
)
def test_a_bad_value_names_the_key_and_the_fix(override, message):
    with pytest.raises(KilnlineError, match=message):
        check_project(ROOT, [override])


@pytest.mark.parametrize(
    "text",
    [
        *("1e-3", "1E3", "-1.5e+2", ".5", "5.", ".inf", "010", "0o10", "0x1F", "0b11", "1_000"),
        *("+7", "no", "on", "y", "True", "NULL", "~", "1:30", "1e", "e1"),
    ],
)
def test_values_are_read_as_dvc_reads_them(text):
    ours, theirs = parse_yaml(f"a: {text}", "")["a"], parse_as_dvc(f"a: {text}", "")["a"]
    assert (ours, type(ours)) == (theirs, type(theirs))


def test_a_repeated_key_is_refused_with_its_line():
    with pytest.raises(KilnlineError, match="here, line 3: the key 'a' appears twice"):
        parse_yaml("a: 1\nb: 2\na: 3", "here")
    with pytest.raises(KilnlineError, match="here, line 2: the key 'd' appears twice"):
        parse_yaml("a: &shared {b: 1}\nc: {<<: *shared, d: 2, d: 3}", "here")


def test_a_name_that_looks_like_a_date_stays_text():
    assert parse_yaml("[2030-01-31, =]", "") == ["2030-01-31", "="]


def test_params_as_windows_saves_them(root):
    path, expected = root / "params.yaml", load_params(root)
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_params(root) == expected
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(KilnlineError, match="Save it as UTF-8"):
        load_params(root)


def test_the_package_shows_its_reference(capsys):
    assert main(["params"]) == 0
    assert capsys.readouterr().out.startswith((ROOT / "docs/params.md").read_text())
    assert main(["params", "text.train.keep"]) == 0
    assert capsys.readouterr().out.startswith("text.train.keep (default: last)\n    best: the")
    assert main(["params", "colourless"]) == 1


def text_branch(*overrides):
    return check_project(ROOT, ["branches=[text]", *overrides]).branches["text"]


def test_an_override_of_a_section_keeps_its_other_keys():
    overrides = ["physics.tokenizer.codec=kicks", "physics.tokenizer={vocab_size: 1024}"]
    tokenizer = load_params(ROOT, overrides).branches["physics"].settings.tokenizer
    assert (tokenizer.codec, tokenizer.vocab_size) == ("kicks", 1024)
    overrides += ["physics={tokenizer: {codec: auto}, train: {steps: 7}}"]
    settings = load_params(ROOT, overrides).branches["physics"].settings
    assert (settings.tokenizer.codec, settings.tokenizer.vocab_size) == ("motion", 1024)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("text.export.formats=[onnx]", "onnx cannot hold a conv model"),
        ("text.export.formats=[gguf]", "gguf cannot hold a conv model"),
        ("text.model.heads=2", "a conv model has no attention heads"),
    ],
)
def test_no_key_changes_the_architecture(override, message):
    assert text_branch(override).settings.model.architecture == "llama"
    with pytest.raises(KilnlineError, match=message):
        text_branch(override, "text.model.architecture=conv")


@pytest.mark.parametrize("preset", ["smoke", "laptop", "gpu"])
def test_every_text_preset_trains_the_same_stock_class(preset):
    overrides = [f"preset={preset}", "branches=[text]", "text.model.architecture=auto"]
    model = load_params(ROOT, overrides).branches["text"].settings.model
    assert (model.architecture, model.init, model.options) == ("llama", "bigram", {})


@pytest.mark.parametrize("preset", ["smoke", "laptop", "gpu"])
@pytest.mark.parametrize(
    ("kind", "size"), [("physics", "small"), ("text", "small"), ("mae", "tiny")]
)
def test_a_preset_never_overrules_size_or_steps(preset, kind, size):
    overrides = [f"{kind}.model.size={size}", f"{kind}.train.steps=7", "mae.data.image_size=32"]
    params = load_params(ROOT, [f"preset={preset}", f"branches=[{kind}]", *overrides])
    model, train = params.branches[kind].settings.model, params.branches[kind].settings.train
    assert model.shape == type(model)(size=size).shape
    assert (train.steps, train.epochs, train.tokens, train.max_epochs) == (7, None, None, None)


def test_what_gives_way_is_said_and_every_layer_is_shown(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    changes = ["branches=[text]", "preset=gpu", "text.model.checkpoint=distilbert/distilgpt2"]
    tuned = ["branches=[physics]", "preset=gpu", "physics.model.checkpoint=earlier"]
    physics = load_params(ROOT, tuned).branches["physics"]
    assert physics.settings.train.lr is None
    assert physics.left_out_notes() == [
        "physics.model.checkpoint is set, so preset gpu gives no train.lr."
    ]
    options = [f"--set={change}" for change in (*changes, "preset=laptop", "text.train.decay=0.5")]
    assert main(["params", "text.train.", *options]) == 0
    shown = capsys.readouterr().out
    assert "    preset laptop: 6000\n    with_checkpoint: 600\n" in shown
    assert "    preset laptop: 0.6\n    params.yaml: 0.5\n" in shown
    assert main(["params", *options]) == 0
    assert "- with_checkpoint: train.steps=600" in capsys.readouterr().out


def test_a_new_project_spells_out_only_the_defaults():
    written = read_yaml(ROOT / "params.yaml")
    sections = {name: load_kind(name).settings for name in KINDS} | {"runtime": Runtime}
    compared = {
        key: (value_at(written, key), field.default)
        for name, section in sections.items()
        for key, field in all_fields(section, name)
        if field.metadata and is_chosen(written, key)
    }
    assert "physics.tokenizer.codec" in compared
    assert {key for key, (value, default) in compared.items() if value != default} == set()


def test_the_user_section_is_passed_by():
    assert load_params(ROOT, ["user.anything={at: [all]}"]).raw["user"]["anything"] == {
        "at": ["all"]
    }
