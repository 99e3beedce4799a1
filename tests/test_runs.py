"""`kilnline run` and `kilnline sweep`, on stages that cost nothing."""

import json
import random
import shutil
import signal
import sys

import psutil
import pytest
import yaml
from dvc.utils.serialize import YAMLFileCorruptedError, load_yaml

from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash, list_files
from kilnline.core.yaml_files import parse_yaml
from kilnline.runs.records import list_records
from kilnline.runs.repository import open_repository
from kilnline.runs.sweep import expand
from tests.pipelines import TOY_STAGES, Background, ToyProject, is_gone
from tests.project import Project, wait_for

pytestmark = pytest.mark.slow

KILNLINE = (sys.executable, "-m", "kilnline")


@pytest.fixture
def toy(tmp_path, monkeypatch):
    project = ToyProject(tmp_path / "a projéct")
    monkeypatch.chdir(project.root)
    yield project
    project.release()


def ran(toy, *arguments):
    toy.forget()
    assert main(["run", *arguments]) == 0
    return toy.started()


def own_files(toy):
    files = [file for file in list_files(toy.root) if toy.control not in file.parents]
    return {file: content_hash(file) for file in files}


def test_work_is_shared_with_dvc_repro_both_ways(toy):
    assert ran(toy, "--target", "left") == ["fetch", "left"]
    assert sorted(toy.repro()) == ["join", "right", "side"]
    assert ran(toy) == []
    assert ran(toy, "--force", "--target", "side") == ["fetch", "side"]
    assert "up to date" in toy.run("dvc", "status").stdout


def test_overrides_leave_the_workspace_alone_share_the_cache_and_survive_gc(toy, capsys):
    ran(toy)
    before = own_files(toy)
    assert ran(toy, "--set", "text.train.seed=7", "--name", "seven") == ["join", "left"]
    assert own_files(toy) == before
    assert not list((toy.root / ".kilnline/snapshots").iterdir())
    assert ran(toy, "--set", "text.train.seed=7") == []

    toy.set("text.train.seed=7")
    assert toy.repro() == []
    toy.set("text.train.seed=0")
    assert ran(toy) == []
    assert "Removed 2 objects" in toy.run("dvc", "gc", "-w", "-f").stdout
    assert (toy.root / ".kilnline/runs/seven/out/join").read_text() == "j 7 200 r 200 s 200"

    capsys.readouterr()
    assert main(["run", "--name", "seven"]) == 1
    assert "a run named seven exists" in capsys.readouterr().err
    assert main(["runs"]) == 0
    assert "text.train.seed=7" in capsys.readouterr().out


def test_bad_requests_fail_before_any_stage(toy, capsys):
    for arguments, advice in [
        (["run", "--set", "text.train.lr=-1"], "text.train.lr"),
        (["run", "--set", "text.train.sed=1"], "Did you mean text.train.seed?"),
        (["run", "--set", "physics.train.lr=1"], "physics is switched off"),
        (["run", "--set", "nonsense"], "KEY=VALUE"),
        (["run", "--target", "trian"], "no stage 'trian'"),
        (["run", "--name", "../outside"], "cannot name a run"),
        (["run", "--name", "workspace"], "cannot name a run"),
        (["sweep", "text.train.seed=1,two"], "text.train.seed"),
        (["sweep", "text.train.seed"], "KEY=VALUE,VALUE"),
        (["sweep", "text.train.seed=1", "text.train.seed=2"], "twice"),
        (["sweep", "text.train.seed=1,2", "--target", "trian"], "no stage 'trian'"),
        (["run", "--seeds", "0"], "Give 1 to 200"),
        (["sweep", "text.train.lr=0.1,0.2", "--seeds", "101"], "Give 1 to 100"),
        (["sweep", "text.train.seed=1,2", "--seeds", "2"], "Leave out that or --seeds"),
        (["sweep", "text.train.lr=0.1", "--name", "workspace"], "cannot name a run"),
        (["runs", "nowhere"], "no sweep named nowhere"),
        (["runs", "--budget", "1e15"], "Give its name too"),
    ]:
        assert main(arguments) == 1
        assert advice in capsys.readouterr().err
    assert toy.started() == []


def test_independent_stages_overlap_but_take_turns_on_the_device(toy):
    toy.hold("left", "right", "side")
    with Background(toy, *KILNLINE, "run") as run:
        run.expect("waiting for its turn on the device")
        wait_for(lambda: len(toy.started()) == 3)
        assert toy.started() in (["fetch", "left", "side"], ["fetch", "right", "side"])
        toy.release()
        assert run.wait() == 0
    on_device = [event for event, name, _ in toy.events() if name in ("left", "right")]
    assert on_device == ["start", "end", "start", "end"]


