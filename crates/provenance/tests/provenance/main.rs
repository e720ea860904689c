//! The crate's tests, in one binary so that they link once.

mod capture;
mod explain;
mod live;
mod modes;
mod pasting;
mod policies;
mod published;
mod receipts;
mod rules;
mod stored;
mod topology;
mod tree;
