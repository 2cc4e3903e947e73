//! What jobs and targets say to NVIDIA Run:ai.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    BadValue,
    batch::Flaw,
    job::is_default,
    kubernetes::check_object_name,
    options::{Patch, options},
    words::quoted,
};

/// The target's secret that holds `app_secret`. No job can be given it.
pub const APP_SECRET: &str = "app-secret";

options! {
    /// These apply on a Run:ai target, and nowhere else.
    RunAi {
        replaced: {
            /// Default: Run:ai's own for a training, or the one named like the job's `priority`.
            priority_class: Option<String>,
            /// Only preemptible work may go past the project's quota.
            preemptible: Option<bool>,
            node_type: Option<String>,
            /// What a scenario's tests get.
            gpus_per_node: Option<u32>,
            /// A PersistentVolumeClaim for checkpoints.
            pvc: Option<String>,
        }
        added: {
            /// Merged into the workload's `spec`.
            spec_patch: Patch,
        }
    }
}

impl RunAi {
    pub fn flaws(&self) -> Vec<Flaw> {
        let names = [("priority_class", &self.priority_class), ("pvc", &self.pvc)];
        names.into_iter().filter_map(|(key, name)| Some((key, check_object_name(name.as_ref()?).err()?))).collect()
    }
}

pub fn check_url(url: &str) -> Result<(), BadValue> {
    let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"));
    if rest.is_some_and(|rest| rest.split('/').next().is_some_and(|host| host.contains('@'))) {
        return Err(BadValue("this URL holds a login, which would be stored and shown; take it out".into()));
    }
    let is_plain =
        |rest: &str| !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#'".contains(&byte));
    (rest.is_some_and(is_plain).then_some(()))
        .ok_or_else(|| BadValue(format!("{} is not a URL; write it as https://example.com", quoted(url))))
}
