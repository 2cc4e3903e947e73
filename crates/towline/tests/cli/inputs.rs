//! A job's `inputs`, and fetching a part of its outputs.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use serde_json::json;

use crate::{
    lab::{Lab, token},
    sandbox::{GATE, Sandbox, has, quote, testbed},
    team::Team,
};

pub fn s3_keys() -> Vec<String> {
    let keys = ["AWS_ALLOW_HTTP=true", "AWS_ACCESS_KEY_ID=testing", "AWS_SECRET_ACCESS_KEY=testing"].map(String::from);
    keys.into_iter().chain([format!("AWS_ENDPOINT_URL={}", testbed("TESTBED_S3_URL"))]).collect()
}

#[test]
fn a_sweep_shares_one_copy_and_a_later_run_goes_to_the_node_that_has_it() {
    let team = Team::with_machines(2, "");
    let user = &team.laptop;
    user.shell("mkdir data; seq 100000 >data/a; echo 1 >data/b; $TOWLINE nodes drain m1");
    let inode = "-- 'test ! -e data; stat -c %i $TOWLINE_INPUTS_DIR/set/a'";
    let inodes = user.ok(&format!("run --input set=data --sweep N=1..3 {inode}"));
    user.ok("nodes resume m1");
    let again = user.ok(&format!("run --name again --input set=data {inode}"));
    assert_eq!((inodes, team.machine_of("again").name.as_str()), (again.repeat(3), "m2"));
    user.shell("echo 2 >data/b; $TOWLINE nodes drain m1");
    assert_eq!(user.ok(&format!("run --input set=data {inode}")), again);
}

#[test]
fn a_waiting_run_gets_its_input_as_it_was_and_cannot_change_it() {
    let user = Sandbox::new();
    user.write("../data/a", "submitted\n");
    let first = user.submit("--name first", GATE);
    let script =
        "cd $TOWLINE_INPUTS_DIR; (echo spoilt >>set/a || touch set/b || rm -f set/a) 2>/dev/null || :; cat set/* one/a";
    let run = user.submit("--input set=../data --input one=../data/a --input made=run:first", script);
    user.write("../data/a", "edited\n");
    assert_eq!(user.status(&run)["waits_for"], json!([first]));
    user.write("gate", "");
    user.ok(&format!("wait {run}"));
    assert_eq!(user.ok(&format!("logs {run}")), "submitted\nsubmitted\n");
}

#[test]
fn a_bad_input_is_refused_by_name() {
    let user = Sandbox::new();
    user.shell("mkdir ../broken; ln -s absent ../broken/link");
    user.fails("run --name failed -- 'exit 3'", 3);
    for (flag, words) in [
        ("--input data", "NAME=SOURCE"),
        ("--input a=nowhere", "nowhere cannot be used"),
        ("--input a=. --input a=..", "given twice"),
        ("--input a=../broken", "broken/link points at nothing"),
        ("--input a=run:failed", "may be half done"),
        ("--input a/b=.", "cannot name an input"),
        ("--input a=run:nobody", "nobody"),
        ("--input a=ftp://x/y", "s3://"),
        ("--environment setup.sh", "not a file in the workdir"),
        ("--resume-from a/b", "RUN/N"),
    ] {
        has(&user.fails(&format!("run {flag} -- true"), 125), &[words]);
    }
    user.ok("run --name made -- true");
    has(&user.towline("run --input a=run:made/absent -- true").err(), &["has no output `absent`"]);
}

#[test]
fn a_project_can_neither_read_nor_probe_anothers_data() {
    let lab = Lab::new("");
    lab.member.write("../data/a", "private\n");
    let run = lab.member.submit(
        "--input set=../data",
        "cp $TOWLINE_INPUTS_DIR/set/a $TOWLINE_OUTPUT_DIR; cp $TOWLINE_INPUTS_DIR/set/a $TOWLINE_CHECKPOINT_DIR",
    );
    let tree = lab.member.finished(&run)["lineage"]["inputs"][0]["hash"].as_str().unwrap().replace("blake3:", "");
    for flag in [format!("--input a=run:{run}"), format!("--resume-from {run}")] {
        lab.outsider.fails(&format!("run {flag} -- true"), 125);
        lab.colleague.ok(&format!("run {flag} -- true"));
    }
    let manifest = json!([{"path": "a", "size": 8, "hash": towline_files::Manifest::id(b"private\n")}]);
    let missing = |user: &Sandbox| lab.call("POST /api/v1/snapshots", token(user), &manifest).json()["missing"].clone();
    assert_eq!([missing(&lab.member), missing(&lab.outsider)], [json!([]), json!([0])]);
    let job = json!({"job": {"run": "true", "target": "box", "start_in": "empty", "inputs": {"a": "/a"}}, "inputs": {"a": tree}});
    has(&lab.call("POST /api/v1/runs", token(&lab.outsider), &job).body, &["missing_snapshot"]);
}

