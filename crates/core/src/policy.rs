//! What an admin allows on a target: which projects, which of its nodes' folders, which changes to pods, and what
//! needs approval.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    BadValue, Job, Period, Submission, Time,
    cloud::{HOLD, Rent, Usd},
    job::{Kind, Limits, Mount},
    options::Patch,
    target::Settings,
    words::{list, quoted},
};

/// After a folder that may be mounted only for reading.
const READ_ONLY: &str = ":ro";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum ApprovalRule {
    Always,
    Above(Usd),
}

impl std::str::FromStr for ApprovalRule {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        if ["always", "true"].contains(&text.trim().to_lowercase().as_str()) {
            return Ok(Self::Always);
        }
        text.parse().map(Self::Above).map_err(|_| {
            BadValue(format!(
                "{} does not say what needs approval; write `always`, or dollars such as 50; `--unset approval` turns it off",
                quoted(text)
            ))
        })
    }
}

impl TryFrom<Value> for ApprovalRule {
    type Error = BadValue;

    fn try_from(value: Value) -> Result<Self, BadValue> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<ApprovalRule> for Value {
    fn from(rule: ApprovalRule) -> Self {
        if let ApprovalRule::Above(cost) = rule { cost.0.into() } else { "always".into() }
    }
}

/// A run's request for approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    /// Those of its targets that require it.
    pub targets: Vec<String>,
    /// An hour, for one run.
    pub price: Usd,
    /// None if nothing bounds it.
    pub most_cost: Option<Usd>,
    pub decision: Option<Decision>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub is_approved: bool,
    pub by: String,
    pub comment: Option<String>,
    pub at: Time,
}

impl Decision {
    /// `rejected by admin: too large`
    pub fn describe(&self) -> String {
        let comment = self.comment.as_ref().map(|comment| format!(": {comment}")).unwrap_or_default();
        format!("{} by {}{comment}", if self.is_approved { "approved" } else { "rejected" }, self.by)
    }
}

impl Approval {
    pub fn describe_cost(&self) -> Option<String> {
        let whole = self.most_cost.map_or("with no limit in all".into(), |most| format!("and {most} in all"));
        (self.price.0 > 0.0).then(|| format!("up to {} an hour, {whole}", self.price))
    }
}

impl Submission {
    /// If every run took every attempt to its time limit, at the price that was agreed.
    pub fn most_cost(&self) -> Option<Usd> {
        let (job, Some(rental)) = (&self.job, &self.rental) else { return Some(Usd(0.0)) };
        let attempts = job.sweep.size() as f64 * (f64::from(job.retries) + 1.0);
        let longest = Rent::new(job, HOLD, rental.max_price, Usd(0.0)).max_duration;
        // A job may ignore SIGTERM for as long as it has asked to.
        let late = Period(job.limits.grace().0.saturating_sub(Limits::default().grace().0));
        let by_time = (job.kind == Kind::Training).then(|| rental.max_price.over(longest).0 * attempts);
        let most = by_time.into_iter().chain(job.limits.max_cost.map(|most| most.0)).min_by(f64::total_cmp)?;
        let replicas = f64::from(job.service.replicas.bounds().1.max(1));
        Some(Usd(most + rental.max_price.over(late).0 * attempts * replicas))
    }
}

impl Settings {
    pub fn is_open_to(&self, project: &str) -> bool {
        self.projects.is_empty() || self.projects.iter().any(|own| own == project)
    }

    fn allows_mount(&self, mount: &Mount) -> bool {
        let source = Path::new(mount.source());
        // A node would expand a variable, and Slurm's flags are split at these signs.
        let is_plain =
            !mount.source().contains(['$', ',', ':']) && !source.components().any(|part| part == Component::ParentDir);
        let covers = |allowed: &String| match allowed.strip_suffix(READ_ONLY) {
            Some(folder) => mount.read_only && !mount.create && source.starts_with(folder),
            None => source.starts_with(allowed),
        };
        mount.pvc.is_some() || is_plain && !mount.path.contains([',', ':']) && self.allowed_mounts.iter().any(covers)
    }

    /// The first key that is not allowed, with dots between its parts. A list counts as one value.
    fn barred_key(&self, patch: &Patch, above: &str) -> Option<String> {
        patch.iter().find_map(|(key, value)| {
            let key = format!("{above}{key}");
            match value {
                _ if self.allowed_patches.iter().any(|allowed| *allowed == key || allowed == "*") => None,
                Value::Object(inner) if !inner.is_empty() => self.barred_key(inner, &format!("{key}.")),
                _ => Some(key),
            }
        })
    }
}

impl Job {
    /// What it asks of the target that only an admin's job may.
    pub fn overreach(&self, target: &Settings) -> Option<String> {
        let name = &target.name;
        if let Some(mount) = self.mounts.iter().find(|mount| !target.allows_mount(mount)) {
            let allowed = Some(list(&target.allowed_mounts, "and")).filter(|_| !target.allowed_mounts.is_empty());
            return Some(format!(
                "`{name}` does not let jobs mount {}; it allows {}, and an admin can add to its `allowed_mounts`",
                quoted(mount.source()),
                allowed.unwrap_or("no folder".into())
            ));
        }
        let (own, theirs) = (&self.kubernetes, &target.kubernetes);
        let mut spec = Patch::new();
        if own.service_account.is_some() && own.service_account != theirs.service_account {
            spec.insert("spec.serviceAccountName".into(), Value::Null);
        }
        if own.host_network == Some(true) && theirs.host_network != Some(true) {
            spec.insert("spec.hostNetwork".into(), Value::Null);
        }
        let mut patches = [(&own.pod_patch, ""), (&spec, ""), (&self.runai.spec_patch, "spec.")].into_iter();
        let key = patches.find_map(|(patch, above)| target.barred_key(patch, above)).filter(|_| target.has_pods())?;
        Some(format!(
            "`{name}` does not let jobs set {} of a pod; an admin can add it to its `allowed_patches`",
            quoted(&key)
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn overreach(job: Value) -> Option<String> {
        let target = json!({
            "name": "box", "type": "kubernetes",
            "allowed_mounts": ["/data", "/sets:ro"], "allowed_patches": ["metadata.annotations", "spec.runtimeClassName"],
        });
        serde_json::from_value::<Job>(job).unwrap().overreach(&serde_json::from_value(target).unwrap())
    }

    #[test]
    fn only_allowed_folders_are_mounted() {
        let is_allowed = |from: &str, read_only| {
            overreach(json!({"mounts": [{"path": "/x", "from": from, "read_only": read_only}]})).is_none()
        };
        assert!(is_allowed("/data", false) && is_allowed("/data/a/", false) && is_allowed("/sets/a", true));
        for from in ["/", "/database", "/data/../etc", "/sets", "/data/$UP", "/data,/etc", "data"] {
            assert!(!is_allowed(from, false), "{from}");
        }
    }

    #[test]
    fn only_allowed_keys_of_a_pod_are_set() {
        let patch = |patch: Value| overreach(json!({"kubernetes": {"pod_patch": patch}}));
        assert_eq!(patch(json!({"metadata": {"annotations": {"a": "b"}}, "spec": {"runtimeClassName": "x"}})), None);
        assert!(patch(json!({"spec": {"hostPID": true}})).unwrap().contains("`spec.hostPID`"));
        assert!(patch(json!({"spec": null})).is_some());
        assert!(overreach(json!({"kubernetes": {"service_account": "root"}})).unwrap().contains("serviceAccountName"));
        assert!(overreach(json!({"runai": {"spec_patch": {"storage": {"hostPath": []}}}})).is_some());
    }
}
