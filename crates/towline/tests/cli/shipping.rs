//! Code on its way to a node, and outputs on their way back.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
};

use crate::{
    sandbox::{Sandbox, has, testbed, until},
    team::Team,
};

const COMMIT: &str = "git -c user.name=t -c user.email=t@example.com commit -q";

#[test]
fn what_is_shipped_is_what_git_would_keep() {
    let team = Team::with_machines(1, "");
    let laptop = &team.laptop;
    for path in [
        "a.json",
        "keep.json",
        "data/x",
        "src/data/y",
        "src/n.log",
        "src/deep/n.log",
        "top.log",
        "forced/f.json",
        ".hidden",
        "big/z",
    ] {
        laptop.write(path, path);
    }
    laptop.write(".gitignore", "*.json\n!keep.json\ndata/*\n");
    laptop.write("src/.gitignore", "*.log\r\n");
    laptop.shell("git init -q; git add -f forced/f.json; chmod +x .hidden");
    assert_eq!(laptop.ok("files").trim(), laptop.shell("git ls-files -co --exclude-standard | LC_ALL=C sort"));
    laptop.write(".towlineignore", "\u{feff}big/\n");
    let listed = laptop.ok("files");
    assert!(!listed.contains("big/z"));
    assert_eq!(laptop.ok("run -- 'test -x .hidden; find . -type f | cut -c3- | LC_ALL=C sort'"), listed);
}

#[test]
fn links_travel_as_links() {
    let team = Team::with_machines(1, "");
    team.laptop.write("src/real", "inner\n");
    team.laptop.write("../private", "outside\n");
    team.laptop.shell("ln -s src/real near; ln -s $PWD/src/real src/whole; ln -s ../private out; ln -s nothing dangling; ln -s loop loop; ln -s . self");
    let done = team
        .laptop
        .towline("run -- 'cat near; readlink src/whole out dangling loop; cat self/src/whole; test ! -e out'");
    assert_eq!((done.code, done.out().as_str()), (0, "inner\n.././src/real\n../private\nnothing\nloop\ninner\n"));
    assert_eq!(done.err().matches("warning: out is a link").count(), 1);
    assert_eq!(done.err().matches("is a link").count(), 1);
}

#[test]
fn too_much_is_refused_before_anything_is_sent_and_a_home_is_not_shipped_unasked() {
    let team = Team::with_machines(1, "");
    team.laptop.shell("mkdir data; truncate -s 2G data/set.bin");
    has(&team.laptop.fails("run -- true", 125), &["2 GiB", "the most is 1 GiB", "data/", ".towlineignore"]);
    assert_eq!(team.server.shell("find $TOWLINE_HOME -path '*snapshots/*' -type f"), "");
    assert_eq!(
        team.laptop.shell("cd; $TOWLINE run -- ls -A 2>&1 | grep -v -e towline: -e GPU | grep -c 'not shipped unless'"),
        "1"
    );
}

#[test]
fn each_run_gets_the_code_as_it_was_whatever_the_last_one_did_to_its_copy() {
    let team = Team::with_machines(1, crate::team::APART);
    let laptop = &team.laptop;
    laptop.shell("mkdir many; for n in $(seq 80); do echo $n >many/$n; done; echo old >file");
    let stored = || team.machines[0].place.shell("ls $TOWLINE_HOME/agent/users/admin/snapshots/files | wc -l");
    let show = "run --name show -- 'cat file many/7; ls | xargs'";
    assert_eq!((laptop.ok(show).as_str(), stored().as_str()), ("old\n7\nfile many\n", "81"));
    for meddling in [
        "echo bad >file",
        "cp -p many/8 many/7",
        "cp -p file ../was; sleep 0.05; echo bad >file; touch -r ../was file",
        "rm file",
        "mkdir __pycache__; touch __pycache__/x",
        "echo result >extra",
    ] {
        laptop.ok(&format!("run -- '{meddling}'"));
        assert_eq!(laptop.ok(show), "old\n7\nfile many\n", "{meddling}");
    }
    assert_eq!(team.machines[0].place.shell("cat $TOWLINE_HOME/agent/users/admin/work/*/extra"), "result");
    laptop.shell("echo new >file; rm many/9; mkdir many/9");
    assert_eq!((laptop.ok(show).as_str(), stored().as_str()), ("new\n7\nfile many\n", "82"));
}

