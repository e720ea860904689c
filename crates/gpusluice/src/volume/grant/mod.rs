//! A volume over a broker's grant.

mod attached;
mod doorbells;
mod peer;
mod registered;
mod terms;
mod trial;

pub(super) use attached::{Attached, History};
pub(super) use terms::Grant;
pub(crate) use trial::try_grant;