def test_a_failure_is_named_and_spares_independent_stages(toy, capsys):
    (toy.control / "fail-left").touch()
    assert main(["run"]) == 1
    assert capsys.readouterr().err.endswith("error: left failed: left broke\n")
    assert list_records(toy.root) == []
    assert ran(toy) == ["join", "left"]


@pytest.mark.parametrize("edited", ["code", "params"])
def test_an_edit_during_a_stage_caches_nothing(toy, edited):
    toy.hold("fetch")
    with Background(toy, *KILNLINE, "run", "--target", "fetch") as run:
        toy.process_of("fetch")
        if edited == "code":
            (toy.root / "toy.py").write_text((toy.root / "toy.py").read_text() + "# edited\n")
        else:
            toy.set("text.data.max_documents=300")
        toy.release()
        assert run.wait() == 1
    assert "changed while the stage ran" in run.output
    assert toy.repro("fetch") == ["fetch"]


def test_an_edit_during_a_run_with_overrides_does_not_reach_it(toy):
    toy.hold("fetch")
    arguments = ("run", "--target", "left", "--set", "text.train.seed=3", "--name", "three")
    with Background(toy, *KILNLINE, *arguments) as run:
        toy.process_of("fetch")
        (toy.root / "toy.py").write_text("broken")
        toy.set("text.data.max_documents=300")
        toy.release()
        assert run.wait() == 0
    assert (toy.root / ".kilnline/runs/three/out/left").read_text() == "3 200"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_stage_outlives_its_run(toy, how):
    toy.hold("fetch")
    arguments = ("--target", "fetch", "--set", "text.train.seed=1")
    with Background(toy, *KILNLINE, "run", *arguments) as run:
        stage = toy.process_of("fetch")
        processes = [stage, stage.parent()]
        run.process.send_signal(how)
        wait_for(lambda: all(map(is_gone, processes)))
        assert run.wait() == (130 if how == signal.SIGINT else -how)
    assert "Traceback" not in run.output
    toy.release()
    assert ran(toy, *arguments) == ["fetch"]
    assert not list((toy.root / ".kilnline/snapshots").iterdir())


@pytest.mark.parametrize("kills_the_run", [True, False])
def test_a_waiting_worker_ends_with_its_run_and_is_replaced_if_it_dies(toy, kills_the_run):
    toy.hold("fetch")
    with Background(toy, *KILNLINE, "run", "--target", "side") as run:
        busy = toy.process_of("fetch").parents()
        (spare,) = set(psutil.Process(run.process.pid).children()) - set(busy)
        (run.process if kills_the_run else spare).kill()
        wait_for(lambda: is_gone(spare))
        toy.release()
        assert run.wait() == (-signal.SIGKILL if kills_the_run else 0)
    assert toy.started() == (["fetch"] if kills_the_run else ["fetch", "side"])


def test_a_run_records_link_as_dvc_repro_does_and_runs_one_that_was_edited(tmp_path):
    project, lock = Project(tmp_path, "branches=[text]"), tmp_path / "dvc.lock"
    project.repro("link")
    expected = lock.read_text()
    lock.unlink()
    assert "link@text: done" in project.kilnline("run", "--target", "link").stdout
    assert lock.read_text() == expected
    graph = tmp_path / "dvc.yaml"
    graph.write_text(graph.read_text().replace("link ${item}", "link ${item} && echo mine"))
    assert "link@text | mine" in project.kilnline("run", "--target", "link").stdout


def test_yaml_that_dvc_has_parsed_before_is_its_own_copy_and_errors_name_the_file(toy):
    with open_repository(toy.root):
        load_yaml("params.yaml")["text"].clear()
        assert load_yaml("params.yaml")["text"]
        (toy.root / "broken.yaml").write_text("a: [")
        with pytest.raises(YAMLFileCorruptedError, match=r"broken\.yaml"):
            load_yaml("broken.yaml")


def test_a_run_waits_for_dvc_repro(toy):
    toy.hold("fetch")
    with Background(toy, "dvc", "--wait-for-lock", "repro", "fetch") as repro:
        toy.process_of("fetch")
        with Background(toy, *KILNLINE, "run", "--target", "fetch") as run:
            run.expect("is busy")
            toy.release()
            assert (repro.wait(), run.wait()) == (0, 0)
    assert toy.started() == ["fetch"]


