//! Targets: named groups of machines that work is sent to.

use indexmap::IndexMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    BadValue, Period, Time,
    check::check_image,
    job::is_default,
    keywords,
    name::{check_name, check_variable},
    words::{list, quoted},
};

const DEFAULT_CHECK_IN: Period = Period::seconds(10);
const DEFAULT_CHECKPOINT_EVERY: Period = Period::seconds(600);
/// A node is offline after this many check-ins' time without a word.
pub const MISSED_CHECK_INS: u64 = 3;

keywords! {
    #[derive(Default)]
    TargetType, "type of target that this version has" {
        #[default]
        Dedicated = "dedicated",
        Ssh = "ssh",
        Local = "local",
    }
}

keywords! {
    Engine, "container engine" {
        Docker = "docker",
        Podman = "podman",
        Apptainer = "apptainer",
        Singularity = "singularity",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub id: String,
    pub created_at: Time,
    pub settings: Settings,
}

/// What an admin says about a target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: TargetType,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    /// As `ssh` takes them.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// On the server's machine.
    #[serde(skip_serializing_if = "is_default")]
    pub ssh_config: Option<String>,
    /// Where an SSH host keeps code, checkpoints and logs.
    #[serde(skip_serializing_if = "is_default")]
    pub folder: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: IndexMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
    #[serde(skip_serializing_if = "is_default")]
    pub artifact_store: Option<String>,
    /// The network that the nodes of a run talk over.
    #[serde(skip_serializing_if = "is_default")]
    pub network: Option<IpNet>,
    #[serde(skip_serializing_if = "is_default")]
    pub check_in: Option<Period>,
    /// How long a job may run out of contact, after which it is killed and may be started elsewhere.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Period>,
    /// Zero for never.
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoint_every: Option<Period>,
}

impl Settings {
    pub fn check_in(&self) -> Period {
        self.check_in.unwrap_or(DEFAULT_CHECK_IN)
    }

    pub fn checkpoint_every(&self) -> Option<Period> {
        Some(self.checkpoint_every.unwrap_or(DEFAULT_CHECKPOINT_EVERY)).filter(|every| every.0 > 0)
    }

    pub fn is_local(&self) -> bool {
        self.kind == TargetType::Local
    }

    pub fn check(&self) -> Result<(), BadValue> {
        let need = |holds: bool, message: String| if holds { Ok(()) } else { Err(BadValue(message)) };
        check_name(&self.name)?;
        self.env.keys().try_for_each(|name| check_variable(name))?;
        let is_reserved =
            |name: &&String| crate::launch::RUN_VARIABLES.contains(&name.as_str()) || *name == "CUDA_VISIBLE_DEVICES";
        self.env
            .keys()
            .find(is_reserved)
            .map_or(Ok(()), |name| need(false, format!("Towline sets `{name}` for each run; leave it out")))?;
        self.image.as_deref().map_or(Ok(()), check_image)?;
        if self.kind == TargetType::Ssh {
            need(!self.hosts.is_empty(), "an ssh target needs a host; add `--host NAME`".into())?;
        } else {
            let plain = self.hosts.is_empty() && self.ssh_config.is_none() && self.folder.is_none();
            need(plain, "hosts, `ssh_config` and `folder` are for SSH; add `--type ssh`, or leave them out".into())?;
        }
        for (place, host) in self.hosts.iter().enumerate() {
            let plain = !host.is_empty()
                && !host.starts_with('-')
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@.:_-/[]%+".contains(&byte));
            need(plain, format!("{} is not a host; write it as for ssh, such as gpu-1 or me@10.0.0.5", quoted(host)))?;
            need(!self.hosts[..place].contains(host), format!("{} is listed twice; take one out", quoted(host)))?;
        }
        for path in self.folder.iter().chain(&self.ssh_config) {
            need(
                path.starts_with('/') && !path.contains(char::is_control),
                format!("{} is not a whole path; begin it with /", quoted(path)),
            )?;
        }
        if let Some(url) = &self.artifact_store {
            let schemes = ["s3://", "gs://", "az://"];
            let known = schemes.iter().any(|scheme| url.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty()))
                && !url.contains(['@', '?']);
            need(
                known,
                format!(
                    "the artifact store must be a bucket's URL that begins with {}, without keys in it",
                    list(schemes, "or")
                ),
            )?;
        }
        let remote_only = self.lease.is_some() || self.check_in.is_some() || self.checkpoint_every.is_some();
        need(
            !(self.is_local() && remote_only),
            "`local` is never out of contact; leave out `lease`, `check_in` and `checkpoint_every`".into(),
        )?;
        need((100..=3_600_000).contains(&self.check_in().0), "`check_in` must be from 100ms to 1h".into())?;
        let least = Period(self.check_in().0 * (MISSED_CHECK_INS + 1));
        need(
            self.lease.is_none_or(|lease| lease >= least),
            format!("a lease under {least} would end healthy jobs; raise it, or lower `check_in`"),
        )
    }
}
