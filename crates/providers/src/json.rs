//! Reading replies that may lack any field.

use serde_json::Value;
use towline_core::{
    Bytes, Cpus,
    cloud::{Fault, FaultKind},
};

pub trait Read {
    fn text(&self) -> &str;
    fn owned(&self) -> Option<String>;
    fn items(&self) -> &[Value];
    /// Some clouds write numbers as text.
    fn number(&self) -> f64;
    /// For a list whose absence must not be taken for an empty one.
    fn list(&self, key: &str) -> crate::Result<&[Value]>;
}

impl Read for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn owned(&self) -> Option<String> {
        self.as_u64().map(|number| number.to_string()).or(self.as_str().filter(|text| !text.is_empty()).map(Into::into))
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn number(&self) -> f64 {
        self.as_f64().or_else(|| self.as_str()?.parse().ok()).unwrap_or_default()
    }

    fn list(&self, key: &str) -> crate::Result<&[Value]> {
        self[key].as_array().map(Vec::as_slice).ok_or_else(|| lacks(key))
    }
}

pub fn lacks(key: &str) -> Fault {
    Fault::new(FaultKind::Unknown, format!("the reply has no `{key}`"))
}

pub fn mib(amount: f64) -> Bytes {
    Bytes((amount * f64::from(1 << 20)) as u64)
}

pub fn gib(amount: f64) -> Bytes {
    mib(amount * 1024.0)
}

pub fn cpus(number: f64) -> Cpus {
    Cpus((number * 1000.0) as u64)
}

/// The last part of a resource's URL or path.
pub fn last(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
