//! What rents from Python, from a registry and in a workflow.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{GATE, KEY, Sky};
use crate::{
    python::python,
    sandbox::{Done, Running, has, shared, until},
};

const WANDB_KEY: &str = "0123456789abcdef0123456789abcdef01234567";

fn runpod() -> Sky {
    let mut sky = Sky::bare("runpod");
    sky.user.env.extend([("RUNPOD_API_KEY".into(), KEY.into()), ("WANDB_API_KEY".into(), WANDB_KEY.into())]);
    sky
}

fn program(sky: &Sky, defaults: &str, script: &str) -> Running {
    let registry = format!(
        "{{'credentials': [{{'cred_id': 'r', 'provider': 'runpod', 'secret_ref': 'env://RUNPOD_API_KEY'}}], 'defaults': {defaults}}}"
    );
    // Tests that were started in the background would hand an ignored SIGINT on.
    let head = "import signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nfrom gpu_train import *";
    Running::start(python(&sky.user).args(["-uc", &format!("{head}\nconfigure({registry}, use=['r'])\n{script}")]))
}

#[test]
#[ignore = "needs TOWLINE_SHARED"]
fn its_own_example_trains_on_runpod_and_gives_the_machine_back_from_the_corpus() {
    let (sky, registry) = (runpod(), shared("corpus/gpu-train/registry.json"));
    sky.user.write("train.py", "import os\nprint('trained', *(os.environ[name] for name in ['WORLD_SIZE', 'WANDB_PROJECT', 'WANDB_API_KEY']))\n");
    let script = format!(
        "import json
from gpu_train import PriceCapExceededError, configure, gpu, run
configure(registry=json.load(open('{}')), use=['runpod-1'])
try: run(task='train.py', provider='runpod', gpus='A100:1', price_cap=0.01, wait=True)
except PriceCapExceededError as error: print(error.price > error.cap == 0.01)
job = run(task={{'entrypoint': 'train.py', 'setup': 'PATH={}:$PATH'}}, provider='runpod', gpus='A100:1', price_cap=5, wait=True)
print(job.status, job.error, 0 < job.cost_usd < job.price_per_hr <= 5, job.wandb_url == f'https://wandb.ai/my-team/my-proj/runs/{{job.id}}')
print(gpu.logs(job.id))",
        registry.display(),
        std::env::var("TESTBED_PYTHON_BIN").unwrap(),
    );
    let done: Done = python(&sky.user).args(["-c", &script]).output().unwrap().into();
    has(&(done.out() + &done.err()), &["True\nsucceeded None True True\n", "trained 1 my-proj ***"]);
    assert_eq!(done.err(), "");
    let machines = sky.is_clear();
    assert_eq!(machines.len(), 1);
    has(&machines[0].to_string(), &["runpod/pytorch:2.4.0-cu124"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_process_s_machines_go_however_it_ends_and_nobody_else_s_do() {
    let sky = runpod();
    let start = |defaults, task: &str, wait| {
        let own = program(
            &sky,
            defaults,
            &format!(
                "job = run('{task}', 'runpod', 'A100:1', wait={wait})\nwhile 'up' not in gpu.logs(job.id): time.sleep(0.1)\nprint('up')\ntime.sleep(600)"
            ),
        );
        own.stdout.shows("up");
        own
    };
    let held = format!("echo up; {GATE}");
    let (killed, interrupted) = (start("{}", &held, "False"), start("{}", &held, "False"));
    let untied = start("{'terminate_on_exit': False}", &held, "False");
    let kept = start("{'auto_terminate': False}", "echo up", "True");
    let are_there = |wanted: [bool; 4]| {
        until("those machines", || {
            sky.machines().iter().map(|machine| machine["state"] != "gone").eq(wanted).then_some(())
        });
    };
    are_there([true; 4]);
    killed.signal(Signal::SIGKILL);
    are_there([false, true, true, true]);
    untied.signal(Signal::SIGKILL);
    interrupted.signal(Signal::SIGINT);
    are_there([false, false, true, true]);
    sky.kill_server();
    drop(kept);
    sky.user.ok("ps");
    are_there([false, false, true, false]);
    let done: Done = python(&sky.user).args(["-m", "gpu_train", "kill", "--all"]).output().unwrap().into();
    has(&(done.out() + &done.err()), &["is cancelled"]);
    sky.is_clear();
    let done: Done = python(&sky.user).args(["-m", "gpu_train", "reconcile"]).output().unwrap().into();
    assert_eq!((done.code, done.out().as_str()), (0, "there are no orphans\n"), "{}", done.err());
}

#[test]
#[ignore = "needs a testbed"]
fn an_imported_registry_rents_with_its_settings() {
    let sky = Sky::bare("runpod");
    sky.user.shell("ssh-keygen -q -t ed25519 -N '' -f ../own");
    sky.user.write("../.gpu-train/credentials.json", json!({"providers": {"runpod": {"api_key": KEY}}}).to_string());
    sky.user.write("../registry.toml", format!(
        "[[credentials]]\ncred_id = 'pod_1'\nprovider = 'runpod'\nsecret_ref = 'store://providers/runpod/api_key'\nssh_key_ref = '~/own'\n\
         [tracking.wandb]\nsecret_ref = 'literal://{WANDB_KEY}'\nproject = 'tune'\n[defaults]\nidle_timeout_seconds = 2\n"
    ));
    sky.user.ok("targets import ../registry.toml");
    let public = sky.user.shell("cut -d ' ' -f 2 ../own.pub");
    let run = sky.user.submit(
        "--yes --target pod-1 --gpus 1",
        &format!("echo $WANDB_PROJECT $WANDB_API_KEY $(grep -c {public} ~/.ssh/authorized_keys); sleep 600"),
    );
    assert_eq!(sky.user.finished(&run)["reason"], "idle_timeout");
    assert_eq!(sky.user.ok(&format!("logs {run}")), "tune *** 1\n");
    sky.is_clear();
}

#[test]
#[ignore = "needs a testbed"]
fn a_workflow_s_max_cost_covers_all_its_stages_and_a_job_may_name_its_region() {
    let sky = Sky::new("aws", "--instance-type g5.xlarge --price 360");
    has(&sky.user.ok("run --dry-run --region eu-west-1 -- true"), &["in eu-west-1"]);
    let stages = json!({"one": {"target": "local", "run": "echo 1 >$TOWLINE_OUTPUT_DIR/n"}, "two": {"needs": "one", "run": "cat $TOWLINE_INPUTS_DIR/one/n; sleep 3"},
        "three": {"needs": "two", "run": "sleep 600"}});
    let job = json!({"name": "flow", "limits": {"max_cost": 4, "grace": "1s"}, "resources": {"regions": "us-east-1"}, "stages": stages});
    sky.user.write("towline.json", job.to_string());
    has(&sky.user.fails("run", 125), &["stage", "two", "three", "us-east-1", "add `--yes`"]);
    assert_eq!(sky.user.towline("run --yes").out(), "[two] 1\n");
    let status = sky.user.status("flow");
    let own = sky.user.status("flow-three")["cost_usd"].as_f64().unwrap();
    assert!(status["reason"] == "max_cost" && status["cost_usd"].as_f64().unwrap() >= own + 0.3, "{status}");
    has(&sky.user.fails("retry flow", 1), &["has used up its max_cost"]);
    sky.is_clear();
}
