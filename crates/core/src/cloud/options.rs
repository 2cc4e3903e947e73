//! What a target says about renting, and the terms that a run gets from that.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Account, CATALOGUE, Patience, Traits, Usd};
use crate::{
    BadValue, Bytes, Job, Period,
    batch::Flaw,
    job::{Resources, Runtime, is_default},
    network::check_url,
    options::options,
    target::Settings,
    words::{list, quoted},
};

pub const DEFAULT_SPILL_AFTER: Period = Period::seconds(600);
/// The least and the most that results are held for, unless the target says otherwise.
pub const HOLD: (Period, Period) = (Period::seconds(1800), Period::seconds(12 * 3600));
const MAX_DURATION: Period = Period::seconds(72 * 3600);
const IDLE_TIMEOUT: Period = Period::seconds(1800);
/// For a replica, which is then replaced.
const REPLICA_LIFE: Period = Period::seconds(30 * 24 * 3600);
const MAX_INSTANCES: u32 = 4;
/// The image's own files lie on the same disk.
const SYSTEM_DISK: u64 = 75 << 30;
/// With Towline's own script, it must fit into the 16 KB that AWS allows.
const LONGEST_SCRIPT: usize = 8000;

options! {
    Cloud {
        replaced: {
            credential: Option<String>,
            endpoint: Option<String>,
            region: Option<String>,
            instance_type: Option<String>,
            price: Option<Usd>,
            max_instances: Option<u32>,
            keep_warm: Option<Period>,
            auto_terminate: Option<bool>,
            reconcile_on_start: Option<bool>,
            machine_image: Option<String>,
            disk: Option<Bytes>,
            ssh_user: Option<String>,
            runtime: Option<Runtime>,
            job_idle_timeout: Option<Period>,
            ssh_key_name: Option<String>,
            identity: Option<String>,
            key_on_machine: Option<bool>,
            userdata_script: Option<String>,
            install_roar: Option<bool>,
            roar_ref: Option<String>,
            start_timeout: Option<Period>,
            abandon_after: Option<Period>,
            hold_results: Option<Period>,
            wait_for_capacity: Option<Period>,
            listing_lag: Option<Period>,
        }
        added: {
            subnets: Vec<String>,
            security_groups: Vec<String>,
        }
    }
}

impl Cloud {
    /// None for any.
    pub fn region(&self) -> Option<&str> {
        self.region.as_deref().filter(|region| !region.eq_ignore_ascii_case("any"))
    }

    pub fn max_instances(&self, nodes: u32) -> u32 {
        self.max_instances.unwrap_or(MAX_INSTANCES.max(nodes))
    }

    /// None for as long as nobody ends it.
    pub fn keep_warm(&self) -> Option<Period> {
        (self.auto_terminate != Some(false)).then(|| self.keep_warm.unwrap_or_default())
    }

    pub fn wait_for_capacity(&self) -> Period {
        self.wait_for_capacity.unwrap_or(Period::seconds(3600))
    }

    pub fn hold(&self) -> (Period, Period) {
        self.hold_results.map_or(HOLD, |hold| (hold, hold))
    }

    pub fn flaws(&self, traits: &Traits) -> Vec<Flaw> {
        let set = serde_json::to_value(self).expect("options are plain data");
        let mut flaws = Vec::new();
        let mut need = |key: &'static str, holds: bool, message: String| {
            flaws.extend((!holds).then_some((key, BadValue(message))));
        };
        for &key in Self::KEYS.iter().filter(|key| set.get(key).is_some()) {
            let owners: Vec<_> = CATALOGUE.iter().filter(|other| other.keys.contains(&key)).collect();
            let titles = list(owners.iter().map(|other| other.title), "and");
            need(
                key,
                owners.is_empty() || traits.keys.contains(&key),
                format!("`{key}` is for {titles}; leave it out"),
            );
        }
        let words = [("region", &self.region), ("ssh_user", &self.ssh_user), ("roar_ref", &self.roar_ref)];
        let words = words.into_iter().chain([("identity", &self.identity), ("credential", &self.credential)]);
        let words = words.flat_map(|(key, word)| word.iter().map(move |word| (key, word)));
        let lists = [("subnets", &self.subnets), ("security_groups", &self.security_groups)];
        for (key, word) in words.chain(lists.into_iter().flat_map(|(key, all)| all.iter().map(move |one| (key, one)))) {
            let marks: &[u8] = if matches!(key, "region" | "ssh_user") { b"-_" } else { b"-_./@:" };
            let is_plain = word.starts_with(|first: char| first != '-')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte));
            need(key, is_plain, format!("{} is no `{key}`; write the cloud's own name, with no spaces", quoted(word)));
        }
        for (key, period) in [
            ("start_timeout", self.start_timeout),
            ("abandon_after", self.abandon_after),
            ("job_idle_timeout", self.job_idle_timeout),
        ] {
            need(key, period.is_none_or(|period| period.0 >= 1000), format!("`{key}` must be at least 1s"));
        }
        for (key, is_set) in
            [("subnets", !self.subnets.is_empty()), ("security_groups", !self.security_groups.is_empty())]
        {
            need(key, !is_set || self.region().is_some(), format!("`{key}` belong to one region; add `--region`"));
        }
        let is_regional = self.machine_image.as_ref().is_some_and(|image| image.starts_with("ami-"))
            || self.ssh_key_name.is_some() && traits.keys.contains(&"security_groups");
        let script = self.userdata_script.as_deref().unwrap_or_default();
        let rules = [
            (
                "region",
                !is_regional || self.region().is_some(),
                "an AMI or a key pair belongs to one region; add `--region`",
            ),
            ("max_instances", self.max_instances != Some(0), "`max_instances` is zero; raise it, or leave it out"),
            (
                "price",
                self.price.is_none() || self.instance_type.is_some(),
                "`price` is one type's; add `--instance-type`",
            ),
            (
                "disk",
                self.disk.is_none() || traits.disk.is_some(),
                "the instance type fixes the disk here; leave `disk` out",
            ),
            (
                "machine_image",
                self.machine_image.is_none() || !traits.is_container,
                "these machines are containers; set `image`",
            ),
            (
                "roar_ref",
                self.roar_ref.is_none() || self.install_roar == Some(true),
                "`roar_ref` needs `--install-roar`",
            ),
            (
                "userdata_script",
                script.len() <= LONGEST_SCRIPT && !script.contains('\0'),
                "the start-up script may have 8,000 bytes of text; let it fetch the rest",
            ),
        ];
        for (key, holds, message) in rules {
            need(key, holds, message.into());
        }
        flaws.extend(self.endpoint.as_deref().and_then(|url| Some(("endpoint", check_url(url).err()?))));
        flaws
    }
}

