//! The real command, run as users run it. `GPUSLUICE` names another build of it, such as one on another machine.

mod bench;
mod doctor;
mod explain;
mod gather;
mod judge;
mod outputs;
mod pack;
mod read;
mod report;
mod sandbox;
mod terminal;
