//! Bar charts, a bar a run. Each is a table, so that it reads without its colours too.

use gpusluice_provenance::{Outcome, Receipt, Route};

use crate::Run;
use crate::figures::{UNKNOWN, number, size};
use crate::html::{Html, html};
use crate::runs::{badge, label};

pub(crate) fn throughput(runs: &[Run]) -> Html {
    let bars = bars(runs, "GB/s", |receipt| Some(receipt.bytes_per_second()? / 1e9));
    chart(
        "throughput",
        "Throughput",
        html!("Longer is better. A bar has the colours of its routes: {}", legend(runs)),
        bars,
    )
}

pub(crate) fn cpu_cost(runs: &[Run]) -> Html {
    let bars = bars(runs, "s/GB", Receipt::cpu_seconds_per_gb);
    chart("cpu", "CPU cost", html!("CPU seconds for each GB moved. Shorter is better."), bars)
}

pub(crate) fn bytes_by_route(runs: &[Run]) -> Html {
    let rows = runs.iter().enumerate().map(|(place, run)| {
        let each = routes_of(&run.receipt).map(|(route, bytes)| html!("<div>{} {}</div>", size(bytes), route));
        let text = if run.receipt.bytes == 0 { html!("no legs") } else { each.collect() };
        row(place, run, bar(&run.receipt, 1.0), text)
    });
    chart("routes", "Bytes by route", html!("Each run's share by route: {}", legend(runs)), rows.collect())
}

fn chart(id: &str, title: &str, note: Html, rows: Html) -> Html {
    html!(
        "<section id=\"{}\"><h2>{}</h2><p class=note>{}</p><table class=chart>\n{}</table></section>\n",
        id,
        title,
        note,
        rows
    )
}

fn bars(runs: &[Run], unit: &str, figure: impl Fn(&Receipt) -> Option<f64>) -> Html {
    let figure = |run: &Run| figure(&run.receipt).filter(|value| value.is_finite());
    let most = runs.iter().filter_map(figure).fold(f64::MIN_POSITIVE, f64::max);
    let rows = runs.iter().enumerate().map(|(place, run)| match figure(run) {
        Some(value) => row(place, run, bar(&run.receipt, value / most), html!("{} {}", number(value), unit)),
        None => row(place, run, Html::default(), UNKNOWN.into()),
    });
    rows.collect()
}

fn row(place: usize, run: &Run, bar: Html, text: Html) -> Html {
    let outcome = run.receipt.verdict.outcome;
    let badge = if outcome == Outcome::Accept { Html::default() } else { badge(outcome) };
    html!(
        "<tr class=\"{}\"><th scope=row>{} {}<td class=track>{}<td class=value>{}\n",
        outcome,
        label(place, run),
        badge,
        bar,
        text
    )
}

/// A bar that takes `length`, from 0 to 1, of its track, and is divided among the receipt's routes.
fn bar(receipt: &Receipt, length: f64) -> Html {
    let percent = |share: f64| format!("{:.3}%", share * 100.0);
    let parts = routes_of(receipt).map(|(route, bytes)| {
        let width = percent(bytes as f64 / receipt.bytes as f64);
        html!("<span class=\"{0}\" style=\"width:{1}\" title=\"{0}: {2}\"></span>", route, width, size(bytes))
    });
    html!("<div class=bar style=\"width:{}\">{}</div>", percent(length), parts.collect::<Html>())
}

fn routes_of(receipt: &Receipt) -> impl Iterator<Item = (Route, u64)> {
    Route::ALL.iter().map(|route| (*route, receipt.bytes_by(*route))).filter(|(_, bytes)| *bytes > 0)
}

fn legend(runs: &[Run]) -> Html {
    let taken = Route::ALL.iter().filter(|route| runs.iter().any(|run| run.receipt.bytes_by(**route) > 0));
    taken.map(|route| html!("<span class=key><i class=\"{0}\"></i>{0}</span> ", route)).collect()
}
