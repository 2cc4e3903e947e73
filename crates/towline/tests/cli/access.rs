//! A server on a port: tokens, TLS, logins, and agents.

use crate::{
    sandbox::{Sandbox, has},
    team::Team,
};

#[test]
fn a_login_is_remembered_until_its_token_is_revoked() {
    let team = Team::new("--tls");
    let (token, other) = (team.laptop.ok("tokens create ci"), Sandbox::new());
    has(
        &other.fails(&format!("login {} --token tlu_wrong.{}", team.url, token.trim().split('.').nth(1).unwrap()), 1),
        &["wrong, revoked or expired"],
    );
    other.shell(&format!("echo {} | $TOWLINE login {}", token.trim(), team.url));
    assert_eq!(other.json("server status")["url"], team.url);
    has(&team.laptop.ok("tokens list"), &["admin", "ci"]);
    team.laptop.ok("tokens delete ci");
    has(&other.fails("ps", 1), &["revoked"]);
    other.ok("logout");
    other.fails("server status", 1);
}

#[test]
fn a_token_goes_only_to_the_certificate_that_it_names() {
    let (team, impostor) = (Team::new("--tls"), Team::new("--tls"));
    let misled =
        |url: &str| Sandbox::new().with("TOWLINE_TOKEN", &team.laptop.env["TOWLINE_TOKEN"]).with("TOWLINE_SERVER", url);
    has(&misled(&impostor.url).fails("ps", 1), &["not the one that the token names"]);
    has(&misled("http://server.invalid:7433").fails("ps", 1), &["plain HTTP", "TOWLINE_INSECURE_HTTP"]);

    let home = team.server.home().display().to_string();
    let given = Team::new(&format!("--tls-cert {home}/tls-cert.pem --tls-key {home}/tls-key.pem"));
    assert_eq!(given.laptop.json("server status")["fingerprint"], team.laptop.json("server status")["fingerprint"]);
    let mismatched = format!(
        "server start --listen 0 --tls-cert {home}/tls-cert.pem --tls-key {}/tls-key.pem",
        impostor.server.home().display()
    );
    has(&Sandbox::new().fails(&mismatched, 1), &["is not the key of"]);
}

#[test]
fn local_is_off_unless_it_is_turned_on_and_then_gets_shipped_code() {
    let team = Team::new("");
    has(&team.laptop.fails("run --target local -- true", 125), &["`local` is off"]);
    assert_eq!(team.laptop.ok("nodes --json").trim(), "[]");
    let team = Team::new("--local");
    team.laptop.write("file", "shipped\n");
    let output = team.laptop.ok("run --target local -- 'cat file; echo $PWD [$TOWLINE_TOKEN]'");
    has(&output, &["shipped\n", "/node/work/", "[]"]);
}

#[test]
fn a_code_works_once_and_expires_and_a_node_can_be_revoked() {
    let mut team = Team::with_machines(1, "");
    let join = |code: &str| format!("agent --server {} --code {code}", team.url);
    let (code, place) = (team.code("box"), Sandbox::new());
    place.spawn(&join(&code)).stderr.shows("connected to");
    place.spawn(&join(&code)).stderr.shows("connected to");
    has(&Sandbox::new().fails(&join(&code), 1), &["used or expired"]);
    let brief = team.laptop.ok("targets registration-code create --target box --expires-in 1ms");
    has(&Sandbox::new().fails(&join(brief.trim()), 1), &["used or expired"]);
    assert_eq!(team.laptop.json("targets show box")["nodes"], 2);

    team.laptop.ok("nodes revoke m1");
    let done = team.machines[0].agent.take().unwrap().done();
    assert!(done.code == 1 && done.err().contains("revoked"), "{}", done.err());
}

#[test]
fn the_agent_installs_itself_as_a_unit() {
    let team = Team::with_machines(0, "");
    let place = Sandbox::new();
    place.install("systemctl", "echo \"$@\" >>\"$HOME/work/calls\"");
    place.ok(&format!("agent --server {} --code {} --install user", team.url, team.code("box")));
    assert_eq!(place.read("calls"), "--user daemon-reload\n--user enable --now towline-agent.service");
    let unit = place.read("../.config/systemd/user/towline-agent.service");
    has(&unit, &["towline\" agent\n", "KillMode=process", "TOWLINE_GPUS=A100:4"]);
    assert!(!unit.contains("tla_") && !unit.contains("tlc_"));
    place.spawn("agent").stderr.shows("connected to");
}

#[test]
fn a_projects_secret_wins_and_setting_again_rotates() {
    let team = Team::with_machines(1, "");
    let seen = |flags: &str| team.laptop.ok(&format!("run --secret KEY {flags} -- 'echo $KEY | rev'"));
    team.laptop.ok("secrets set --target box KEY=a=1");
    team.laptop.shell("printf 'b2\\n' | $TOWLINE secrets set --project vision KEY");
    assert_eq!([seen(""), seen("--project vision")], ["1=a\n", "2b\n"]);
    team.laptop.shell("printf '\\xef\\xbb\\xbfKEY=\"c3\"\\r\\n' | $TOWLINE secrets set --target box");
    team.laptop.ok("secrets delete --project vision KEY");
    assert_eq!(seen("--project vision"), "3c\n");
    assert_eq!(team.laptop.json("secrets list --target box")[0]["name"], "KEY");
    has(&team.laptop.fails("secrets set KEY=x", 1), &["--target", "--project"]);
    assert!(!team.laptop.fails("secrets set --target box 9-oops-a-value=x", 1).contains("oops"));

    team.laptop.fails("run --name later --secret LATER -- true", 125);
    team.laptop.ok("secrets set --target box LATER=now");
    team.laptop.ok("retry later");
    team.laptop.ok("wait later");
}
