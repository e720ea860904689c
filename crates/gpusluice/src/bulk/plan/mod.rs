//! The only place that picks a route, a size of task or a number of workers. It asks [`Facts`], and touches no file.

mod facts;
mod guess;
mod long_list;
mod reads;
mod residency;
mod routes;
mod stretches;
mod tasks;
mod team;
#[cfg(test)]
mod tests;
pub(super) mod thresholds;
mod writes;

use gpusluice_provenance::reason;

pub(super) use facts::{Facts, Medium, Method, Step};
pub(super) use guess::Guess;
pub(super) use routes::{all_by_cufile, possible_routes};
pub(super) use tasks::Task;
pub(super) use team::{Copying, Work, cufile_workers, parts_at_once, team_of_job, work_of};
pub(super) use writes::runs;

use super::context::Context;
use super::part::Part;
use crate::memory::{Direction, bytes_of};
use crate::record::{Refusal, ResidentBytes};
use crate::{Place, Route, RouteRequest};

/// The steps of `part`, in the order in which they are to be taken. A read lies inside the file.
pub(super) fn plan<'a>(part: &'a Part, facts: &impl Facts, context: Context) -> Vec<Step<'a>> {
    let all = |method, resident| vec![Step { method, pieces: part.pieces[..].into(), resident }];
    let mut steps = match (facts.medium(), part.direction) {
        _ if part.pieces.is_empty() => return Vec::new(),
        (Medium::Other(geometry), _) => return all(Method::Channel(geometry), ResidentBytes::default()),
        _ if all_by_cufile(facts, part.place) => return all(Method::Cufile { trying_for: None }, Default::default()),
        (_, Direction::Read) => reads::plan(part, facts, context),
        (_, Direction::Write) => writes::plan(&part.pieces, facts),
    };
    steps.retain(|step| !step.pieces.is_empty());
    let may_try_cufile = context.cuda().is_some() && part.place != Place::Host && facts.route() == RouteRequest::Auto;
    for step in &mut steps {
        match &mut step.method {
            Method::Buffered { is_resident } => {
                let share = step.resident.share_of(bytes_of(&step.pieces));
                *is_resident = share.is_some_and(|(share, _)| share >= thresholds::RESIDENT_ENOUGH);
            }
            Method::Direct { .. } if may_try_cufile && !facts.is_cufile_unfit(part.direction) => {
                let is_welcome = |route: &Route| {
                    facts
                        .options()
                        .settings
                        .judge
                        .policy()
                        .is_none_or(|it| it.welcomes(*route) || !it.welcomes(Route::Odirect))
                };
                if let Some(route) = facts.direct_routes().into_iter().find(is_welcome) {
                    step.method = Method::Cufile { trying_for: Some(route) };
                }
            }
            _ => {}
        }
    }
    steps
}

/// What to try once `method` has been refused.
pub(super) fn instead_of(method: Method, refusal: &Refusal) -> Method {
    match method {
        Method::Cufile { .. } => Method::Direct { with_ring: true },
        Method::Direct { .. } if refusal.reason == reason::IO_URING_UNAVAILABLE => Method::Direct { with_ring: false },
        // `auto` maps only what is resident.
        _ => Method::Buffered { is_resident: method == Method::Mapped },
    }
}