#[test]
fn nothing_is_shipped_to_local_in_any_letter_case() {
    let user = Sandbox::new();
    user.write("file", "code");
    assert_eq!(user.ok("run --target Local -- pwd -P").trim(), user.shell("pwd -P"));
}

#[test]
fn code_that_the_server_has_lost_is_sent_again() {
    let mut team = Team::with_machines(0, "");
    team.laptop.write("file", "code");
    let first = team.laptop.submit("", "cat file");
    team.server.shell("rm $TOWLINE_HOME/node/snapshots/files/*");
    let second = team.laptop.submit("", "cat file");
    team.join("box", Sandbox::new());
    for run in [first, second] {
        assert_eq!(team.laptop.ok(&format!("logs -f {run}")), "code");
    }
}

#[test]
fn gc_keeps_the_code_of_runs_that_can_still_be_retried() {
    let team = Team::with_machines(1, "");
    for name in ["kept", "gone"] {
        team.laptop.write("file", name.repeat(1000));
        team.laptop.fails(&format!("run --name {name} -- false"), 1);
    }
    team.laptop.ok("rm gone");
    team.server.shell("touch -d yesterday $TOWLINE_HOME/node/snapshots/whole/*");
    assert!(team.laptop.json("gc")["freed_bytes"].as_u64() > Some(4000));
    assert_eq!(team.server.shell("cat $TOWLINE_HOME/node/snapshots/files/*"), "kept".repeat(1000));
}

#[test]
fn gc_that_waits_for_a_backup_keeps_the_code_of_runs_that_came_meanwhile() {
    let team = Team::with_machines(0, "");
    team.laptop.ok("gc");
    let backup = File::open(team.server.home().join("node/snapshots/lock")).unwrap();
    backup.lock_shared().unwrap();
    let (mut gc, inode) = (team.laptop.spawn("gc"), format!(":{} ", backup.metadata().unwrap().ino()));
    let waits = |lock: &str| lock.contains("->") && lock.contains(&inode);
    until("it to wait", || fs::read_to_string("/proc/locks").unwrap().lines().any(waits).then_some(()));
    team.laptop.write("file", "code");
    team.laptop.submit("", "cat file");
    team.server.shell("touch -d yesterday $TOWLINE_HOME/node/snapshots/whole/*");
    backup.unlock().unwrap();
    assert_eq!((gc.code(), team.server.shell("cat $TOWLINE_HOME/node/snapshots/files/*")), (0, "code".into()));
}

#[test]
fn git_gives_a_real_checkout_of_the_commit_that_was_meant() {
    let (team, origin) = (Team::with_machines(1, crate::team::ONE_ACCOUNT), Sandbox::new());
    let first = origin.shell(&format!("git init -qb main; echo 1 >f; git add f; {COMMIT} -m 1; git rev-parse HEAD"));
    let job = |reference: &str| {
        team.laptop.write(
            "towline.yaml",
            format!("git: {{url: {}, ref: {reference}}}\nrun: git rev-parse HEAD", origin.path("").display()),
        )
    };
    job("main");
    team.laptop.ok("nodes drain m1");
    let run = team.laptop.ok("run -d");
    origin.shell(&format!("echo 2 >f; {COMMIT} -am 2"));
    team.laptop.ok("nodes resume m1");
    assert_eq!(team.laptop.ok(&format!("logs -f {run}")).trim(), first);
    assert_eq!(team.laptop.status(&run)["git"]["commit"], first);
    assert_eq!(team.machines[0].place.shell("ls $TOWLINE_HOME/agent/work"), "");
    job("no-such-branch");
    has(&team.laptop.fails("run", 125), &["could not check out no-such-branch"]);
}

