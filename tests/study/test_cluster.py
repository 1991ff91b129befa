import os
import re
from pathlib import Path

import dask
import psutil
import pytest
import torch
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Event

from analysis.errors import InputError
from cspca.study.cluster import KeepBalancing, job_resources, local_cluster, visible_gpus, worker_options
from cspca.study.worker import _refuse_to_kill_another_worker

MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "study.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("cores", "memory_gb", "asked", "threads"),
    [
        (2, 24, None, [1, 1]),
        (64, 32, None, [16] * 4),
        (2, 4, None, [2]),
        (8, 64, 3, [2] * 3),
        (2, 8, 3, [1] * 3),
    ],
)
def test_cpu_workers_share_the_cores_and_fit_the_memory(cores, memory_gb, asked, threads):
    options = worker_options([], cores, memory_gb * 1e9, asked)
    assert [int(each["env"]["OMP_NUM_THREADS"]) for each in options] == threads
    assert not any("resources" in each for each in options)


@pytest.mark.parametrize(("asked", "expected"), [(None, ["5", "2"]), (8, ["5", "2"]), (1, ["5"])])
def test_no_two_workers_get_the_same_gpu(asked, expected):
    options = worker_options(["5", "2"], 16, 1e9, asked)
    assert [each["env"]["CUDA_VISIBLE_DEVICES"] for each in options] == expected


@pytest.mark.parametrize(
    ("named", "count", "expected"),
    [
        (None, 2, ["0", "1"]),
        ("3, GPU-8932f937", 2, ["3", "GPU-8932f937"]),
        ("0,2,-1,1", 2, ["0", "2"]),
        ("", 0, []),
    ],
)
def test_gpus_are_named_as_cuda_names_them(named, count, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(os, "environ", {} if named is None else {"CUDA_VISIBLE_DEVICES": named})
    assert visible_gpus() == expected


def test_local_workers_get_their_gpu_have_no_memory_limit_and_listen_on_loopback_only():
    with local_cluster(worker_options(["5", "2"], 2, 1e9, None)) as client:
        assert job_resources(client) == {"GPU": 1}
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["2", "5"]
        workers = client.scheduler_info()["workers"]
        assert all(address.startswith("tls://127.0.0.1:") for address in workers)
        assert [(each["nthreads"], each["memory_limit"]) for each in workers.values()] == [(1, 0)] * 2
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def meet(own, other, *_):
    Event(own).set()
    return Event(other).wait(timeout=20)


def test_a_job_that_waits_behind_another_moves_to_a_worker_that_becomes_free():
    with (
        dask.config.set({"distributed.scheduler.default-task-durations": {"long": "1h"}}),
        Client(
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
        ) as client,
    ):
        client.register_plugin(KeepBalancing())
        one, other = client.nthreads()
        long = client.submit(meet, "long", "first", key="long", workers=[other])
        prepared = client.submit(meet, "prepared", "long", workers=[one])
        first = client.submit(meet, "first", "second", prepared, priority=1)
        second = client.submit(meet, "second", "first", prepared)
        assert client.gather([long, first, second]) == [True] * 3


def test_a_job_fails_after_three_deaths_unless_it_makes_progress(tmp_path):
    for _ in range(3):
        _refuse_to_kill_another_worker(tmp_path, "call")
    with pytest.raises(InputError, match="died 3 times"):
        _refuse_to_kill_another_worker(tmp_path, "call")
    _refuse_to_kill_another_worker(tmp_path, "next call")
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "checkpoint-0.pth").touch()
    _refuse_to_kill_another_worker(tmp_path, "call")


def test_the_slurm_recipe_asks_for_one_job_on_each_gpu():
    (recipe,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    names = {"__name__": "recipe"}
    exec(recipe, names)
    script = SLURMJob("tcp://127.0.0.1:8786", name="w", **names["WORKER"]).job_script()
    for expected in ("#SBATCH --gres=gpu:1", "--nthreads 1", "--resources GPU=1", "--cpus-per-task=8"):
        assert expected in script
    assert re.findall(r"--memory-limit (\S+)", script)[-1] == "0"