/// Answers as the Hub does for one private model, whose `main` is at the commit `abc`.
fn hub() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let head: Vec<String> =
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let first = json!([{"type": "directory", "path": "onnx", "size": 0}, {"type": "file", "path": "README.md", "size": 1}]);
            let second = json!([{"type": "file", "path": "onnx/a b.bin", "size": 7}]);
            let mut link = "";
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                _ if !head.iter().any(|line| line.ends_with("Bearer hf_private")) => (401, String::new()),
                "/api/models/lab/tiny/revision/main" => (200, json!({"sha": "abc"}).to_string()),
                "/api/models/lab/tiny/tree/abc?recursive=true" => {
                    link = "link: <https://hub.invalid/api/models/lab/tiny/tree/abc?recursive=true&cursor=2>; rel=\"next\"\r\n";
                    (200, first.to_string())
                }
                "/api/models/lab/tiny/tree/abc?recursive=true&cursor=2" => (200, second.to_string()),
                "/lab/tiny/resolve/abc/onnx/a%20b.bin" => (200, "weights".into()),
                _ => (404, String::new()),
            };
            let _ = write!(
                socket,
                "HTTP/1.1 {status} X\r\n{link}connection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    url
}

#[test]
fn a_model_comes_from_the_hub_at_the_commit_that_it_was_submitted_with() {
    let user = Sandbox::new().with("HF_ENDPOINT", &hub());
    let command = "run --name tuned --input base=hf://lab/tiny/onnx -- 'cat $TOWLINE_INPUTS_DIR/base/*'";
    has(&user.fails(command, 125), &["401", "HF_TOKEN"]);
    let user = user.with("HF_TOKEN", "hf_private");
    assert_eq!(user.ok(command), "weights");
    assert_eq!(user.status("tuned")["lineage"]["inputs"][0]["source"], "hf://lab/tiny@abc/onnx");
}

#[test]
#[ignore = "needs a testbed"]
fn a_bucket_is_read_without_cloud_tools_and_only_by_the_jobs_own_keys() {
    let team = Team::with_machines(1, "--artifact-store s3://outputs/inputs");
    let user = &team.laptop;
    user.ok(&format!("secrets set --target box {}", s3_keys().join(" ")));
    let run = user.submit("", "cd $TOWLINE_OUTPUT_DIR; mkdir set; seq 9000000 >set/large; echo echo ran >set/tool; chmod +x set/tool; touch set/empty");
    user.ok(&format!("wait {run}"));
    assert_eq!(team.server.shell("find $TOWLINE_HOME/node/outputs -type f"), "");
    let (url, keys) = (format!("s3://outputs/inputs/{run}/set"), "--secret AWS_ACCESS_KEY_ID,AWS_SECRET_ACCESS_KEY");
    let check = quote(
        "cd $TOWLINE_INPUTS_DIR; seq 9000000 | cmp - a/large; test -e a/empty; sh b/tool; c/tool; sh $OLDPWD/copy/tool",
    );
    let inputs =
        format!("--input a={url} --input b={url}/tool --input c=run:{run}/set --set 'files={{copy: \"{url}\"}}'");
    assert_eq!(user.ok(&format!("run {keys} {inputs} -- {check}")), "ran\nran\nran\n");
    user.towline(&format!("run --name keyless --input a={url}/tool -- 'cat $TOWLINE_INPUTS_DIR/a/tool'"));
    assert!(!user.towline("logs keyless").out().contains("ran"));
    has(&user.fails(&format!("run {keys} --input a={url}/absent -- true"), 125), &["no object there"]);
    assert_eq!(
        user.shell(&format!(
            "$TOWLINE outputs {run} --to ../got; seq 9000000 | cmp - ../got/set/large; ../got/set/tool"
        )),
        "ran"
    );
}

