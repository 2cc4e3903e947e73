//! How the people of a lab share its GPUs.

use serde_json::{Value, json};

use super::{GATE, Lab, token};
use crate::{
    cluster::{RESUMING, log_shows},
    sandbox::{Sandbox, has, until},
};

fn apply(lab: &Lab, file: &str) {
    lab.admin().write("../file.yaml", file);
    lab.admin().ok("apply -f ../file.yaml");
}

fn has_running(user: &Sandbox, sweep: &str, members: u64) {
    until("its members", || (user.status(sweep)["counts"]["running"] == members).then_some(()));
}

#[test]
fn behind_5000_queued_jobs_a_colleague_gets_the_next_gpu() {
    let lab = Lab::new("");
    let many = lab.member.submit("--name many --gpus 1 --max-duration 1h --sweep N=1..5004", "sleep 600");
    has_running(&lab.member, &many, 4);
    let single = lab.colleague.submit("--gpus 1", GATE);
    let why = lab.colleague.json(&format!("why {single}"));
    assert!(why["position"] == 1 && why["expected_start"].is_string(), "{why}");
    has(
        &lab.member.ok("why many-5"),
        &["number 2", "1 run of colleagues who have used less", "user member holds 4 GPUs"],
    );
    lab.member.ok("cancel many-1");
    lab.colleague.reaches(&single, "running");
    assert_eq!(
        (&lab.member.status(&many)["counts"]["running"], &lab.admin().json("pools")[0]["free_gpus"]),
        (&json!(3), &json!(0))
    );
    let listed = lab.viewer.ok("ps --user colleague");
    assert!(listed.contains("USER") && listed.contains(&single) && !listed.contains(&many), "{listed}");
}

#[test]
fn high_passes_others_only_for_those_whom_an_admin_allows_it() {
    let lab = Lab::new("--preempt");
    let low = lab.outsider.submit("--gpus 4 --priority low", GATE);
    lab.outsider.reaches(&low, "running");
    let declared = lab.member.towline("run -d --name eager --gpus 1 --priority high -- true");
    has(&declared.err(), &["it runs as `medium`", "users update member --high-priority"]);
    has(&lab.member.fails("update eager --priority high", 1), &["may not use the priority `high`"]);
    assert_eq!(
        (&lab.member.status("eager")["priority"], lab.outsider.state(&low).as_str()),
        (&json!("medium"), "running")
    );
    lab.admin().ok("users update member --high-priority --weight 2");
    lab.member.ok("update eager --priority high");
    assert_eq!(lab.member.finished("eager")["state"], "succeeded");
    lab.outsider.ok(&format!("cancel {low}"));

    lab.member.ok("secrets set --mine KEY=of-the-member");
    for (flags, words) in
        [("--priority high", "may not use the priority"), ("--secret KEY", "its submitter's own secret")]
    {
        let failed = lab.member.submit(&format!("--cpus 0.1 {flags}"), "false");
        lab.member.finished(&failed);
        has(&lab.colleague.fails(&format!("retry {failed}"), 1), &[words]);
    }
    let grace = |user: &Sandbox| user.json("run --dry-run --grace 2d -- true")["job"]["limits"]["grace"].clone();
    assert_eq!([grace(&lab.member), grace(lab.admin())], ["10m", "2d"]);
    lab.admin().ok("targets update box --max-grace 1h");
    assert_eq!(grace(&lab.member), "1h");
    has(&lab.admin().fails("projects update vision --weight 0", 2), &["from 0.001 to 1000"]);
}

#[test]
fn a_borrower_gives_a_guarantee_back_with_its_checkpoint() {
    let lab = Lab::new("");
    apply(&lab, "{kind: quota, project: vision, gpus: 2, guaranteed: true}\n---\n{kind: quota, user: '*', gpus: 4}");
    let borrower = lab.outsider.submit("--gpus 4", RESUMING);
    log_shows(&lab.outsider, &borrower, "ready");
    let quotas = lab.member.json("quotas");
    assert_eq!(
        [&quotas[0]["guaranteed"], &quotas[1]["user"], &quotas[1]["used_gpus"]],
        [&json!(true), &json!("*"), &json!(0)]
    );
    lab.member.ok("run --gpus 2 -- true");
    assert_eq!(lab.outsider.finished(&borrower)["state"], "succeeded");
    has(&lab.outsider.ok(&format!("logs {borrower}")), &["attempt 2 found [saved]"]);
    has(&lab.outsider.ok(&format!("events {borrower}")), &["guaranteed quota; that uses no retry"]);
    lab.member.ok("run --gpus 4 -- true");
}

