//! What a job says that only Kubernetes can give.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    job::{Scalar, is_default},
    keywords,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields, inline)]
pub struct Kubernetes {
    #[serde(skip_serializing_if = "is_default")]
    pub scheduler: Scheduler,
    /// The scheduler's queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// The extended resource that `resources.ib` counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ib_device: Option<String>,
    /// Those of the job's `secrets` that the cluster has itself.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub secrets: IndexMap<String, SecretKey>,
    /// They run in order before the job. Any other kind of target refuses a job that has one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub init_containers: Vec<InitContainer>,
}

keywords! {
    #[derive(Default)]
    Scheduler, "scheduler" {
        #[default]
        Default = "default",
        Volcano = "volcano",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields, inline)]
pub struct SecretKey {
    pub name: String,
    pub key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields, inline)]
pub struct InitContainer {
    pub image: String,
    /// A program and its arguments. Default: the image's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Scalar>")]
    pub run: Vec<String>,
}
