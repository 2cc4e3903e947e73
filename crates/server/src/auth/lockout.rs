//! The limit on failed logins.
//!
//! Many callers may share an address, as behind a proxy. So one stale token that is tried again and again counts once,
//! and a token that has worked before goes on working.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use towline_protocol::locked;

const MOST_FAILURES: usize = 10;
const WINDOW: Duration = Duration::from_mins(1);
const MOST_ADDRESSES: usize = 10_000;

#[derive(Default)]
pub struct Lockout {
    /// The hashes of the wrong tokens since the first of them.
    failures: Mutex<HashMap<IpAddr, (Instant, HashSet<String>)>>,
    proven: Mutex<HashSet<String>>,
}

impl Lockout {
    /// How long until this token is looked at.
    pub fn wait(&self, address: IpAddr, hash: &str) -> Option<Duration> {
        let failures = locked(&self.failures);
        let (since, wrong) = failures.get(&address)?;
        let is_locked = wrong.len() >= MOST_FAILURES && !locked(&self.proven).contains(hash);
        WINDOW.checked_sub(since.elapsed()).filter(|_| is_locked)
    }

    pub fn passed(&self, hash: &str) {
        let mut proven = locked(&self.proven);
        if !proven.contains(hash) {
            proven.insert(hash.into());
        }
    }

    /// Says whether it is a new failure.
    pub fn failed(&self, address: IpAddr, hash: String) -> bool {
        locked(&self.proven).remove(&hash);
        let mut failures = locked(&self.failures);
        failures.retain(|_, (since, _)| since.elapsed() < WINDOW);
        failures.len() < MOST_ADDRESSES
            && failures.entry(address).or_insert_with(|| (Instant::now(), HashSet::new())).1.insert(hash)
    }
}
