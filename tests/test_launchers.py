"""Several CPU processes on loopback, started as torchrun and SLURM start them."""

import json
import os
import subprocess
import sys

import pandas
import pytest
from conftest import TINY_VAP
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from spatial_vap import InputError, Run, evaluate_vap
from spatial_vap.core.devices import launched
from spatial_vap.vap.training import VapLearner

NO_DROPOUT = {"vap.temporal.dropout": 0, "vap.feature_dropout": 0, "vap.precision": "32-true"}


def command(calls, runs, overrides):
    flags = [f"--set={key}={json.dumps(value)}" for key, value in (TINY_VAP | overrides).items()]
    flags += [f"--corpus={calls}", f"--runs={runs}", "--frontend=mel", "--accelerator=cpu", "--json"]
    return ["-m", "spatial_vap", "vap", "train", *flags]


def srun(rank, tasks, nodes):
    place = {"PROCID": rank, "LOCALID": rank % (tasks // nodes), "NODEID": rank // (tasks // nodes), "JOB_ID": 4242}
    step = {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "STEP_NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in (place | step).items()}


def test_a_requeued_job_resumes_on_two_nodes_with_the_metrics_of_one_process(train_tiny, calls, tmp_path, monkeypatch):
    def die(self, step):
        if step == 2:
            raise KeyboardInterrupt

    one = train_tiny(NO_DROPOUT, runs=tmp_path / "alone")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("SLURM_JOB_ID", "4242")
        patch.setattr(VapLearner, "after_step", die)
        train_tiny(NO_DROPOUT)
    shared = os.environ | {"MASTER_PORT": str(find_free_network_port()), "OMP_NUM_THREADS": "1"}
    nodes = [shared | srun(rank, 2, 2) | {"SPATIAL_VAP_CACHE": str(tmp_path / f"node{rank}")} for rank in range(2)]
    arguments = [sys.executable, *command(calls, tmp_path / "runs", NO_DROPOUT)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [subprocess.Popen(arguments, env=node, **pipes) for node in nodes]
    try:
        (first, said), (second, _) = (task.communicate(timeout=300) for task in tasks)
    finally:
        for task in tasks:
            task.kill()
    assert "Resuming from step 2" in said and [task.returncode for task in tasks] == [0, 0] and not second
    (folder,) = (tmp_path / "runs").iterdir()
    pandas.testing.assert_frame_equal(Run(folder).history, one.history, atol=1e-4)
    assert json.loads(first)["metrics"] == pytest.approx(one.metrics, abs=1e-3)


def test_torchrun_shares_one_unnamed_run_and_scores_every_call(calls, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    torchrun += [f"--master_port={find_free_network_port()}", *command(calls, tmp_path / "runs", {})]
    done = subprocess.run([sys.executable, *torchrun], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    gathered, alone = json.loads(done.stdout)["metrics"], evaluate_vap(folder, calls, accelerator="cpu").metrics
    assert Run(folder).provenance["device"].startswith("2 x")
    assert alone.pop("recordings_trained_on") == 0
    assert alone == pytest.approx({name: gathered[name] for name in alone}, abs=1e-4)


def test_only_a_job_step_is_a_launch(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert launched() is None
    monkeypatch.setattr(os, "environ", srun(5, 8, 2) | {"SLURM_STEP_NODELIST": "gpu[07-08]"})
    assert launched() == (4, 2) and (os.environ["MASTER_ADDR"], os.environ["LOCAL_RANK"]) == ("gpu07", "1")
    monkeypatch.setattr(os, "environ", srun(0, 3, 2))
    with pytest.raises(InputError, match="--ntasks-per-node"):
        launched()
