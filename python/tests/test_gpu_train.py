"""gpu-train's API on `local`. `cargo test python` runs this; what rents is tested with the clouds."""

import json
import os
import subprocess
import sys
import traceback
import unittest
from pathlib import Path
from unittest import mock

import gpu_train
from gpu_train import ConfigurationError, configure, configure_from_dict, gpu, reset_singleton, run

SECRET = os.urandom(20).hex()
POD = {"cred_id": "pod", "provider": "runpod", "secret_ref": f"literal://{SECRET}"}


class Api(unittest.TestCase):
    def setUp(self):
        reset_singleton()

    def test_it_is_configured_once_and_before_use(self):
        self.assertRaisesRegex(ConfigurationError, "has not been called", run, "train.py")
        configure(config=configure_from_dict({"credentials": [POD]}, use=[]))
        self.assertRaisesRegex(ConfigurationError, "already", configure, {})
        self.assertRaisesRegex(ConfigurationError, r"active.*\(provider: runpod\)$", run, "train.py", "runpod")
        self.assertRaisesRegex(ConfigurationError, "no provider", run, "train.py", "azure")
        self.assertRaisesRegex(ConfigurationError, "GPU request", run, "train.py", gpus="A100:many")
        self.assertRaises(gpu_train.JobNotFoundError, gpu.kill, "absent")

    def test_a_local_job_ends_well_badly_or_on_request(self):
        configure(registry={"defaults": {"runtime": "python"}})
        Path("my train.py").write_text("import os, sys\nprint(sys.argv[1:], os.environ['CUDA_VISIBLE_DEVICES'])\n")
        job = run(task={"entrypoint": "my train.py", "args": {"lr": 0.1}}, provider="local", gpus="A100:2", wait=True)
        self.assertEqual((job.status, job.error, job.cost_usd, job.price_per_hr), ("succeeded", None, 0, 0))
        self.assertEqual(gpu.logs(job.id), "['--lr', '0.1'] 0,1\n")
        job = run("exit 3", wait=True)
        self.assertEqual((job.status, job.error), ("failed", "exited with code 3"))
        self.assertEqual(gpu.kill(run("sleep 600").id).status, "cancelled")
        self.assertRaises(gpu_train.ProvisionError, run, "true", gpus="H100:8", wait=True)
        self.assertIn("H100", run("true", gpus="H100:8").error)

    def test_the_default_runtime_is_torchrun_and_a_quiet_job_is_ended(self):
        Path("../bin").mkdir(exist_ok=True)
        Path("../bin/torchrun").write_text('#!/bin/sh\necho "$@"; sleep 600\n')
        Path("../bin/torchrun").chmod(0o755)
        self.addCleanup(Path("../bin/torchrun").unlink)
        configure({"defaults": {"idle_timeout_seconds": 2}})
        with mock.patch("sys.executable", str(Path("../bin/python").resolve())):
            job = run("train.py --fast", gpus="A100:4", wait=True)
        self.assertRegex(gpu.logs(job.id), "--nproc_per_node=4 .* train.py --fast")
        self.assertIn("idle_timeout", job.error)

    def test_a_wrong_registry_names_the_key_and_never_the_secret(self):
        for registry, key in [
            ([POD], "registry"),
            (POD, "credentials"),
            ({"credential": [POD]}, "`credential`"),
            ({"credentials": POD}, "`credentials`"),
            ({"credentials": [SECRET]}, "`credentials`"),
            ({"credentials": [POD, POD]}, "`cred_id`"),
            ({"credentials": [{**POD, "provider": "runpud"}]}, "`provider`"),
            ({"credentials": [{**POD, "provider": ["runpod"]}]}, "`provider`"),
            ({"credentials": [{**POD, "secret_ref": SECRET}]}, "`secret_ref`"),
            ({"credentials": [{**POD, "ssh_key_ref": f"literal://{SECRET}"}]}, "`ssh_key_ref`"),
            ({"credentials": [{**POD, "extra": SECRET}]}, "`extra`"),
            ({"credentials": [{**POD, "cred_id": "other"}]}, "`use`"),
            ({"credentials": [{"cred_id": "pod", "provider": "colab"}]}, "`extra.host`"),
            ({"providers": {"runpod": {"default_imag": "x"}}}, "`default_imag`"),
            ({"tracking": {"wandb": {"secret_ref": SECRET}}}, "`tracking.wandb.secret_ref`"),
            ({"defaults": {"auto_terminate": "no"}}, "`defaults.auto_terminate`"),
            ({"defaults": {"idle_timeout_seconds": -1}}, "`defaults.idle_timeout_seconds`"),
            ({"defaults": {"runtime": "jax"}}, "`defaults.runtime`"),
        ]:
            with self.subTest(key), self.assertRaisesRegex(ConfigurationError, key):
                try:
                    configure(registry, use=["pod"])
                finally:
                    self.assertNotIn(SECRET, traceback.format_exc())
        config = configure_from_dict(
            {"credentials": [POD], "tracking": {"wandb": {"secret_ref": POD["secret_ref"]}}}, ["pod"]
        )
        self.assertNotIn(SECRET, f"{config!r} {configure(config=config)!r} {gpu!r}")

    def test_a_reference_is_followed_when_it_is_used(self):
        configure({"credentials": [{**POD, "secret_ref": "env://ABSENT"}]}, use=["pod"])
        self.assertRaisesRegex(ConfigurationError, "env://ABSENT", run, "train.py", "runpod")

    def test_tracking_takes_the_stored_key_unless_the_environment_has_one(self):
        home = Path("../state").resolve()
        home.mkdir()
        (home / "credentials.json").write_text("\ufeff" + json.dumps({"wandb": {"api_key": SECRET, "project": "p"}}))
        configure({})
        for variables, length in [({}, 40), ({"WANDB_API_KEY": "x" * 12}, 12)]:
            with mock.patch.dict(os.environ, GPU_TRAIN_HOME=str(home), **variables):
                job = run("echo $WANDB_PROJECT $WANDB_API_KEY ${#WANDB_API_KEY}", wait=True)
                self.assertEqual(gpu.logs(job.id), f"p *** {length}\n")

    def test_it_logs_only_when_asked(self):
        program = "from gpu_train import *; configure({}); run('echo hi', wait=True)\n"
        program += "setup_logging(); run('echo ho', wait=True)"
        for level, lines in [("", ["INFO gpu_train: ho"]), ("error", [])]:
            variables = {**os.environ, "GPU_TRAIN_LOG_LEVEL": level}
            done = subprocess.run(
                [sys.executable, "-Bc", program], capture_output=True, text=True, env=variables, check=True
            )
            self.assertEqual([line[24:] for line in done.stderr.splitlines() if line.endswith((" hi", " ho"))], lines)


if __name__ == "__main__":
    unittest.main()
