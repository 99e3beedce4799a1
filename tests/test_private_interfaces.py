"""Each test fails when a private or undocumented interface that we rely on changes."""

import hashlib
import importlib
import inspect
import io
import tarfile
from pathlib import Path

import pytest
import torch
import transformers

from kilnline.engine.devices import map_on_cores
from kilnline.engine.precision import BFLOAT16_PROBES
from kilnline.project.cache import cache_folder, cached_files, locked_outputs
from kilnline.runs.repository import open_repository, pipeline_stages
from tests.pipelines import ToyProject

# module: attribute, and the keyword arguments that we pass to it
SIGNATURES = {
    "datasets.data_files:get_data_patterns": [],
    "datasets.data_files:resolve_pattern": [],
    "datasets.data_files:sanitize_patterns": [],
    "dvc.repo:Repo": ["_wait_for_lock"],
    "dvc.repo:lock_repo": [],
    "dvc.config:Config": ["dvc_dir"],
    "dvc.schema:COMPILED_LOCKFILE_SCHEMA": [],
    "dvc.stage.serialize:to_lockfile": ["stage"],
    "dvc.utils.serialize:load_yaml": ["path"],
    "dvc.utils.serialize:dump_yaml": ["path", "data"],
    "dvc.utils.serialize._yaml:parse_yaml": ["text", "path", "typ"],
    "dvc.utils.strictyaml:parse_yaml": ["text", "path", "typ"],
    "dvc.stage:Stage.run": ["no_commit", "force"],
    "dvc.stage.cache:StageCache.restore": ["stage"],
    "dvc.stage.cache:StageCache.save": ["stage"],
    "dvc.output:Output.changed_cache": [],
    "dvc.output:Output.checkout": [],
    "torch.distributed.run:parse_args": ["args"],
    "torch.distributed.run:run": ["args"],
    "transformers:Trainer._get_train_sampler": [],
    "transformers.conversion_mapping:get_checkpoint_conversion_mapping": ["model_type"],
    "pymunk.batch:get_space_bodies": ["space", "fields", "buffers"],
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    assert set(SIGNATURES[name]) <= set(inspect.signature(found).parameters)


@pytest.mark.slow
def test_dvcs_files_and_its_trust_in_read_only_objects(tmp_path):
    project = ToyProject(tmp_path)
    project.run("dvc", "config", "cache.dir", "../elsewhere")
    toy = tmp_path / "toy.py"
    toy.write_text(f"{toy.read_text()}print('stage:', os.environ['DVC_STAGE'])")
    assert "stage: fetch" in project.run("dvc", "repro", "fetch").stdout
    (stored,) = cached_files(cache_folder(tmp_path), locked_outputs(tmp_path)["fetch"][0]).values()
    assert stored.parent.name + stored.name == hashlib.md5(stored.read_bytes()).hexdigest()
    stored.unlink()
    stored.write_text("rot")
    stored.chmod(0o444)
    with open_repository(tmp_path) as repo:
        assert Path(repo.cache.local_cache_dir) == cache_folder(tmp_path)
        assert Path(repo.tmp_dir, "rwlock").is_file()
        (output,) = pipeline_stages(repo)["fetch"].outs
        assert not output.changed_cache(), "DVC now verifies objects, so `repair_objects` can go"


def test_prefect_names_the_flow_run_of_a_process_that_it_starts():
    from prefect.workers import base

    assert '"PREFECT__FLOW_RUN_ID"' in inspect.getsource(base)


def test_the_trainer_asks_for_its_sampler():
    assert "_get_train_sampler" in inspect.getsource(transformers.Trainer.get_train_dataloader)


@pytest.mark.parametrize("probe", BFLOAT16_PROBES)
def test_torch_can_tell_whether_bfloat16_is_native(probe):
    assert isinstance(getattr(torch.cpu, probe)(), bool)


def test_torch_scales_a_list_by_a_tensor():
    tensors = [torch.ones(2), torch.ones(1)]
    torch._foreach_mul_(tensors, torch.tensor(3.0))
    assert torch.cat(tensors).tolist() == [3, 3, 3]


def test_each_thread_has_its_own_number_of_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with map_on_cores(torch.device("cpu")) as spread:
            assert set(spread(lambda _: torch.get_num_threads(), range(9))) == {1}
            assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_tarfile_goes_on_after_its_members_are_forgotten():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a")), archive.addfile(tarfile.TarInfo("b"))
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue()), mode="r:") as archive:
        assert archive.next().name == "a" and archive.offset == 512
        archive.members.clear()
        assert archive.next().name == "b"
