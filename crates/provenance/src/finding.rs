//! What `doctor` and `explain` have to say.

use std::fmt;

use serde::Serialize;

use crate::Route;
use crate::names::vocabulary;
use crate::terminal::paragraph;

vocabulary! {
    /// How much a finding matters, the gravest first.
    Severity, "severity" {
        /// A route cannot be taken.
        Blocks = "blocks",
        /// A route may be slower or may fail, or a text proves less than it seems to.
        Warns = "warns",
        /// Worth knowing.
        Info = "info",
    }
}

/// One thing that was found, with its evidence and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name, which fallbacks and ruled-out routes use too.
    pub code: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was seen, and where.
    pub message: String,
    /// What to do.
    pub fix: &'static str,
    /// The routes that it bears on.
    pub routes: &'static [Route],
}

impl Finding {
    pub(crate) fn new(code: &'static str, severity: Severity, message: impl Into<String>, fix: &'static str) -> Self {
        Self { code, severity, message: message.into(), fix, routes: &[] }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<7} {}", self.severity, self.code)?;
        if !self.routes.is_empty() {
            write!(f, " ({})", self.routes.iter().map(|route| route.name()).collect::<Vec<_>>().join(", "))?;
        }
        paragraph(f, "        ", &self.message)?;
        paragraph(f, "        Fix: ", self.fix)
    }
}