#[test]
fn a_run_is_held_and_released_by_its_submitter_or_an_admin() {
    let lab = Lab::new("");
    let first = lab.member.submit("--gpus 4", GATE);
    let [own, imposed] = [0; 2].map(|_| lab.member.submit("--gpus 1", "true"));
    has(&lab.colleague.fails(&format!("hold {own}"), 1), &["only its submitter or an admin"]);
    has(&lab.member.fails(&format!("hold {first} {own}"), 1), &["nothing of it is queued", "is held until"]);
    lab.admin().ok(&format!("hold {imposed}"));
    lab.admin().ok(&format!("update {imposed} --priority low"));
    lab.member.ok(&format!("update {own} --priority low"));
    lab.team.kill_and_restart_server();
    lab.member.ok(&format!("update {own} --priority medium"));
    has(&lab.member.fails(&format!("update {imposed} --priority medium"), 1), &["to low; ask an admin"]);
    lab.admin().ok(&format!("update {imposed} --priority medium"));
    for priority in ["low", "medium"] {
        lab.member.ok(&format!("update {imposed} --priority {priority}"));
    }
    lab.team.server.write("gate", "");
    lab.member.ok("run --gpus 4 -- true");
    assert_eq!([&own, &imposed].map(|run| lab.member.status(run)["reason"].clone()), ["held"; 2]);
    has(&lab.member.ok(&format!("why {own}")), &["held by member", "towline release"]);
    has(&lab.member.fails(&format!("release {own} {imposed}"), 1), &["ask an admin"]);
    lab.admin().ok(&format!("release {imposed}"));
    lab.member.ok(&format!("wait {own} {imposed}"));
}

#[test]
fn a_target_sets_the_usual_and_the_greatest_duration() {
    let user = Sandbox::new();
    has(
        &user.fails("targets update local --max-duration 1h --default-max-duration 2h", 1),
        &["longer than `--max-duration`"],
    );
    let limit =
        |flags: &str| user.json(&format!("run --dry-run {flags} -- true"))["job"]["limits"]["max_duration"].clone();
    user.ok("targets update local --max-duration 1h --order age");
    assert_eq!([limit(""), limit("--max-duration 5m")], ["1h", "5m"]);
    has(&user.fails("run --max-duration 2h -- true", 125), &["`local` allows 1h at most"]);
    user.shell("echo '{kind: target, name: local, type: local, default_max_duration: 1s}' | $TOWLINE apply -f -");
    assert_eq!(user.finished(&user.submit("", "sleep 600"))["reason"], "max_duration");
}

#[test]
fn usage_is_counted_for_those_who_see_it_outlives_its_runs_and_can_be_simulated() {
    let lab = Lab::new("--gpu-price 3600");
    let runs =
        [(&lab.member, "--gpus 4"), (&lab.colleague, "--gpus 0.5 --max-duration 1h"), (&lab.outsider, "--gpus A100:1")];
    let runs = runs.map(|(user, flags)| user.submit(flags, GATE));
    lab.member.reaches(&runs[0], "running");
    until("the running one to count", || (lab.member.json("usage")[0]["gpu_hours_held"].as_f64()? > 0.0).then_some(()));
    lab.team.server.write("gate", "");
    lab.admin().ok(&format!("wait {}", runs.join(" ")));
    let (status, lines) = (lab.member.status(&runs[0]), lab.viewer.json("usage"));
    let at = |key: &str| status[key].as_str().unwrap().parse::<towline_core::Time>().unwrap().0 as f64 / 1000.0;
    let own = lines.as_array().unwrap().iter().find(|line| line["user"] == "member").unwrap();
    let seconds = 4.0 * (at("finished_at") - at("started_at"));
    for counted in [own["gpu_hours_held"].as_f64().unwrap() * 3600.0, own["cost_usd"].as_f64().unwrap()] {
        assert!((counted - seconds).abs() < 0.001, "{counted} for {seconds}");
    }
    assert_eq!(
        (lines.as_array().unwrap().len(), lab.admin().json("usage --by project,day").as_array().unwrap().len()),
        (2, 2)
    );
    has(&lab.admin().ok("usage --by target --csv"), &["target,gpu_hours_held,gpu_hours_busy,", "\nbox,0.0"]);
    let metrics = lab.call("GET /metrics", token(&lab.viewer), &Value::Null).body;
    has(&metrics, &["towline_month_starts{project=\"vision\",user=\"member\",target=\"box\"} 1\n"]);

    let jobs = lab.admin().ok("usage --jobs");
    has(
        &jobs,
        &[
            "submitted,duration,user,project,nodes,gpus,cpus,memory,gpu_type,max_duration\n0,",
            ",colleague,vision,1,0.5,1,",
            ",,3600\n",
            ",A100,\n",
        ],
    );
    lab.admin().write("../jobs.csv", jobs);
    lab.admin().write("../nodes.csv", "name,gpus,gpu_type,cpus,memory\nn1,4,A100,8,100000\n");
    assert_eq!(lab.admin().json("simulate ../jobs.csv --nodes ../nodes.csv")["all"]["never_started"], 0);
    lab.admin().ok(&format!("rm {}", runs.join(" ")));
    lab.team.kill_and_restart_server();
    assert_eq!(lab.viewer.json("usage"), lines);
}
