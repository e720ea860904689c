//! What makes a comparison of runs unfair.

use std::collections::{BTreeMap, BTreeSet};

use gpusluice_provenance::{Evidence, Leg, Receipt, Route};

use crate::Run;
use crate::figures::run_numbers;

/// What a reader should know before comparing these runs, a sentence or two each.
pub fn warnings(runs: &[Run]) -> Vec<String> {
    let differing = |what: &str, class: fn(&Receipt) -> Option<String>| {
        let mut classes: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (place, run) in runs.iter().enumerate() {
            class(&run.receipt).into_iter().for_each(|class| classes.entry(class).or_default().push(place));
        }
        let mut classes = Vec::from_iter(classes);
        classes.sort_by_key(|(_, places)| places[0]);
        let each: Vec<_> = classes.iter().map(|(class, places)| format!("{class} ({})", run_numbers(places))).collect();
        (each.len() > 1).then(|| format!("{what}: {}.", each.join("; ")))
    };
    let is_unproven = |run: &Run| run.receipt.legs.iter().any(|leg| leg.evidence == Evidence::Unproven);
    let unproven: Vec<_> = (0..runs.len()).filter(|place| is_unproven(&runs[*place])).collect();
    let all = [
        differing("These runs took different routes, so their figures do not measure the same thing", |receipt| {
            Some(of_legs(receipt, |leg| leg.route.name()).unwrap_or_else(|| "none from storage".into()))
        }),
        differing("These runs had different control paths", |receipt| of_legs(receipt, |leg| leg.control.name())),
        differing("These runs did different work", |receipt| Some(receipt.operation.to_string())),
        differing("The page cache's figures are not the drive's, and these runs used both", |receipt| {
            Some(if receipt.page_cache_share? >= 0.5 { "mostly the page cache" } else { "mostly the drive" }.into())
        }),
        (!unproven.is_empty())
            .then(|| format!("Nothing proves the route of some bytes of {}.", run_numbers(&unproven))),
    ];
    let troubled = runs.iter().enumerate().filter_map(|(place, run)| {
        let troubles = Some(run.receipt.run.as_ref()?.troubles()).filter(|troubles| !troubles.is_empty())?;
        Some(format!("In {}, {}.", run_numbers(&[place]), troubles.join("; ")))
    });
    all.into_iter().flatten().chain(troubled).collect()
}

/// The names that the legs from storage have, in one text.
fn of_legs(receipt: &Receipt, name: fn(&Leg) -> &'static str) -> Option<String> {
    let names: BTreeSet<_> = receipt.legs.iter().filter(|leg| leg.route != Route::GpuCache).map(name).collect();
    (!names.is_empty()).then(|| Vec::from_iter(names).join(" and "))
}