#[test]
fn outputs_never_lead_out_of_their_folder() {
    let team = Team::with_machines(1, "");
    let laptop = &team.laptop;
    let key = team.server.home().join("key");
    laptop
        .ok(&format!("run --name sly -- 'cd $TOWLINE_OUTPUT_DIR; ln -s {} key; mkdir d; echo x >d/f'", key.display()));
    laptop.shell("mkdir got elsewhere; ln -s ../elsewhere got/d; echo mine >got/mine");
    laptop.ok("outputs sly --to got");
    assert_eq!(laptop.shell("test -L got/key; cat got/d/f got/mine; ls elsewhere"), "x\nmine");
    for path in ["key", "../../../key"] {
        assert_eq!(crate::api::http(&team.server, &format!("GET /api/v1/runs/sly/output?path={path}"), "").0, 404);
    }
    has(&laptop.fails("run --output ../up -- true", 125), &["not in the workdir"]);
}

#[test]
fn one_odd_output_holds_up_no_other_and_what_did_not_arrive_is_fetched_later() {
    let team = Team::with_machines(1, crate::team::APART);
    let laptop = &team.laptop;
    laptop.write(
        "odd.sh",
        "echo 1 >twice; cd $TOWLINE_OUTPUT_DIR; echo 2 >twice; echo m >model; echo x >$(printf 'bad\\377')",
    );
    has(
        &laptop.towline("run --name odd --output twice -- sh odd.sh").err(),
        &["not UTF-8", "twice stays in the workdir"],
    );
    has(&laptop.fails("outputs odd --to ../got", 1), &["not all outputs"]);
    assert_eq!(laptop.shell("cat ../got/*"), "m\n2");
    assert_eq!(team.machines[0].place.shell("cat $TOWLINE_HOME/agent/users/admin/outputs/*/bad*"), "x");

    team.server.shell("cd $TOWLINE_HOME/node; mv outputs aside; touch outputs");
    has(&laptop.towline("run --name late -- 'echo m >$TOWLINE_OUTPUT_DIR/model'").err(), &["succeeded", "left on m1"]);
    team.server.shell("cd $TOWLINE_HOME/node; rm outputs; mv aside outputs");
    has(&laptop.ok("outputs late --list"), &["model"]);
}

fn outputs_go_to_a_bucket(url: &str, secrets: &str, wrong: &str) {
    let team = Team::with_machines(2, &format!("--artifact-store {url}"));
    let laptop = &team.laptop;
    laptop.ok(&format!("secrets set --target box {secrets}"));
    let job = "--output model -- 'mkdir model; seq 3000000 >\"model/w $TOWLINE_NODE_RANK%é\"'";
    laptop.ok(&format!("run --name up --nodes 2 {job}"));
    assert!(laptop.status("up")["output_dir"].as_str().unwrap().starts_with(url));
    assert_eq!(team.server.shell("find $TOWLINE_HOME/node/outputs -type f"), "");
    laptop.ok("outputs up --to ../got");
    laptop.shell("seq 3000000 | cmp - '../got/model/w 0%é'; seq 3000000 | cmp - '../got/node-1/model/w 1%é'");

    laptop.ok(&format!("targets update box --artifact-store {wrong}"));
    has(&laptop.towline(&format!("run --name kept {job}")).err(), &["succeeded", "outputs are on the server"]);
    has(&laptop.ok("outputs kept --list"), &["model/w 0%é"]);
}

#[test]
#[ignore = "needs a testbed"]
fn outputs_go_to_s3() {
    let endpoint = testbed("TESTBED_S3_URL");
    let secrets = format!(
        "AWS_ENDPOINT_URL={endpoint} AWS_ALLOW_HTTP=true AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing"
    );
    outputs_go_to_a_bucket("s3://outputs/team", &secrets, "s3://no-such-bucket");
}

#[test]
#[ignore = "needs a testbed"]
fn outputs_go_to_azure() {
    let (endpoint, key) = (testbed("TESTBED_AZURE_URL"), testbed("TESTBED_AZURE_KEY"));
    let secrets = format!(
        "AZURE_STORAGE_ENDPOINT={endpoint} AZURE_ALLOW_HTTP=true AZURE_STORAGE_ACCOUNT_NAME=testbed AZURE_STORAGE_ACCOUNT_KEY={key}"
    );
    outputs_go_to_a_bucket("az://outputs", &secrets, "az://no-such-bucket");
}
