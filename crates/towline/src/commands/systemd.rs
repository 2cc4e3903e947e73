//! `agent --install`: the agent as a systemd unit.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, ensure};
use towline_api::Home;

use super::Exit;
use crate::{
    args::{UnitScope, variable},
    daemon, output,
};

const UNIT: &str = "towline-agent.service";

pub fn install(home: &Home, scope: UnitScope) -> Exit {
    let is_system = scope == UnitScope::System || scope == UnitScope::Auto && nix::unistd::geteuid().is_root();
    let config = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    let folder = if is_system {
        "/etc/systemd/system".into()
    } else {
        config.context("there is no home folder for the unit")?.join("systemd/user")
    };
    let path = folder.join(UNIT);
    let unit = unit(home, is_system)?;
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(&path, unit))
        .with_context(|| format!("cannot write {}", path.display()))?;
    let user = (!is_system).then_some("--user");
    for arguments in [&["daemon-reload"][..], &["enable", "--now", UNIT]] {
        let done = Command::new("systemctl").args(user).args(arguments).status();
        ensure!(
            done.is_ok_and(|status| status.success()),
            "{} is written, but `systemctl {}` failed; without systemd, run `towline agent` itself",
            path.display(),
            arguments.join(" ")
        );
    }
    output::say(format!("the agent runs as {}", path.display()));
    if !is_system {
        output::say("to keep it running while you are logged out, run `loginctl enable-linger`");
    }
    Ok(0)
}

fn unit(home: &Home, is_system: bool) -> anyhow::Result<String> {
    let quoted = |text: &str| {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('\n', "\\n"))
    };
    let mut variables = daemon::settings();
    variables
        .extend(["PATH", "HOME", "DOCKER_HOST"].into_iter().filter_map(|name| Some((name.into(), variable(name)?))));
    variables.insert("TOWLINE_HOME".into(), home.path().display().to_string());
    let variables: Vec<String> =
        variables.iter().map(|(name, value)| format!("Environment={}", quoted(&format!("{name}={value}")))).collect();
    Ok(format!(
        "[Unit]
Description=Towline agent
Wants=network-online.target
After=network-online.target

[Service]
ExecStart={} agent
{}
Restart=on-failure
RestartSec=5
# Its credential has been revoked, or its settings are wrong.
RestartPreventExitStatus=1
# Jobs outlive the agent, and one that runs out of memory does not take the others along.
KillMode=process
OOMPolicy=continue
LimitMEMLOCK=infinity
LimitNOFILE=65536:524288
TasksMax=infinity

[Install]
WantedBy={}
",
        quoted(&std::env::current_exe()?.to_string_lossy()),
        variables.join("\n"),
        if is_system { "multi-user.target" } else { "default.target" }
    ))
}
