//! The real command, run as users run it. `GPUSLUICE` names another build of it, such as one on another machine.

mod bench;
mod broker;
mod cufile;
mod doctor;
mod explain;
mod gather;
mod grants_file;
mod judge;
#[path = "../../../gpusluice/tests/cufile/libraries.rs"]
mod libraries;
mod outputs;
mod pack;
mod policy;
mod raw_queue;
mod read;
mod report;
mod sandbox;
mod terminal;
