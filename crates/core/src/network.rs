//! How a node can be reached by others.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpNet,
}

/// How a node can be reached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub hostname: String,
    /// Set by its admin.
    pub address: Option<String>,
    /// The one with the default route first.
    pub interfaces: Vec<Interface>,
}
