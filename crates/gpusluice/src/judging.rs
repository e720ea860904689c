//! Holding calls to the policy that their file was opened with.

use gpusluice_provenance::{Control, Outcome};

use crate::{ErrorKind, Policy, Receipt, Result, Route};

/// Gives `receipt` its verdict. One that is excluded comes back inside [`ErrorKind::Excluded`].
pub(crate) fn judged(policy: Option<&Policy>, mut receipt: Receipt) -> Result<Receipt> {
    let Some(policy) = policy else { return Ok(receipt) };
    receipt.verdict = policy.judge(&receipt);
    match receipt.verdict.outcome {
        Outcome::Exclude => Err(ErrorKind::Excluded(Box::new(receipt)).into()),
        _ => Ok(receipt),
    }
}

/// Stops a call that can take only `routes` and `controls`, if it is certain to be excluded. `empty` gives its receipt.
pub(crate) fn require_chance(
    policy: &Policy,
    routes: &[Route],
    controls: &[Control],
    empty: impl FnOnce() -> Receipt,
) -> Result<()> {
    let Some(mut verdict) = policy.foresee(routes, controls) else { return Ok(()) };
    let mut receipt = empty();
    if !routes.iter().any(|route| policy.admits(*route)) {
        let wanted = receipt.provenance.ruled_out.iter().filter(|out| policy.admits(out.route));
        verdict.reasons.extend(wanted.map(|out| format!("{} is ruled out ({})", out.route, out.reason)));
    }
    receipt.verdict = verdict;
    Err(ErrorKind::Excluded(Box::new(receipt)).into())
}
