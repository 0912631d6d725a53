"""A bundle outlives its state folder."""

import contextlib
import json
import os
import shutil
import signal
from unittest import mock

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from stallscope import settings
from stallscope.incidents import archive
from stallscope.incidents.archive import BundleArchive
from stallscope.incidents.outlet import BackOff
from stallscope.model.errors import InputError
from stallscope_exporters import bug_report
from tests.support import miniature
from tests.support.processes import Job, Sidecar, free_port, has_evidence, stallscope, until
from tests.support.receivers import Receiver
from tests.support.sidecars import SteppedSidecar, watch, with_wrong_dtype
from tests.support.stories import hung
from tests.watch.conftest import start  # noqa: F401


def copying(target, *jobs, **options):
    def outlets(tracker):
        return [BundleArchive(tracker.store, lambda name: target.as_uri(), bug_report.for_a_bundle)]

    return SteppedSidecar(*jobs, outlets=outlets, **options)


def test_a_kill_waits_for_the_copy(start, tmp_path):  # noqa: F811
    job = hung(start())
    sidecar = watch(copying(tmp_path / "kept here", folder=job.folder, on_hang="terminate"))
    assert job.holders.living() == job.processes

    sidecar._outlets[0].deliver()
    watch(sidecar)

    until(lambda: not job.holders.living())
    assert len(list((tmp_path / "kept here").iterdir())) == 1


def test_a_kill_gets_a_fresh_try_however_long_the_back_off_is(start, tmp_path):  # noqa: F811
    job, target = start(), tmp_path / "kept"
    sidecar = copying(target, folder=job.folder, on_hang="terminate")
    back_off = sidecar._outlets[0].back_offs[target.as_uri()] = BackOff()
    for _ in range(10):
        back_off.note(has_failed=True)
    hung(job)

    watch(sidecar)._outlets[0].deliver()

    [bundle] = target.iterdir()
    assert job.holders.living() == job.processes
    assert bundle.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("variables", "region"), [({}, "eu-north-1"), ({"AWS_REGION": "us-west-2"}, None)])
def test_s3_is_asked_for_the_region_unless_one_is_given(variables, region):
    with (
        Receiver(lambda path: (403, {}, ("x-amz-bucket-region", "eu-north-1"))) as s3,
        mock.patch.object(archive, "_S3", s3.url),
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch("obstore.store.from_url") as opened,
    ):
        archive._open("s3://hangs/night")

    assert opened.call_args.kwargs.get("region") == region
    assert [asked.path for asked in s3.asked] == ["/hangs"] * bool(region)


def test_a_kill_does_not_wait_for_ever(start, tmp_path):  # noqa: F811
    job = hung(start())
    sidecar = watch(copying(tmp_path / "kept", folder=job.folder, on_hang="terminate"))

    watch(sidecar, seconds=13)

    until(lambda: not job.holders.living())


def test_the_next_sidecar_copies_what_the_last_could_not_and_only_that(a_job, tmp_path, caplog):
    target = tmp_path / "kept"
    target.touch()
    first = copying(target, with_wrong_dtype(a_job(tp=2)))
    first.step_until_stored()
    first._outlets[0].deliver()
    assert (first.tally().sources_up["bundles"], "Check STALLSCOPE_BUNDLE_URL" in caplog.text) == (False, True)
    target.unlink()

    copying(target, *first.jobs)._outlets[0].deliver()
    [bundle] = target.iterdir()
    bundle.unlink()
    copying(target, *first.jobs)._outlets[0].deliver()

    assert (bundle.name, list(target.iterdir())) == (f"stallscope-{first.incidents.summaries()[0].id}.tar.gz", [])


@pytest.mark.parametrize("url", ["/mnt/kept", "file://mnt/kept", "s3:///kept", "ftp://host/kept"])
def test_a_destination_that_is_none_is_refused(url):
    with pytest.raises(InputError, match=r"STALLSCOPE_BUNDLE_URL .*file:///"):
        settings.load(bundle_url=url)


@pytest.fixture
def s3(tmp_path):
    """A bucket of SeaweedFS, and the variables that lead to it."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=8", "-master.telemetry=false"]
    flags += ["-s3.port.iceberg=0", "-volume.minFreeSpace=0", "-volume.max=32"]
    keys = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}"}
    keys |= {"AWS_ACCESS_KEY_ID": "night", "AWS_SECRET_ACCESS_KEY": "shift"}
    bucket = S3Store("hangs", config=keys, client_options={"allow_http": True}, retry_config={"max_retries": 0})

    def is_made():  # by its first object
        with contextlib.suppress(BaseError):
            return bucket.put("first", b"")

    with Job(["weed", "server", "-s3", f"-dir={tmp_path}", *flags], tmp_path / "weed.log", os.environ | keys) as job:
        until(is_made, explain=lambda: job.log[-3000:])
        for _ in range(3):  # soon after its start, one overwrite takes 20 s
            bucket.put("first", b"again")
        yield bucket, keys


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.needs("weed")
def test_a_real_s3_server_has_the_hang_of_a_pod_that_is_gone(tmp_path, s3):
    bucket, keys = s3
    options = {"env": os.environ | keys, "on_hang": "terminate", "bundle_url": "s3://hangs/night/"}
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path / "pod", **options))
        assert [job.wait() for job in miniature.start(stack, sidecar, "bad")] == [-signal.SIGKILL] * 2
    shutil.rmtree(tmp_path / "pod")

    [kept] = bucket.list("night").collect()
    (tmp_path / "bundle.tar.gz").write_bytes(bytes(bucket.get(kept["path"]).bytes()))
    diagnosis = json.loads(stallscope("explain", "--json", tmp_path / "bundle.tar.gz").stdout)

    assert (diagnosis["status"], diagnosis["findings"][0]["culprits"]) == ("hung", ["rank1"])
    assert has_evidence(diagnosis)
    [group] = json.loads(stallscope("history", "--json", "s3://hangs/night/", env=options["env"]).stdout)["groups"]
    assert group["fingerprint"] == diagnosis["findings"][0]["fingerprint"]
    assert "cannot list 's3://typo'" in stallscope("history", "s3://typo", env=options["env"]).stderr