#[test]
fn a_part_of_the_outputs_is_fetched_with_its_holes_and_modes() {
    let team = Team::with_machines(1, "");
    let user = &team.laptop;
    let script = "cd $TOWLINE_OUTPUT_DIR; mkdir model logs; truncate -s 200M model/sparse; echo end >>model/sparse; echo echo ran >tool; chmod +x tool; echo x >logs/a";
    user.ok(&format!("run --name made -- {}", quote(script)));
    assert_eq!(
        user.shell(
            "$TOWLINE outputs made model/ ./tool --to ../got; cd ../got; ls -A | xargs; ./tool; tail -c 4 model/sparse"
        ),
        "model tool\nran\nend"
    );
    for kilobytes in
        [user.shell("du -sk ../got | cut -f 1"), team.server.shell("du -sk $TOWLINE_HOME/node/outputs | cut -f 1")]
    {
        assert!(kilobytes.parse::<u64>().unwrap() < 1024, "{kilobytes}");
    }
    has(&user.fails("outputs made absent", 1), &["no file at absent", "--list"]);
}

#[test]
fn a_path_through_a_link_gives_what_that_points_at() {
    for user in [&Sandbox::new(), &Team::with_machines(1, "").laptop] {
        let script = "cd $TOWLINE_OUTPUT_DIR; mkdir one two; echo w >two/w; echo v >v; ln -s ../v two/v; ln -s two best; touch one/w";
        user.ok(&format!("run --name made -- {}", quote(script)));
        assert_eq!(user.ok("run --input a=run:made/best -- 'cat $TOWLINE_INPUTS_DIR/a/*'"), "v\nw\n");
        assert_eq!(
            user.shell("$TOWLINE outputs made best --to ../got; test ! -e ../got/one; cat ../got/best/*"),
            "v\nw"
        );
    }
}

#[test]
fn one_file_that_cannot_be_fetched_holds_no_other_back_and_the_next_try_goes_on() {
    let user = Sandbox::new();
    user.ok("run --name made -- 'cd $TOWLINE_OUTPUT_DIR; seq 1000 >a; seq 100000 >b; seq 3000 >c'");
    // The limit on a file's size stands for a disk that fills.
    has(
        &user.shell("trap '' XFSZ; ulimit -f 100; $TOWLINE outputs made --to ../got 2>&1 || echo failed"),
        &["b has not come", "failed"],
    );
    let inodes = user.shell("cd ../got; test ! -e b; stat -c %i a c");
    assert_eq!(
        user.shell("$TOWLINE outputs made --to ../got; cd ../got; seq 100000 | cmp - b; stat -c %i a c"),
        inodes
    );
    assert_eq!(user.shell("ls -A ../got | xargs"), "a b c");
}

#[test]
fn the_upload_of_a_large_file_goes_on_from_where_it_broke() {
    let user = Sandbox::new();
    user.shell("mkdir ../set; seq 6000000 >../set/big");
    let job = "run --input set=../set -- 'cksum <$TOWLINE_INPUTS_DIR/set/big'";
    let expected = user.ok(job);
    let manifest = user.shell("grep -l big $TOWLINE_HOME/node/*/whole/*");

    let other = Sandbox::new();
    other.shell(&format!("cp -r {} ..; $TOWLINE ps", user.path("../set").display()));
    let curl = "curl -s --unix-socket $TOWLINE_HOME/towline.sock";
    let begin = || -> serde_json::Value {
        serde_json::from_str(&other.shell(&format!("{curl} --data-binary @{manifest} http://x/api/v1/snapshots")))
            .unwrap()
    };
    let id = begin()["id"].take();
    other.shell(&format!(
        "(echo [0]; head -c 9M ../set/big) | {curl} -T - http://x/api/v1/snapshots/{}",
        id.as_str().unwrap()
    ));
    assert_eq!(begin()["received"], 9 << 20);
    other.ok("server stop");
    other.ok("ps");
    assert_eq!(begin()["received"], 9 << 20);
    assert_eq!(other.ok(job), expected);
    assert_eq!(other.shell("ls -A $TOWLINE_HOME/node/*/drafts"), "");
}
