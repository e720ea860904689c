//! The crate's tests, in one binary so that they link once.

mod capture;
mod explain;
mod live;
mod pasting;
mod published;
mod receipts;
mod rules;
mod topology;
mod tree;