def test_a_sweep_runs_shared_stages_once_and_goes_on_after_a_failure(toy, capsys):
    (toy.control / "fail-left").touch()
    assert main(["sweep", "text.train.seed=1,2,3", "--name", "seeds", "--json"]) == 1
    output = capsys.readouterr()
    results = json.loads(output.out)["results"]
    assert [(one["run"], one["values"], one["error"]) for one in results] == [
        ("seeds-1", {"text.train.seed": "1"}, "left failed: left broke"),
        ("seeds-2", {"text.train.seed": "2"}, None),
        ("seeds-3", {"text.train.seed": "3"}, None),
    ]
    [group] = json.loads(output.out)["groups"]
    assert (group["name"], group["runs"]) == ("seeds", ["seeds-1", "seeds-2", "seeds-3"])
    assert "1 of the sweep's runs failed" in output.err
    assert toy.started() == sorted([*TOY_STAGES, "left", "left", "join"])

    toy.forget()
    assert main(["sweep", "text.train.seed=1,2,3", "--name", "seeds", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["error"] for result in results] == [None] * 3
    assert toy.started() == ["join", "left"]


def test_an_interrupted_sweep_resumes_when_its_command_is_repeated(toy, capsys):
    words = ["sweep", "text.data.max_documents=5,6", "--target", "side", "--json"]
    toy.hold("side")
    with Background(toy, *KILNLINE, *words) as sweep:
        second = toy.hold_next_run()
        sweep.process.kill()
        wait_for(lambda: is_gone(second))
    toy.release()
    toy.forget()
    (kept,) = list_records(toy.root)
    name = kept.name.removesuffix("-1")

    toy.append("toy.py", "EDITED = 1")
    assert main([*words, "--name", name]) == 1
    assert f"the sweep {name} cannot resume" in capsys.readouterr().err
    toy.replace("toy.py", "EDITED = 1\n", "")
    assert main([*words, "--name", name, "--set", "text.train.seed=1"]) == 1
    assert "Repeat its command to resume it" in capsys.readouterr().err

    toy.set("runtime.progress=false")
    assert main(words) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["run"] for result in results] == [f"{name}-1", f"{name}-2"]
    assert toy.started() == ["fetch", "side"] and list_records(toy.root)[0] == kept
    assert main([*words, "--name", name]) == 1  # it is finished now


def test_seeds_count_up_from_params_and_a_sweep_holds_its_name_while_it_has_runs(toy, capsys):
    toy.set("text.train.seed=5")
    words = ["sweep", "text.train.lr=0.1,0.2", "--name", "rates", "--target", "left", "--json"]
    assert main([*words, "--seeds", "2"]) == 0
    assert {one["name"]: one["runs"] for one in json.loads(capsys.readouterr().out)["groups"]} == {
        "rates-1": ["rates-1-seed5", "rates-1-seed6"],
        "rates-2": ["rates-2-seed5", "rates-2-seed6"],
    }
    assert (toy.root / ".kilnline/runs/rates-2-seed6/out/left").read_text() == "6 200"
    assert main(words) == 1
    assert "a sweep named rates exists" in capsys.readouterr().err
    shutil.rmtree(toy.root / ".kilnline/runs")
    assert main([*words[:2], "text.train.seed=5", *words[2:]]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert [(one["name"], one["runs"]) for one in groups] == [
        ("rates-group1", ["rates-1"]),
        ("rates-group2", ["rates-2"]),
    ]


def test_a_snapshot_holds_the_values_that_were_validated(toy):
    """YAML 1.1 would write the text "1e-3" bare, and DVC would read a number."""
    ran(toy, "--target", "fetch", "--name", "x", "--set", 'text.data.field="1e-3"')
    kept = (toy.root / ".kilnline/runs/x/params.yaml").read_text()
    assert parse_yaml(kept, "params.yaml")["text"]["data"]["field"] == "1e-3"


def test_grid_values_may_be_lists_or_hold_commas():
    points = expand(["a.formats=[], [onnx, gguf]", 'a.source="x,y",hf://o/n'])
    assert [[yaml.safe_load(text) for text in point.values()] for point in points] == [
        [[], "x,y"],
        [[], "hf://o/n"],
        [["onnx", "gguf"], "x,y"],
        [["onnx", "gguf"], "hf://o/n"],
    ]


def test_any_grid_gives_points_or_our_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        axis = "a=" + "".join(rng.choices("[]{},:'\"&*!|#- \n\0a1", k=rng.randrange(8)))
        try:
            outcomes.add(all(list(point) == ["a"] for point in expand([axis])))
        except KilnlineError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
