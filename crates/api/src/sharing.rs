//! Wire types about pools, labels and quotas.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Pool {
    pub name: String,
    pub targets: Vec<String>,
    pub nodes: Vec<String>,
    pub gpu_types: Vec<String>,
    pub gpus: usize,
    pub used_gpus: usize,
    /// On the nodes that take work.
    pub free_gpus: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PoolNodes {
    /// Each with a GPU type or null. A name that two targets have is written `TARGET/NODE`.
    pub nodes: IndexMap<String, Option<String>>,
}

/// Null takes a label away.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Labels(pub BTreeMap<String, Option<String>>);

/// Null for no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaLimits {
    pub gpus: Option<u32>,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Quota {
    /// It has one of these two.
    pub project: Option<String>,
    pub user: Option<String>,
    pub gpus: Option<u32>,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub used_gpus: u64,
    pub used_cpus: f64,
    pub used_memory_bytes: u64,
}

/// What putting or deleting a pool or a quota has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Applied {
    /// `pool` or `quota`.
    pub kind: String,
    pub name: String,
    /// `made`, `changed`, `unchanged`, `deleted` or `absent`.
    pub effect: String,
    pub notices: Vec<String>,
}
