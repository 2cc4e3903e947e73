//! Sweeps that look for their best member.

use serde_json::{Value, json};

use crate::{
    sandbox::{Done, Sandbox, example, has, quote, testbed, until},
    team::Team,
};

fn column(members: &Value, pointer: &str) -> Vec<Value> {
    members.as_array().unwrap().iter().map(|member| member.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn members_are_ranked_by_their_last_value_and_the_winner_stands_for_the_sweep() {
    let user = Sandbox::new();
    let script = r#"printf '{"step": 1, "acc": 9}\n{"step": 2, "acc": %s}\n' $ACC >>$TOWLINE_METRICS; echo $ACC >$TOWLINE_OUTPUT_DIR/model"#;
    let sweep = user.submit("--name grid --sweep ACC=0.5,NaN,0.75,-1 --maximize acc", script);
    assert_eq!(user.ok("run --input best=run:grid -- 'cat $TOWLINE_INPUTS_DIR/best/model'"), "0.75\n");
    let members = user.json("ps grid");
    assert_eq!(column(&members, "/params/ACC"), ["0.75", "0.5", "-1", "NaN"]);
    assert_eq!(column(&members, "/score/value"), [json!(0.75), json!(0.5), json!(-1.0), Value::Null]);
    assert_eq!(json!(user.ok("best grid").trim()), members[0]["id"]);
    assert_eq!(user.status(&sweep)["best"], members[0]["id"]);
    let table = user.ok("ps grid");
    let words = |line: usize| table.lines().nth(line).unwrap().split_whitespace().skip(1).take(5).collect::<Vec<_>>();
    assert_eq!(
        [words(0), words(1)],
        [["NAME", "STATE", "acc", "STEP", "ACC"], ["grid-3", "succeeded", "0.75", "2", "0.75"]]
    );
    assert_eq!(user.shell("$TOWLINE outputs $($TOWLINE best grid) --to ../got; cat ../got/grid-3/model"), "0.75");
    assert_eq!(user.ok("run --input one=run:grid/model -- 'cat $TOWLINE_INPUTS_DIR/one/*'"), "0.75\n");

    user.ok("retention --logs 1s");
    until("the logs to go", || (user.ok("gc"), user.shell("ls $TOWLINE_HOME/logs")).1.is_empty().then_some(()));
    assert_eq!(column(&user.json("ps grid"), "/score"), column(&members, "/score"));
    assert_eq!(user.ok("run --input best=run:grid -- 'cat $TOWLINE_INPUTS_DIR/best/model'"), "0.75\n");

    user.fails(
        &format!("run --name flawed --sweep ACC=1,2 --maximize acc -- {}", quote(&format!("{script}; [ $ACC = 1 ]"))),
        1,
    );
    assert_eq!(user.ok("run --input best=run:flawed -- 'cat $TOWLINE_INPUTS_DIR/best/model'"), "1\n");

    let misspelt = user.towline("run --name typo --sweep N=1,2 --minimize los -- true");
    has(&misspelt.err(), &["no member of typo", "`los`"]);
    has(&user.fails("best typo", 1), &["`los`"]);
    has(&user.fails("run --input best=run:typo -- true", 125), &["has no winner"]);
    has(&user.fails("best grid-1", 1), &["is a member"]);
}

#[test]
fn members_that_fall_behind_are_stopped_and_do_not_fail_the_sweep() {
    let team = Team::with_machines(1, "");
    let user = &team.laptop;
    // The first two end by themselves. Any other that is not stopped fails the test by its time limit.
    // Members that take no time would be sent ahead, and might then start in any order.
    let script = r#"sleep 0.2; for step in 1 2 3; do echo "{\"step\": $step, \"loss\": $LOSS}" >>$TOWLINE_METRICS; [ $LOSS -lt 3 ] || sleep 600; done"#;
    let sweep = user.submit("--name grid --sweep LOSS=2,1,7,8 --max-parallel 1 --minimize loss --early-stop", script);
    let status = user.finished(&sweep);
    assert_eq!([&status["state"], &status["counts"]["stopped_early"]], [&json!("succeeded"), &json!(2)]);
    assert_eq!(
        column(&user.json("ps grid"), "/reason"),
        [Value::Null, Value::Null, json!("early_stop"), json!("early_stop")]
    );
    has(&user.ok("why grid-4"), &["stopped early", "was 8, and 3 of 4 members did better"]);
    has(&user.fails("retry grid", 1), &["nothing to retry"]);
    user.ok("outputs grid --to ../got");
}

#[test]
fn a_sweep_lists_its_combinations_or_draws_them() {
    let user = Sandbox::new();
    user.write("pairs.yaml", "run: echo $LR $SIZE $SEED\nsweep:\n- {LR: 1e-4, SIZE: 8}\n- {SIZE: 16, LR: 0.10}\n");
    assert_eq!(user.ok("run pairs.yaml --sweep SEED=1..2"), "1e-4 8 1\n1e-4 8 2\n0.10 16 1\n0.10 16 2\n");
    has(&user.fails("run pairs.yaml --sweep LR=1,2", 125), &["in the file's combinations"]);
    user.write("odd.yaml", "run: 'true'\nsweep: [{A: 1, B: 2}, {A: 2}]\n");
    has(&user.fails("validate odd.yaml", 1), &["odd.yaml:2:23", "only some combinations have `B`"]);

    user.write("drawn.yaml", "run: echo $LR $KIND\nsamples: 12\nsweep: {LR: {log: [1e-5, 1e-2]}, KIND: [a, b]}\n");
    let (first, second) = (user.ok("run drawn.yaml"), user.ok("run drawn.yaml --sweep 'LR=uniform(2,3)' --samples 3"));
    let rates =
        |lines: &str| lines.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect::<Vec<f64>>();
    assert!(rates(&first).len() == 12 && rates(&first).iter().all(|rate| (1e-5..=1e-2).contains(rate)), "{first}");
    assert!(rates(&second).len() == 3 && rates(&second).iter().all(|rate| (2.0..=3.0).contains(rate)), "{second}");
    assert_ne!(user.ok("run drawn.yaml"), first);
    for (flags, words) in [
        ("--sweep 'X=log(1,2)'", "say how many with `samples`"),
        ("--sweep X=1,2 --samples 3", "from 1 to 2"),
        ("--sweep X=1,2 --early-stop", "needs an objective"),
        ("--minimize loss", "is for a sweep"),
    ] {
        has(&user.fails(&format!("run {flags} -- true"), 125), &[words]);
    }
}

#[test]
#[ignore = "needs a testbed"]
fn the_example_with_optuna_names_the_best_of_its_runs() {
    let user = Sandbox::new().with("EPOCHS", "1");
    let user = {
        let path = format!("{}:{}", testbed("TESTBED_PYTHON_BIN"), user.env["PATH"]);
        user.with("PATH", &path)
    };
    user.shell(&format!("cp {}/* .", example("search")));
    let done: Done = crate::python::python(&user).args(["with_optuna.py", "2"]).output().unwrap().into();
    assert_eq!(done.code, 0, "{}", done.err());
    let accuracy = |run: &str| user.json(&format!("metrics {run} acc"))[0]["last"].as_f64().unwrap();
    let best = accuracy(done.out().split(' ').next().unwrap());
    assert!(best >= accuracy("trial-0").max(accuracy("trial-1")), "{}", done.out());
    user.ok("validate towline.yaml");
}
