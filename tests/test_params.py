import shutil

import pytest
from dvc.utils.serialize import parse_yaml as parse_as_dvc

from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import parse_yaml
from kilnline.project.link import check_project
from kilnline.project.params import BRANCHES, load_params
from tests.project import ROOT


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / "presets", tmp_path / "presets")
    shutil.copy(ROOT / "params.yaml", tmp_path)
    return tmp_path


@pytest.mark.parametrize("preset", ["smoke", "laptop", "gpu"])
def test_every_preset_is_valid(preset):
    params = check_project(ROOT, [f"preset={preset}", f"branches=[{','.join(BRANCHES)}]"])
    assert tuple(params.branches) == BRANCHES


def test_a_misspelt_option_of_the_small_policy_is_refused():
    with pytest.raises(KilnlineError, match=r"agent.model.options.head_dims: .* head_dim\?"):
        check_project(ROOT, ["branches=[agent]", "agent.model.options={head_dims: 8}"])


def test_a_value_beats_the_preset_unless_it_is_auto():
    def steps(*overrides):
        return load_params(ROOT, overrides).branches["physics"].train.steps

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
    assert capsys.readouterr().out == (ROOT / "docs/params.md").read_text()
    assert main(["params", "text.train.keep"]) == 0
    assert capsys.readouterr().out.startswith("text.train.keep (default: last)\n    best: the")
    assert main(["params", "colourless"]) == 1
