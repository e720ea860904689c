//! Each run's verdict, legs and fallbacks.

use gpusluice_provenance::{Basis, Outcome, Receipt};

use crate::Run;
use crate::figures::{UNKNOWN, size, time};
use crate::html::{Html, html};

pub(crate) fn summary(runs: &[Run]) -> String {
    let count = |outcome| runs.iter().filter(|run| run.receipt.verdict.outcome == outcome).count();
    let (accepted, flagged, excluded) = (count(Outcome::Accept), count(Outcome::Flag), count(Outcome::Exclude));
    let noun = if runs.len() == 1 { "run" } else { "runs" };
    format!("{} {noun}: {accepted} accepted, {flagged} flagged, {excluded} excluded.", runs.len())
}

pub(crate) fn label(place: usize, run: &Run) -> Html {
    html!("<span class=place>{}</span> <bdi class=name>{}</bdi>", place + 1, &run.name)
}

pub(crate) fn badge(outcome: Outcome) -> Html {
    html!("<span class=\"badge {0}\">{0}</span>", outcome)
}

pub(crate) fn table(runs: &[Run]) -> Html {
    let rows = runs.iter().enumerate().map(|(place, run)| {
        let receipt = &run.receipt;
        let estimated = if receipt.page_cache_basis == Some(Basis::Estimated) { " (estimated)" } else { "" };
        html!(
            "<tbody><tr><th scope=row>{}<td>{}<td>{} by {}<td>{}<td>{}<td>{}<td>{}<tr><td><td colspan=6><ul>{}</ul></tbody>\n",
            label(place, run),
            badge(receipt.verdict.outcome),
            receipt.operation,
            receipt.requested,
            size(receipt.bytes),
            time(receipt.seconds),
            receipt.page_cache_share.map_or(UNKNOWN.into(), |share| format!("{:.0}%{estimated}", share * 100.0)),
            receipt.latency.p99_seconds.map_or(UNKNOWN.into(), time),
            details(receipt),
        )
    });
    html!(
        "<section id=verdicts><h2>Verdicts</h2><div class=wide><table class=list>\
         <thead><tr><th>Run<th>Verdict<th>Asked for<th>Bytes<th>Time<th>From the page cache<th>p99 latency</thead>\n\
         {}</table></div></section>\n",
        rows.collect::<Html>()
    )
}

fn details(receipt: &Receipt) -> Html {
    let reasons = receipt.verdict.reasons.iter().map(|reason| html!("<li class=reason>{}", reason));
    let legs = receipt.legs.iter().map(|leg| {
        let (route, control, evidence) = (leg.route, leg.control, leg.evidence);
        let noun = if leg.operations == 1 { "operation" } else { "operations" };
        html!("<li>{}: {} in {} {}, control {}, {}", route, size(leg.bytes), leg.operations, noun, control, evidence)
    });
    let fallbacks = receipt.fallbacks.iter().map(|fell| {
        let way = if fell.from == fell.to { String::new() } else { format!(" from {} to {}", fell.from, fell.to) };
        html!("<li class=fallback>fell back{} ({}). {}", way, &fell.reason, &fell.detail)
    });
    let program = receipt.run.iter().flat_map(|run| {
        let failure = run.first_failure.iter().map(|cause| html!("<li class=reason>first failure: {}", cause));
        [html!("<li>the program {} ran for {}", &run.program, time(run.seconds))].into_iter().chain(failure)
    });
    reasons.chain(program).chain(legs).chain(fallbacks).collect()
}