impl Settings {
    pub fn is_cloud(&self) -> bool {
        self.kind.cloud().is_some()
    }

    /// Its machine is the job's container.
    pub fn rents_containers(&self) -> bool {
        self.kind.cloud().is_some_and(|traits| traits.is_container)
    }

    pub fn traits(&self) -> &'static Traits {
        self.kind.cloud().expect("only a cloud is asked")
    }

    pub fn account(&self, credential: Option<String>) -> Account {
        Account { provider: self.kind, credential, endpoint: self.cloud.endpoint.clone() }
    }

    pub fn machine_image<'a>(&'a self, job: &'a Job) -> &'a str {
        let own = if self.rents_containers() { job.image_on(self) } else { self.cloud.machine_image.as_deref() };
        own.unwrap_or(self.traits().image)
    }

    pub fn ssh_user(&self) -> &str {
        self.cloud.ssh_user.as_deref().unwrap_or(self.traits().ssh_user)
    }

    /// In whole GiB.
    pub fn disk_for(&self, wanted: &Resources) -> Bytes {
        let system = if self.rents_containers() { SYSTEM_DISK / 15 } else { SYSTEM_DISK };
        let own = self.cloud.disk.or(self.traits().disk).unwrap_or_default();
        Bytes(own.0.max(wanted.disk.map_or(0, |disk| disk.0 + system)).next_multiple_of(1 << 30))
    }

    pub fn longest_stay(&self, job: &Job) -> Period {
        Rent::new(job, self.cloud.hold(), Usd(0.0), Usd(0.0)).longest_stay(job)
    }

    pub fn patience(&self) -> Patience {
        let least = Period(self.check_in().0 * (crate::target::MISSED_CHECK_INS + 1));
        Patience {
            start_timeout: self.cloud.start_timeout.unwrap_or(Period::seconds(1200)),
            abandon_after: self.cloud.abandon_after.unwrap_or(Period::seconds(600)).max(least),
            listing_lag: self.cloud.listing_lag.unwrap_or(Period::seconds(180)),
            poll: self.traits().poll.min(self.monitor_interval()),
        }
    }
}

/// What the caller has agreed to. Every submission with a cloud among its targets has one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rental {
    /// An hour, for all nodes of one run.
    pub max_price: Usd,
    /// By target. The others use the cloud's default chain.
    pub credentials: BTreeMap<String, String>,
}

/// What holds for one attempt on rented machines. They keep to it without the server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rent {
    /// When it was given them.
    pub since: crate::Time,
    /// Of its part of the machines.
    pub price: Usd,
    pub max_duration: Period,
    /// `max_duration` is what the rest of `max_cost` buys.
    pub is_cut_by_cost: bool,
    pub idle_timeout: Period,
    /// The least and the most.
    pub hold: (Period, Period),
}

impl Rent {
    pub fn new(job: &Job, hold: (Period, Period), price: Usd, spent: Usd) -> Self {
        let (usual, idle) =
            if job.kind.is_service() { (REPLICA_LIFE, REPLICA_LIFE) } else { (MAX_DURATION, IDLE_TIMEOUT) };
        let longest = job.limits.max_duration.unwrap_or(usual);
        let affordable =
            job.limits.max_cost.filter(|_| price.0 > 0.0).map_or(longest, |most| Usd(most.0 - spent.0).lasts(price));
        Self {
            since: crate::Time(0),
            price,
            max_duration: longest.min(affordable),
            is_cut_by_cost: affordable < longest,
            idle_timeout: job.limits.idle_timeout.unwrap_or(idle),
            hold,
        }
    }

    /// How long the results of a run of this length are held.
    pub fn hold_after(&self, took: Period) -> Period {
        took.clamp(self.hold.0, self.hold.1)
    }

    /// From its start until its machine has no more reason to live.
    pub fn longest_stay(&self, job: &Job) -> Period {
        self.max_duration + job.limits.grace() + self.hold_after(self.max_duration)
    }
}
