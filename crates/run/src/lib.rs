//! Starts a program with gpusluice in libcufile's place, and accounts for what it does.
//!
//! A [`Launch`] hands its [`Settings`] to the library through the environment. Every process of the program then
//! counts into one [`Ledger`], a shared file that outlives a crash.

mod child;
mod launch;
mod ledger;
mod library;
mod settings;
mod summary;

pub use child::Ending;
pub use launch::Launch;
pub use ledger::{Busy, Ledger};
pub use settings::Settings;
