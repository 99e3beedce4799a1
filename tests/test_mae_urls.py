"""A manifest of URLs: GDAL reads them, and their ETags fingerprint them."""

import pytest

from kilnline.branches.mae.inference.recognise import is_mae
from kilnline.branches.mae.sources.acquisitions import find_acquisitions
from kilnline.core import retries
from kilnline.core.errors import KilnlineError
from kilnline.project.link import link
from tests.imagery import DATES, TINY, ingested, read_tiff, stored_chips, write_site, write_tiff
from tests.project import Project
from tests.range_server import serving
from tests.test_mae_providers import FOREST, write_item


def write_manifest(file, url, token="secret-one"):
    rows = ["path,date,mask"]
    for day in DATES:
        mask = f"{url}/a/masks/{day}.tif?sig={token}" if day == DATES[1] else ""
        rows.append(f"{url}/a/{day}.tif?sig={token},{day},{mask}")
    file.write_text("\n".join(rows))
    return file


@pytest.fixture
def bucket(tmp_path):
    write_site(tmp_path / "bucket/a")
    return tmp_path / "bucket"


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", *TINY, "mae.source=scenes.csv")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    return project


def linked(project):
    link(project.root, "mae")
    return project.json("data/mae/fingerprints/ingest.json")["data"]


def test_urls_give_the_chips_that_their_files_give(bucket, tmp_path):
    (tmp_path / "lists").mkdir()
    with serving(bucket) as url:
        ingested(write_manifest(tmp_path / "lists/scenes.csv", url), tmp_path / "remote")
    ingested(bucket, tmp_path / "local")
    assert stored_chips(tmp_path / "remote") == stored_chips(tmp_path / "local")
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "remote").iterdir())


def test_a_row_for_each_bands_url_makes_a_scene(tmp_path):
    bucket = tmp_path / "bucket"
    days = {"20230402": "2023/4", "20230502": "2023/5"}
    for day, folder in days.items():
        write_item(bucket / folder / f"S2B_33UWP_{day}_0_L2A", FOREST)
    manifest = tmp_path / "lists/scenes.csv"
    manifest.parent.mkdir()
    with serving(bucket) as url:
        rows = [
            f"{url}/{file.relative_to(bucket)}?sig=secret,{file.parent.name.split('_')[2]}"
            for file in sorted(bucket.rglob("*.tif"))
        ]
        manifest.write_text("\n".join(["path,date", *rows]))
        ingested(manifest, tmp_path / "remote")
        manifest.write_text("\n".join(["path,date", *(row for row in rows if "B03" not in row)]))
        with pytest.raises(KilnlineError, match=r"no band green.*each band's URL a row"):
            ingested(manifest, tmp_path / "lacking")
    ingested(bucket, tmp_path / "local")
    assert stored_chips(tmp_path / "remote") == stored_chips(tmp_path / "local")


def test_score_takes_a_manifest_of_urls_for_images(tmp_path):
    assert is_mae("owner/model", str(write_manifest(tmp_path / "scenes.csv", "http://127.0.0.1")))
    (tmp_path / "news.csv").write_text("path,date,text\nsport/a.html,2020-01-01,A goal.")
    assert not is_mae("owner/model", str(tmp_path / "news.csv"))


def test_an_expired_url_is_named_without_its_token(bucket, tmp_path):
    with serving(bucket) as url, pytest.raises(KilnlineError) as refusal:
        ingested(write_manifest(bucket / "scenes.csv", url, "stale-token"), tmp_path / "out")
    assert f"{url}/a/{DATES[0]}.tif cannot be read" in str(refusal.value)
    assert "stale-token" not in str(refusal.value)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("s3://bucket/a.tif?sig=secret", "https:// address"), ("http://[/a?sig=secret", "no valid")],
)
def test_a_url_that_cannot_be_read_names_its_line(tmp_path, cell, message):
    (tmp_path / "scenes.csv").write_text(f"path,date\n{cell},2020-01-01")
    with pytest.raises(KilnlineError, match=f"line 2.*{message}") as refusal:
        find_acquisitions(tmp_path)
    assert "secret" not in str(refusal.value)


def test_the_fingerprint_follows_etags_and_not_signatures(project, bucket, capsys):
    manifest = project.root / "scenes.csv"
    with serving(bucket) as url:
        write_manifest(manifest, url, "stale")
        with pytest.raises(KilnlineError, match=r"tif: the server answers 403"):
            linked(project)
        write_manifest(manifest, url)
        first = linked(project)
        write_manifest(manifest, url, "secret-two")
        assert linked(project) == first

        mask = bucket / f"a/masks/{DATES[1]}.tif"
        write_tiff(mask, 0 * read_tiff(mask))
        second = linked(project)
        changed = [name for name in second if second[name] != first[name]]
        assert changed == [f"{url}/a/masks/{DATES[1]}.tif"]

        project.replace("scenes.csv", f",{DATES[0]},", ",2020-03-06,")
        last = linked(project)
        assert last["scenes.csv"] != second["scenes.csv"]
        assert not capsys.readouterr().err.count("URLs")

    assert linked(project) == last
    note = capsys.readouterr().err
    assert "4 URLs of scenes.csv cannot be checked" in note and "secret" not in note
    project.append("scenes.csv", f"\n{url}/a/new.tif?sig=secret,2021-01-01,")
    with pytest.raises(KilnlineError, match="cannot be reached"):
        linked(project)

    project.commit()
    assert project.run("git", "grep", "-l", "sig=secret").stdout.split() == ["scenes.csv"]


def test_a_server_without_etags_is_named(project, tmp_path, capsys):
    write_site(tmp_path / "bucket/plain/a")
    with serving(tmp_path / "bucket") as url:
        write_manifest(project.root / "scenes.csv", f"{url}/plain")
        linked(project)
    assert "dvc repro -f ingest@mae" in capsys.readouterr().err


@pytest.mark.slow
def test_dvc_reruns_ingest_only_for_a_changed_etag(project, bucket):
    with serving(bucket) as url:
        write_manifest(project.root / "scenes.csv", url)
        assert project.repro("ingest@mae") == ["ingest@mae"]
        write_manifest(project.root / "scenes.csv", url, "secret-two")
        assert project.repro("ingest@mae") == []
        image = bucket / f"a/{DATES[0]}.tif"
        write_tiff(image, read_tiff(image) + 1)
        assert project.repro("ingest@mae") == ["ingest@mae"]
    assert project.repro("ingest@mae") == []
