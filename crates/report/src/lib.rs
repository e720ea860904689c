//! One HTML page that compares runs. It has no script, and loads nothing.

mod charts;
mod figures;
mod html;
mod provenance;
mod runs;
mod warnings;

use gpusluice_provenance::Receipt;

use crate::html::{Html, html};
pub use crate::warnings::warnings;

/// A receipt, and what the page calls it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Run {
    /// Such as the name of its file.
    pub name: String,
    /// The page shows the verdict that it carries.
    pub receipt: Receipt,
}

impl Run {
    /// A run with this name.
    pub fn new(name: impl Into<String>, receipt: Receipt) -> Self {
        Self { name: name.into(), receipt }
    }
}

/// The whole page. Runs are numbered from 1, in the order given.
pub fn page(title: &str, runs: &[Run]) -> String {
    let warnings: Html =
        warnings(runs).into_iter().map(|text| html!("<p class=warning role=alert>{}</p>", text)).collect();
    let page = html!(
        "<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">
<meta name=viewport content=\"width=device-width, initial-scale=1\">
<title>{0}</title>
<style>{1}</style>
<main>
<h1>{0}</h1>
<p class=note>{2}</p>
{3}{4}{5}{6}{7}{8}
</main>
</html>
",
        title,
        Html::constant(include_str!("page.css")),
        runs::summary(runs),
        warnings,
        charts::throughput(runs),
        charts::cpu_cost(runs),
        charts::bytes_by_route(runs),
        runs::table(runs),
        provenance::section(runs),
    );
    page.into_string()
}
