//! Rented machines: what targets say about them, what clouds offer, and what a launch becomes.

mod catalogue;
mod cost;
mod machine;
mod offer;
mod options;

pub use catalogue::{CATALOGUE, Traits};
pub use cost::{Charge, Meter, Payer, Stint, Usd};
pub use machine::{Account, Address, Condition, Fault, FaultKind, Machine, Patience, Phase, Seen};
pub use offer::Offer;
pub use options::{Cloud, DEFAULT_SPILL_AFTER, HOLD, Rent, Rental};
